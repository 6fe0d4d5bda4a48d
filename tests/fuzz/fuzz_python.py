"""Runs python_parsers.py under libFuzzer, with its arguments. An input's first byte picks the parser."""

import gc
import logging
import pathlib
import re
import resource
import sys
import types

import atheris

import towline
from python_parsers import PARSERS

CHECKS = [check for check, _ in PARSERS.values()]


def run(data):
    if data:
        CHECKS[data[0] % len(CHECKS)](data[1:])


def main():
    corpus = pathlib.Path(sys.argv[-1])
    for choice, (name, (_, seeds)) in enumerate(PARSERS.items() if corpus.is_dir() else ()):
        for number, seed in enumerate(seeds):
            (corpus / f"{name}-{number}").write_bytes(bytes([choice]) + seed)
    # The package is its folder and the modules beside it that have its name.
    folder = pathlib.Path(towline.__file__).parent
    ours = str(folder), str(folder.with_name("_towline"))
    for function in [one for one in gc.get_objects() if type(one) is types.FunctionType]:
        if function.__code__.co_filename.startswith(ours):
            atheris.instrument_func(function)
    logging.disable()
    gc.freeze()  # Or each full collection walks all of torch.
    # -malloc_limit_mb needs a sanitizer, and -rss_limit_mb misses memory that is never touched.
    taken = int(re.search(r"VmData:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (taken + (512 << 20),) * 2)
    atheris.Setup(sys.argv, run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
