"""Servers that are started, checked and stopped by the commands of a guide."""

import contextlib
import os
import pathlib
import re
import sys

from guides import Shell, blocks
from harness import PATIENCE
from serving.server import Endpoint

ROOT = pathlib.Path(__file__).parents[3]
# The ports of all guides.
PROXY, DECODE = Endpoint(8000), Endpoint(8002)
# A reader's shell would not have these.
_UNSET = "VLLM_HOST_IP", "VLLM_TARGET_DEVICE", "PYTHONPATH"


@contextlib.contextmanager
def following(fleet, page, *headings):
    """Takes those steps with a token and no GPU. Yields the folder of the servers' logs."""
    folder = fleet.logs / page.removesuffix(".md")
    folder.mkdir(exist_ok=True)
    for name in ("build", "examples"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(ROOT / name)
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
    with contextlib.closing(Shell(folder, environment, PATIENCE)) as shell:
        prepare = dict(blocks("prefill-decode.md", "Without a GPU"))["sh"]
        if "VLLM_VERSION" in os.environ:
            prepare = re.sub(r"vllm-[\d.]+", pathlib.Path(sys.prefix).name, prepare)
        shell.run(prepare)
        shell.follow("prefill-decode.md", "Across hosts")
        shell.follow(page, *headings)
        print(f"The steps of {page} print what it shows", flush=True)
        yield folder
        shell.follow(page, "Stop the servers")
