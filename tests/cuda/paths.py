"""The ways in which bytes travel to and from a GPU."""

from dataclasses import dataclass

from support import ALWAYS_ATTACH


@dataclass(frozen=True)
class Path:
    """The options that choose a path, and the routes that stats() must then report."""

    options: dict
    # From GPU memory: a test's own to a GPU, a pool to a GPU, and either to the host.
    gpu_route: str
    exported_route: str
    staged_route: str
    # From host memory, in a pool and elsewhere, to a GPU.
    pool_route: str
    caller_route: str
    # Whether tests register the GPU memory that they offer and fill.
    registers: bool = True
    # Its kind.
    memory: str = "allocated"


_SHM = {"transport": "shm", **ALWAYS_ATTACH}
_ON_ONE_HOST = "cuda_ipc", "ring", "mapped", "attach"
# Every test that takes `path` runs on each of these.
PATHS = {
    "cuda_ipc": Path(_SHM, "cuda_ipc", *_ON_ONE_HOST),
    "unregistered": Path(_SHM, "cuda_staged", *_ON_ONE_HOST, registers=False),
    "mapped": Path(_SHM, "cuda_ipc", *_ON_ONE_HOST, registers=False, memory="mapped"),
    "unshareable": Path(_SHM, "cuda_staged", *_ON_ONE_HOST, memory="unshareable"),
    "isolated": Path({"transport": "shm", "isolate": True}, *["ring"] * 5),
    "tcp": Path({"transport": "tcp"}, *["stream"] * 5, memory="mapped"),
}


def routes(node):
    return {route: size for route, size in node.stats()["bytes_by_route"].items() if size}
