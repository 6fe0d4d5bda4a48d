"""The drop-ins for Mooncake and MemFabric beside the packages that they stand for."""

import importlib.metadata
import inspect
import os
import pathlib
import re
import sys
import textwrap

import pytest

from commands import run_isolated
from support import with_helpers
from towline.compat import memfabric, mooncake

pytestmark = pytest.mark.slow

# Mooncake's result and Towline's. docs/integrations/mooncake.md gives the reasons.
DELIBERATE = {
    "probe of nobody": (-102, -1),
    "register overlapping": (-7, 0),
    "register unmapped": (0, -1),
    "unregistered here": (0, -1),
    "across adjacent regions": (-1, 0),
    "port in the name": (False, True),
    "page that wraps around": (0, "ValueError"),
    "register for no peer": (0, -1),
}

ROOT = pathlib.Path(__file__).parents[2]
# The test driver lacks some of the functions that Mooncake's CUDA build names, and host memory calls none.
LAZILY = "import os, sys; sys.setdlopenflags(os.RTLD_LAZY)\n"


@pytest.fixture
def newest(monkeypatch):
    """Child processes get Mooncake 0.3.14, which comes only for CUDA. Otherwise they get 0.3.13."""
    package = ROOT / "build/mooncake-cuda"
    assert package.exists(), f"{package} is missing: run scripts/test slow"
    driver = ROOT / os.environ.get("TOWLINE_BUILD_DIR", "build/dev") / "tests/cuda/driver"
    runtime = importlib.metadata.distribution("nvidia-cuda-runtime-cu12").locate_file(
        "nvidia/cuda_runtime/lib"
    )
    monkeypatch.setenv("PYTHONPATH", str(package), prepend=os.pathsep)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{driver}{os.pathsep}{runtime}", prepend=os.pathsep)


def run(code, *arguments, is_replaced=False):
    prefix = ["-m", "towline", "run", sys.executable] if is_replaced else []
    return run_isolated(*prefix, "-c", LAZILY + textwrap.dedent(code), *arguments)


def test_the_same_calls_give_the_same_results_and_bytes(newest):
    calls = with_helpers("import same_calls")
    theirs, ours = (run(calls, name)[0] for name in ("mooncake.engine", mooncake.__name__))
    # Whether Mooncake moves the good piece of a failed batch depends on its timing.
    assert theirs.pop("one bad piece")["result"] == -1
    assert ours.pop("one bad piece") == {"result": -1, "bytes": ours["probe"]["bytes"]}
    assert ours["write"]["bytes"] != ours["probe"]["bytes"]
    differing = [label for label in theirs if theirs[label] != ours[label]]
    assert {label: (theirs[label]["result"], ours[label]["result"]) for label in differing} == DELIBERATE


@pytest.mark.parametrize(
    ("original", "replacement", "enums"),
    [
        ("mooncake.engine", mooncake, ["TransferOpcode"]),
        ("memfabric_hybrid", memfabric, ["TransferOpcode", "TransDataOpType"]),
    ],
)
def test_names_and_signatures_are_the_originals(original, replacement, enums, newest):
    """For MemFabric this is all that can be compared, as it does not start without an Ascend driver."""
    code = f"""
        import json, {original} as module
        engine = module.TransferEngine
        docs = {{name: getattr(engine, name).__doc__ for name in dir(engine) if name[0].islower()}}
        values = {{enum: dict(getattr(module, enum).__members__) for enum in {enums}}}
        print(json.dumps([docs, values], default=int))
    """
    (docs, values), _ = run(code)
    assert len(docs) > 10
    docs.pop("get_engine_ptr", None)  # It is absent on purpose.
    for name, doc in docs.items():
        declared = doc.splitlines()[0].partition(") ->")[0]
        theirs = re.findall(r"(\w+): [^,=]+(= [^,]+)?", declared)
        ours = inspect.signature(getattr(replacement.TransferEngine, name)).parameters.values()
        for (wanted, default), parameter in zip(theirs, ours, strict=True):
            assert parameter.name == wanted or re.fullmatch(r"arg\d", wanted), name
            assert default == ("" if parameter.default is parameter.empty else f"= {parameter.default!r}"), (
                name
            )
    for enum in enums:
        assert getattr(replacement, enum).__members__ == values[enum]
        assert getattr(replacement.TransferEngine, enum) is getattr(replacement, enum)


def test_mooncakes_flags_and_tickets_have_the_originals_names(newest):
    code = """
        import importlib, json
        module = importlib.import_module(sys.argv[1])
        flags = [name for name in dir(module) if name.startswith("SUPPORT_")]
        ticket = [name for name in dir(module.ScatterTransferTicket) if name[0] != "_"]
        statuses = dict(module.ScatterTransferCompletionStatus.__members__)
        print(json.dumps([flags, ticket, statuses], default=int))
    """
    assert run(code, "mooncake.engine")[0] == run(code, mooncake.__name__)[0]


@pytest.mark.parametrize(("protocol", "takes_over"), [("tcp", False), ("cxi", True)])
def test_mooncakes_reshard_runs_on_the_engine(newest, protocol, takes_over):
    """This build of it has no CXI, and so uses TCP."""
    code = """
        import json, numpy
        from mooncake.engine import ScatterTransferCompletionStatus, ScatterTransferTicket, TransferEngine
        from mooncake.reshard import transfer_engine as reshard
        engine, peer, mine, theirs = TransferEngine(), TransferEngine(), numpy.arange(6), numpy.zeros(6, int)
        for one, array in ((engine, mine), (peer, theirs)):
            assert one.initialize("127.0.0.1", "P2PHANDSHAKE", sys.argv[1], "") == 0
            assert one.register_memory(array.ctypes.data, 48) == 0
        name, a, b = f"127.0.0.1:{peer.get_rpc_port()}", mine.ctypes.data, theirs.ctypes.data
        batches = [
            reshard.TransferBatch.from_ranges(
                endpoint=name, ranges=[reshard.TransferBatchRange(a, 48, b, 48, (at,), (40 - at,), (8,))]
            )
            for at in range(8, 48, 8)
        ]
        executor = reshard.MooncakeTransferEngineExecutor(engine, completion_drain_timeout_ms=60_000)
        executor.execute_batch(batches[0], reshard.TransferDirection.WRITE)
        with executor.submission() as submission:
            submission.execute_batches(batches[1:], reshard.TransferDirection.WRITE, max_inflight_batches=2)
        ticket = engine.submit_scatter_read(name, [a], [8], [b], [8], [[0]], [[0]], [[8]])
        assert isinstance(ticket, ScatterTransferTicket)
        assert ticket.drain(60_000) is ticket.status is ScatterTransferCompletionStatus.COMPLETED
        print(json.dumps([theirs.tolist(), int(mine[0]), hasattr(engine, "get_engine_ptr")]))
    """
    result, log = run(code, protocol, is_replaced=True)
    assert result == [[5, 4, 3, 2, 1, 0], 5, takes_over]
    assert ("takes over" in log) == takes_over


def test_a_real_mooncake_at_the_other_end_is_named_in_the_log():
    code = """
        import json, logging, os, time
        os.environ["MC_TRANSFER_TIMEOUT"] = os.environ["TOWLINE_PEER_TIMEOUT"] = "3600"
        import mooncake.engine, towline.compat.mooncake
        lines = []
        logging.getLogger("towline").addHandler(handler := logging.Handler())
        handler.emit = lambda record: lines.append(record.getMessage())
        ours, theirs = (module.TransferEngine() for module in (towline.compat.mooncake, mooncake.engine))
        for engine in (ours, theirs):
            engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        a, b = ours.allocate_managed_buffer(8), theirs.allocate_managed_buffer(8)
        codes = [
            ours.transfer_sync_write(f"127.0.0.1:{theirs.get_rpc_port()}", a, b, 8),
            ours.transfer_sync_read(f"127.0.0.1:{theirs.get_rpc_port()}", a, b, 8),
            theirs.transfer_sync_write(f"127.0.0.1:{ours.get_rpc_port()}", b, a, 8),
        ]
        while len(lines) < 3:
            time.sleep(0.01)
        print(json.dumps([codes, lines]))
    """
    (codes, lines), _ = run(code)
    assert codes == [-1] * 3
    assert ["both ends must switch" in line for line in lines] == [True] * 3


def test_an_engine_that_is_handed_over_is_the_real_mooncake():
    """This build of it has no EFA, and so uses TCP. It is too old for arrays, pages and tickets."""
    code = """
        import json, numpy
        from mooncake.engine import TransferEngine, TransferNotify, TransferOpcode
        engine, peer, array = TransferEngine(), TransferEngine(), numpy.arange(2)
        for one in (engine, peer):
            assert one.initialize("127.0.0.1", "P2PHANDSHAKE", "efa", "") == 0
            assert one.register_memory(array.ctypes.data, 16) == 0
        piece = f"127.0.0.1:{peer.get_rpc_port()}", array.ctypes.data + 8, array.ctypes.data, 8
        assert engine.transfer_sync(*piece, TransferOpcode.Write, notify=TransferNotify("a", "b")) == 0
        arrays = (numpy.uint64([one]) for one in piece[1:])
        assert engine.batch_transfer_sync_write_arrays(piece[0], *arrays) == 0
        fields = numpy.uint64([[piece[2], 8, piece[2], 8, 8]])
        array[0] = 2
        assert engine.batch_transfer_sync_read_pages(piece[0], *numpy.int64([[1], [0]]), fields) == 0
        assert not hasattr(engine, "submit_scatter_read") and hasattr(TransferEngine(), "submit_scatter_read")
        overlapping = engine.register_memory(array.ctypes.data, 16)
        print(json.dumps([array.tolist(), overlapping, type(engine).__module__]))
    """
    result, log = run(code, is_replaced=True)
    assert result == [[2, 2], -7, mooncake.__name__]
    assert log.count("takes over") == 1


def test_an_engine_that_is_handed_over_is_the_real_memfabric(tmp_path):
    """A file stands for the device, so the real package gets as far as its check of the driver."""
    (tmp_path / "davinci0").touch()
    code = """
        import json, pathlib, sys
        from towline.compat import _vendors
        _vendors.DEVICES = pathlib.Path(sys.argv[1])
        from memfabric_hybrid import TransDataOpType, TransferEngine, set_conf_store_tls, set_log_level
        engine = TransferEngine()
        codes = [set_log_level(3), set_conf_store_tls(False, ""), engine.get_rpc_port()]
        arguments = "tcp://127.0.0.1", "127.0.0.1", "Decode", 0
        codes.append(engine.initialize(*arguments, data_op_type=TransDataOpType.SDMA))
        print(json.dumps(codes), flush=True)
    """
    result, log = run(code, tmp_path, is_replaced=True)
    assert result == [0, 0, 0, -1]
    assert log.count("takes over") == 1
