"""What the log looks like, whether or not the program has set it up."""

import os
import re
import subprocess
import sys

import pytest

import towline
from support import PATIENCE

WARN = "import logging, towline; {}; logging.getLogger('towline.store').warning('trouble')"
# As vLLM does: its own logger has a handler, and the root has none.
LIKE_VLLM = """import logging.config; logging.config.dictConfig({
    "version": 1, "disable_existing_loggers": False, "handlers": {"own": {"class": "logging.StreamHandler"}},
    "loggers": {"vllm": {"handlers": ["own"], "level": "INFO", "propagate": False}},
})"""
MOONCAKE = """
from mooncake.engine import TransferEngine
engine = TransferEngine()
assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
print(engine.get_rpc_port(), flush=True)
"""
MEMFABRIC = """
from memfabric_hybrid import TransferEngine
engine = TransferEngine()
assert engine.initialize("", "127.0.0.1", "Prefill", 0) == 0
print(engine.get_rpc_port(), flush=True)
"""
RUN = sys.executable, "-m", "towline", "run"
STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+"


def lines(code, prefix=(), **variables):
    """Of the standard output and of the log."""
    done = subprocess.run(
        [*prefix, sys.executable, "-W", "ignore::DeprecationWarning", "-c", code],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), done.stderr.splitlines()


@pytest.mark.parametrize("set_up", ["pass", LIKE_VLLM], ids=["none", "vllm"])
def test_a_warning_has_its_time_level_and_name(set_up):
    _, (line,) = lines(WARN.format(set_up))
    assert re.fullmatch(rf"{STAMP} WARNING towline\.store\[\d+\]: trouble", line)


@pytest.mark.parametrize(
    ("set_up", "expected"),
    [
        ("logging.basicConfig()", ["WARNING:towline.store:trouble"]),
        ("logging.getLogger('towline').addHandler(logging.StreamHandler())", ["trouble"]),
        ("logging.getLogger('towline.store').addHandler(logging.StreamHandler())", ["trouble"]),
        ("logging.getLogger('towline').addHandler(logging.NullHandler())", []),
        ("logging.getLogger('towline').setLevel('ERROR')", []),
        (
            "logging.getLogger('other').warning('theirs'); logging.lastResort = None",
            ["theirs"],
        ),
    ],
)
def test_a_programs_own_set_up_decides(set_up, expected):
    assert lines(WARN.format(set_up))[1] == expected


@pytest.mark.parametrize(
    ("code", "module", "how"),
    [
        (MOONCAKE + MOONCAKE + MEMFABRIC, "mooncake.engine", {"prefix": RUN}),
        (MEMFABRIC, "memfabric_hybrid", {"TOWLINE_REPLACE": "memfabric"}),
        (f"import towline; {LIKE_VLLM}{MOONCAKE}", "mooncake.engine", {"TOWLINE_REPLACE": "all"}),
        (f"import logging; logging.basicConfig(){MOONCAKE}", "mooncake.engine", {"prefix": RUN}),
    ],
    ids=["run", "variable", "vllm", "basicConfig"],
)
def test_a_process_says_once_that_its_engine_is_towlines(code, module, how):
    ports, (line, *others) = lines(code, **how)
    assert ["in its place" in other for other in others] == [True] * (MEMFABRIC in code)
    assert "INFO" in line
    assert line.endswith(
        f"Towline {towline.__version__} replaces {module}, and listens on 127.0.0.1:{ports[0]}"
    )


def test_a_forked_child_speaks_for_its_own_engine():
    ports, log = lines(f"{MOONCAKE}\nimport os\nif os.fork(): os.wait(); os._exit(0){MOONCAKE}", RUN)
    assert [line.rpartition(":")[2] for line in log] == ports


@pytest.mark.parametrize(
    ("code", "prefix"),
    [
        ("import mooncake.engine, memfabric_hybrid", RUN),
        (MOONCAKE.replace("mooncake.engine", "towline.compat.mooncake"), ()),
        (f"import logging; logging.getLogger('towline').setLevel('WARNING'){MOONCAKE}", RUN),
        (f"import logging; logging.basicConfig(level='ERROR'){MOONCAKE}", RUN),
    ],
    ids=["no engine", "not replaced", "quiet towline", "quiet program"],
)
def test_others_say_nothing(code, prefix):
    assert lines(code, prefix)[1] == []
