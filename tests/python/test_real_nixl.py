"""The drop-in for NIXL beside the real package."""

import sys
import textwrap

import pytest

from commands import run_isolated
from support import with_helpers

pytestmark = pytest.mark.slow

# NIXL's result and Towline's. docs/integrations/nixl.md gives the reasons.
DELIBERATE = {
    "get_xfer_descs 6": ("'raises RuntimeError'", "'raises TypeError'"),
    "register host memory as VRAM": ("'raises nixlBackendError'", "'nixlRegDList'"),
    "across two registrations": ("'raises nixlNotFoundError'", "'nixl_xfer_handle'"),
}


def test_the_same_calls_on_nixl_give_the_same_results_and_bytes():
    calls = with_helpers("import same_nixl_calls")
    theirs, ours = (run_isolated("-c", calls, name)[0] for name in ("nixl_cu12", "towline.compat.nixl"))
    assert ours["write"][1:] != ours["request"][1:] != ours["by index"][1:]
    differing = [label for label in theirs if theirs[label] != ours[label]]
    assert {label: (theirs[label][0], ours[label][0]) for label in differing} == DELIBERATE


def test_nixls_methods_have_the_originals_parameters():
    code = """
        import inspect, json, nixl_cu12 as theirs, towline.compat.nixl as ours
        def parameters(package):
            methods = {"config": package.nixl_agent_config.__init__, **vars(package.nixl_agent)}
            public = (name for name in methods if name == "__init__" or name[0] != "_")
            calls = (name for name in public if callable(methods[name]))
            return {name: list(inspect.signature(methods[name]).parameters) for name in calls}
        print(json.dumps([parameters(theirs), parameters(ours)]))
    """
    (theirs, ours), _ = run_isolated("-c", textwrap.dedent(code))
    absent = {"estimate_xfer_cost", "get_remote_descs", "prep_mem_view", "query_memory", "release_mem_view"}
    assert {name for name in theirs if theirs[name] != ours.get(name)} == absent


def test_an_agent_with_a_storage_back_end_is_nixls_beside_one_that_is_towlines(tmp_path):
    code = """
        import json, os, sys, numpy as np
        from nixl import nixl_agent, nixl_agent_config
        from nixl._bindings import DRAM_SEG, nixlNotFoundError, nixlXferDList
        ours, storing = nixl_agent("ours"), nixl_agent("storing", nixl_agent_config(backends=["POSIX"]))
        data, file = np.arange(4096, dtype=np.uint8), os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
        storing.register_memory([(data.ctypes.data, 4096, 0, "")], "DRAM")
        on_disk = storing.register_memory([(0, 4096, file, "")], "FILE").trim()
        in_memory = nixlXferDList(DRAM_SEG, [(data.ctypes.data, 4096, 0)])
        handle = storing.initialize_xfer("WRITE", in_memory, on_disk, "storing")
        storing.transfer(handle)
        while storing.check_xfer_state(handle) != "DONE":
            pass
        try:
            storing.create_backend("UVX")
        except nixlNotFoundError:
            is_stored = os.pread(file, 9999, 0) == data.tobytes()
            print(json.dumps([is_stored, ours.stats()["sessions"]]), flush=True)
        os._exit(0)
    """
    command = "-m", "towline", "run", sys.executable, "-c", textwrap.dedent(code), tmp_path / "file"
    result, log = run_isolated(*command)
    assert result == [True, 0]
    assert "NIXL takes over this agent" in log


def test_the_real_nixl_at_the_other_end_is_named():
    code = """
        import json, os, nixl_cu12 as theirs, towline.compat.nixl as ours
        try:
            ours.nixl_agent("ours").add_remote_agent(theirs.nixl_agent("theirs").get_agent_metadata())
        except Exception as error:
            print(json.dumps([type(error).__name__, str(error)]), flush=True)
        os._exit(0)
    """
    (kind, text), log = run_isolated("-c", textwrap.dedent(code))
    assert kind == "nixlMismatchError"
    assert "Both ends must switch" in text
    assert text in log


@pytest.mark.parametrize(("is_installed", "words"), [(True, "NIXL takes over"), (False, "install nixl_rocm")])
def test_an_agent_beside_amds_gpus_is_nixls_if_that_is_installed(is_installed, words):
    """NIXL's CUDA build stands for its ROCm build, and a name for torch."""
    code = f"""
        import json, os, sys, types, nixl_cu12, towline.compat.nixl as ours
        sys.modules["torch"] = types.SimpleNamespace(version=types.SimpleNamespace(hip="7.0"))
        if {is_installed}:
            sys.modules["nixl_rocm"] = nixl_cu12
        agent = ours.nixl_agent("agent")
        print(json.dumps([list(agent.backends), b"nixlSerDes" in agent.get_agent_metadata()]), flush=True)
        os._exit(0)
    """
    result, log = run_isolated("-c", textwrap.dedent(code))
    assert result == [["UCX"], is_installed]
    assert words in log


def test_a_low_level_agent_is_nixls_and_becomes_that_of_the_agent_that_is_handed_over():
    """SGLang's HiCache starts its storage so."""
    code = """
        import json, os
        from nixl._api import nixl_agent, nixl_agent_config, nixlBind
        agent, config = nixl_agent("cache", nixl_agent_config(backends=[])), nixlBind.nixlAgentConfig()
        config.syncMode = nixlBind.NIXL_THREAD_SYNC_RW
        inner = agent.agent = nixlBind.nixlAgent("cache", config)
        agent.plugin_list = inner.getAvailPlugins()
        agent.create_backend("POSIX", {})
        _, memory = inner.getBackendParams(agent.backends["POSIX"])
        print(json.dumps([agent.agent is inner, memory]), flush=True)
        os._exit(0)
    """
    (is_inner, memory), log = run_isolated(
        "-m", "towline", "run", sys.executable, "-c", textwrap.dedent(code)
    )
    assert is_inner
    assert "FILE_SEG" in memory
    assert "is not replaced" not in log


def test_a_program_that_imports_nixls_own_build_is_warned():
    _, log = run_isolated("-m", "towline", "run", sys.executable, "-c", "import nixl_cu12; print(0)")
    assert log.count("nixl_cu12 is not replaced") == 1
