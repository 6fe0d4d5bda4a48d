"""These tests run on the driver in driver/, or with TEST_CUDA_REAL=1 on NVIDIA's. Either stays loaded, so
they need a pytest process of their own."""

import concurrent.futures
import ctypes
import gc
import os
import pathlib

import pytest

import gpu
import towline
from agents import GpuAgent, GpuEngine, GpuNixlAgent
from gpu_driver import Stream, device_count
from logs import caplog  # noqa: F401 - it takes the place of pytest's.
from paths import PATHS
from processes import Remote

ROOT = pathlib.Path(__file__).resolve().parents[2]
DEFAULTS = {"pool": "32MiB", "prefault": False, "peer_timeout": 60}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(ROOT / "tests/cuda") and item.path.name != "test_busy.py":
            names = item.function.__code__.co_names
            if {"held", "held_current_stream"} & set(names):
                item.add_marker(pytest.mark.holds_a_stream)


def _prepend(patch, name, *folders):
    patch.setenv(name, os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)])))


@pytest.fixture(scope="session", autouse=True)
def mistakes(tmp_path_factory):
    """Loads the driver, here and in child processes. Gives the file in which it lists their mistakes."""
    file = tmp_path_factory.mktemp("driver") / "mistakes"
    file.touch()
    with pytest.MonkeyPatch.context() as patch:
        for name in set(os.environ) - {"TOWLINE_BUILD_DIR"}:
            if name.startswith(("TOWLINE_", "MC_", "NIXL_", "UCX_")):
                patch.delenv(name)
        _prepend(patch, "PYTHONPATH", ROOT / "tests/cuda", ROOT / "tests/support")
        if not gpu.IS_REAL:
            folder = ROOT / os.environ.get("TOWLINE_BUILD_DIR", "build/dev") / "tests/cuda/driver"
            if not (folder / "libcuda.so.1").exists():
                pytest.exit(f"{folder} has no test driver: run scripts/test", 1)
            _prepend(patch, "LD_LIBRARY_PATH", folder)
            patch.setenv("TEST_CUDA_MISTAKES", str(file))
            # Or a stream that a test holds back would hold up the test's other streams.
            patch.setenv("TEST_CUDA_OWN_QUEUES", "1")
            ctypes.CDLL(str(folder / "libcuda.so.1"))
        _load_kernels()
        gc.freeze()  # Tests collect often, and need not look at what is here already.
        yield file


def _load_kernels():
    """Loading one waits for every stream of its GPU, so it must not fall to a test that holds one back."""
    for device in range(min(device_count(), 2)):
        with towline.Node(pool="2MiB", device=f"cuda:{device}") as node:
            node.put("strided", gpu.canaries(64, device=device)[::2])


@pytest.fixture(autouse=True)
def _clean_up(mistakes):
    yield
    gc.collect()
    gpu.free_all()
    found = mistakes.read_text()
    mistakes.write_text("")
    assert not found, f"the driver was misused:\n{found}"


@pytest.fixture(params=PATHS)
def path(request):
    return PATHS[request.param]


@pytest.fixture(autouse=True)
def _path(request):
    """The test's `path`, or else CUDA IPC."""
    chosen = request.getfixturevalue("path") if "path" in request.fixturenames else PATHS["cuda_ipc"]
    gpu.usual_memory = chosen.memory
    return chosen


def _factory(request, make, finish, **defaults):
    def create(**own):
        made = make(**{**DEFAULTS, **request.getfixturevalue("_path").options, **defaults, **own})
        request.addfinalizer(lambda: finish(made))
        return made

    return create


@pytest.fixture
def make_node(request):
    """Makes nodes in this process, with the pool on the first GPU."""
    return _factory(request, towline.Node, lambda node: node.close(timeout=0), device="cuda:0")


@pytest.fixture
def spawn(request, _path):
    """The same, each in a process of its own."""
    memory = {"registers": _path.registers, "memory": _path.memory}
    return _factory(request, Remote, Remote.kill, kind=GpuAgent, device="cuda:0", **memory)


@pytest.fixture
def make_engine(request):
    return _factory(request, lambda **options: GpuEngine(options), GpuEngine.close)


@pytest.fixture
def spawn_engine(request, _path):
    return _factory(request, Remote, Remote.kill, kind=GpuEngine, memory=_path.memory)


@pytest.fixture
def make_agent(request):
    return _factory(request, lambda **options: GpuNixlAgent(options), GpuNixlAgent.close)


@pytest.fixture
def spawn_agent(request, _path):
    return _factory(request, Remote, Remote.kill, kind=GpuNixlAgent, memory=_path.memory)


@pytest.fixture
def node(make_node):
    return make_node()


@pytest.fixture
def peer(spawn):
    return spawn()


@pytest.fixture
def place(node, _path):
    """Copies an array to the GPU, for `node` to offer or fill."""

    def upload(array, **where):
        placed = gpu.upload(array, **where)
        if _path.registers:
            node.register(placed)
        return placed

    return upload


@pytest.fixture(scope="session")
def stream():
    return Stream()


@pytest.fixture
def in_thread():
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        yield threads.submit
