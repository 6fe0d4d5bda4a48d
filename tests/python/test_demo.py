"""`towline demo`, run as a user runs it: a command with real processes and real files."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import pty
import select
import signal
import socket
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import towline
from commands import COMMAND, PATIENCE, assert_one_line_error, command, environment, on_startup
from towline.cli import files

MIB = 1 << 20


def output(*arguments, **variables):
    result = command("demo", *arguments, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def report(*arguments, **variables):
    found = json.loads(output("--json", *arguments, **variables))
    assert found["ok"]
    return found


def tensors_of(found):
    return {tensor.pop("name"): tensor for item in found["items"] for tensor in item["tensors"]}


def fingerprint(dtype, shape, data):
    return {"dtype": dtype, "shape": list(shape), "sha256": hashlib.sha256(data).hexdigest()}


def npy_bytes(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


def raw_npy(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def raw_safetensors(data, **entries):
    keys = ("dtype", "shape", "data_offsets")
    header = json.dumps({name: dict(zip(keys, entry, strict=False)) for name, entry in entries.items()})
    return struct.pack("<Q", len(header)) + header.encode() + data


@pytest.fixture
def sample(tmp_path):
    path = tmp_path / "sample.npy"
    np.save(path, np.arange(1, 300_001, dtype=np.float32).reshape(300, 1000))
    return path


def test_version_and_help():
    assert command("--version").stdout == f"towline {towline.__version__}\n"
    assert "--transport" in output("--help")
    bare = command()
    assert bare.returncode == 2
    assert "demo" in bare.stderr


def test_default_run_needs_no_array_library(tmp_path):
    block = "import sys; sys.modules.update(numpy=None, torch=None, safetensors=None, ml_dtypes=None)"
    text = output(**on_startup(tmp_path, block))
    for expected in ("100%", "16384x3584 bfloat16", "KV cache", "160 tensors", "iB/s", "Every byte"):
        assert expected in text
    assert text.count("path: shm") == 2
    assert "\x1b" not in text


def test_a_file_needs_the_extra_but_not_torch(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(raw_safetensors(b"abcdef", w=("BF16", [2], [2, 6]), q=("F8_E4M3", [1, 2], [0, 2])))
    block = "import sys; sys.modules.update(torch=None, ml_dtypes=None)"
    assert tensors_of(report(path, **on_startup(tmp_path, block))) == {
        "w": fingerprint("bfloat16", [2], b"cdef"),
        "q": fingerprint("float8_e4m3fn", [1, 2], b"ab"),
    }
    result = command("demo", path, **on_startup(tmp_path, "import sys; sys.modules['safetensors'] = None"))
    assert_one_line_error(result, 1, "needs the package safetensors", "pip install 'towline[files]'")


def test_default_tensors_all_differ_and_cross_tcp():
    found = report("--transport", "TCP", "--rounds", 1)
    tensors = tensors_of(found)
    assert len({tensor["sha256"] for tensor in tensors.values()}) == len(tensors) == 165
    assert [receiver["transport"] for receiver in found["receivers"]] == ["tcp", "tcp"]
    assert len({process["pid"] for process in (found["sender"], *found["receivers"])}) == 3
    assert found["bytes_checked"] == 2 * found["bytes"]


@pytest.mark.parametrize(
    ("options", "variables", "transport"),
    [
        ([], {"TOWLINE_TRANSPORT": "tcp", "TOWLINE_TOKEN": "secret"}, "tcp"),
        (["--transport", "Shm"], {"TOWLINE_TRANSPORT": "tcp", "TOWLINE_POOL": "1 TiB"}, "shm"),
    ],
)
def test_settings_apply(sample, options, variables, transport):
    found = report(sample, "--rounds", 2, *options, **variables)
    assert [receiver["transport"] for receiver in found["receivers"]] == [transport] * 2
    assert [len(rounds) for rounds in found["items"][0]["seconds"].values()] == [2, 2]
    assert found["pool_bytes"] < 2 * MIB
    assert tensors_of(found) == {"sample.npy": fingerprint("float32", (300, 1000), np.load(sample))}


def test_addresses_meant_for_a_server_are_ignored(sample):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        found = report(sample, TOWLINE_LISTEN=address, TOWLINE_ADVERTISE=address)
    assert found["sender"]["address"] != address


@pytest.mark.parametrize(
    ("name", "value"),
    [("TOWLINE_TRANSPORT", "pigeon"), ("TOWLINE_POOL", "lots"), ("TOWLINE_POOL", "4KiB")],
)
def test_bad_setting(sample, name, value):
    assert_one_line_error(command("demo", sample, **{name: value}), 2, "InvalidArgument", name, value)


@pytest.mark.parametrize("option", ["--rounds=0", "--rounds=many", "--transport=pigeon"])
def test_bad_option(option):
    result = command("demo", option)
    assert result.returncode == 2
    assert all(part in result.stderr.splitlines()[-1] for part in option.split("="))


def test_safetensors_from_torch(tmp_path):
    import safetensors.torch
    import torch

    values = torch.arange(24.0).reshape(4, 6)
    names = "bfloat16 float16 float64 float8_e4m3fn float8_e5m2 int8 int64 uint16 bool complex64"
    tensors = {name: values.to(getattr(torch, name)) for name in names.split()}
    tensors["fp4"] = values.to(torch.uint8).view(torch.float4_e2m1fn_x2)
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "a/b": values}
    safetensors.torch.save_file(tensors, tmp_path / "my model.SAFETENSORS", metadata={"format": "pt"})

    assert tensors_of(report("~/my model.SAFETENSORS", HOME=str(tmp_path))) == {
        name: fingerprint(
            str(tensor.dtype).removeprefix("torch."),
            tensor.shape,
            tensor.reshape(-1).view(torch.uint8).numpy(),
        )
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize("array", [np.array(7, np.int16), np.zeros((2, 0), np.float32)], ids=["0-d", "empty"])
def test_npy_with_one_element_or_none(tmp_path, array):
    path = tmp_path / "no suffix"
    path.write_bytes(npy_bytes(array))
    assert tensors_of(report(path)) == {
        path.name: fingerprint(array.dtype.name, array.shape, array.tobytes())
    }


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["?", "i1", "<u2", ">f2", ">i4", "<f8", ">u8", "<c8", ">c8", ">c16"])
def test_npy_is_read_as_numpy_reads_it(tmp_path, version, order, dtype):
    path = tmp_path / "array.npy"
    array = np.arange(24).reshape(2, 3, 4).astype(dtype, order=order)
    path.write_bytes(npy_bytes(array, version))
    contents = files.describe(str(path))
    (tensor,) = contents.tensors
    read = np.frombuffer(b"".join(files.chunks(str(path), tensor)), tensor.dtype).reshape(tensor.shape)
    assert tensor.dtype == array.dtype.name
    assert np.array_equal(read.T if order == "F" else read, array)
    assert any("Fortran" in note for note in contents.notes) == (order == "F")


def test_npy_from_python_2_with_a_second_array(tmp_path):
    path = tmp_path / "old.npy"
    path.write_bytes(raw_npy("{'descr': '|u1', 'fortran_order': False, 'shape': (1L, 2L), }\n", b"abcde"))
    contents = files.describe(str(path))
    assert contents.tensors[0].shape == (1, 2)
    assert "3 bytes after the first array" in contents.notes[0]


def test_large_tensor_moves_in_parts_through_a_smaller_pool(tmp_path):
    path = tmp_path / "large.npy"
    array = np.lib.format.open_memmap(path, "w+", np.uint32, (2, 33, MIB))
    array[:, :, 0] = np.arange(1, 67).reshape(2, 33)
    array.flush()
    found = report(path, "--rounds", 1)
    parts = [array[0, :32], array[0, 32:], array[1, :32], array[1, 32:]]
    assert list(tensors_of(found).values()) == [fingerprint("uint32", part.shape, part) for part in parts]
    assert found["pool_bytes"] < array.nbytes / 2


def test_many_tensors_give_a_short_table(tmp_path):
    path = tmp_path / "many.safetensors"
    safetensors.numpy.save_file({f"layer.{n}": np.full(3, n) for n in range(12_000)}, path)
    text = output(path, "--rounds", 1)
    assert "3 more items" in text
    assert "12,000 tensors" in text
    assert len(text.splitlines()) < 30


@pytest.mark.parametrize(("columns", "encoding"), [("200", "utf-8"), ("40", "ascii")])
def test_names_stay_text(tmp_path, columns, encoding):
    path = tmp_path / os.fsdecode(b"[bold]\x1b[2J\xff.safetensors")
    names = ["[/red]:smile:", "\x1b]0;title\x07\n", "\u91cd\u307f"]
    path.write_bytes(safetensors.numpy.save({name: np.ones(2) for name in names}))
    text = output(path, COLUMNS=columns, PYTHONIOENCODING=encoding)
    assert "[/red]:smile:" in text
    assert r"\x1b]0;title\x07\n" in text
    assert names[2].encode(encoding, "backslashreplace").decode() in text
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= int(columns)


def test_progress_bar_moves_on_a_terminal(sample):
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(
        [*COMMAND, "demo", sample], stdout=theirs, env=environment(TERM="xterm")
    ) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # A terminal that nobody holds reads as an error.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert shown.index(b" 50%") < shown.index(b"100%") < shown.index(b"Every byte")


def npz_bytes():
    buffer = io.BytesIO()
    np.savez(buffer, np.ones(3))
    return buffer.getvalue()


GOOD_NPY = npy_bytes(np.arange(6.0))
GOOD_SAFETENSORS = safetensors.numpy.save({"a": np.arange(6.0)})
BAD_FILES = [
    ("it is empty", b""),
    ("neither a .safetensors nor a .npy", b"1,2,3\n4,5,6\n"),
    ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"),
    (".npz", npz_bytes()),
    ("gzip", gzip.compress(GOOD_NPY)),
    ("truncated", GOOD_NPY[:-1]),
    ("truncated", GOOD_SAFETENSORS[:-1]),
    ("version is 4.0", GOOD_NPY.replace(b"NUMPY\x01", b"NUMPY\x04")),
    ("pickled", npy_bytes(np.array([{}, None]))),
    ("structured", npy_bytes(np.zeros(2, "i4,f4"))),
    ("strings", npy_bytes(np.array(["a"]))),
    ("damaged", raw_npy("__import__('os').abort()")),
    ("damaged", raw_npy("(" * 5000)),
    ("untyped bytes", raw_npy("{'descr': '|V0', 'fortran_order': False, 'shape': (-1,)}")),
    ("whole numbers", raw_npy("{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}")),
    ("too large", raw_safetensors(b"", a=("U8", [0, 2**62], [0, 0]))),
    ("damaged", GOOD_SAFETENSORS.replace(b":", b"=")),
    ("data_offsets", raw_safetensors(b"1", a=("U8", [1]))),
    ("F6_E2M3", raw_safetensors(b"123", a=("F6_E2M3", [4], [0, 3]))),
    ("invalid shape", raw_safetensors(b"1234", a=("F32", [2], [0, 4]))),
    ("invalid offset", raw_safetensors(b"123", a=("U8", [2], [0, 2]), b=("U8", [2], [1, 3]))),
    ("invalid offset", raw_safetensors(b"123", a=("U8", [2], [1, 3]))),
    ("not fully covered", GOOD_SAFETENSORS + b"\n"),
    ("no tensors", safetensors.numpy.save({})),
]


@pytest.mark.parametrize(("cause", "content"), BAD_FILES, ids=[cause for cause, _ in BAD_FILES])
def test_bad_file(tmp_path, cause, content):
    path = tmp_path / "input"
    path.write_bytes(content)
    result = command("demo", path)
    assert_one_line_error(result, 2, "InvalidArgument", str(path))
    assert cause in result.stderr.replace(str(path), "")


def test_path_that_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert_one_line_error(command("demo", tmp_path / "a\nb"), 2, r"a\nb", "No such file")
    assert_one_line_error(command("demo", tmp_path), 2, "is a directory")
    assert_one_line_error(command("demo", tmp_path / "fifo"), 2, "not a regular file")


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read any file")
def test_unreadable_file(sample):
    sample.chmod(0)
    assert_one_line_error(command("demo", sample), 2, str(sample), "Permission denied")


@pytest.mark.parametrize("content", [GOOD_NPY, GOOD_SAFETENSORS], ids=["npy", "safetensors"])
def test_every_truncation_is_refused(tmp_path, content):
    path = tmp_path / "input"
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(towline.InvalidArgument, match="cannot read"):
            files.describe(str(path))


def test_file_that_shrinks_after_its_header_was_read(sample):
    (tensor,) = files.describe(str(sample)).tensors
    os.truncate(sample, 1000)
    with pytest.raises(towline.InvalidArgument, match="while it was being read"):
        list(files.chunks(str(sample), tensor))


def on_second_get(folder, action):
    """The variables that make receiver 2 run `action` on the `tensor` that its second get returns."""
    source = f"""
        import itertools, os, sys, time, towline

        get, calls = towline.Node.get, itertools.count(1)

        def meddling_get(node, *arguments, **options):
            tensor = get(node, *arguments, **options)
            if "receiver 2" in sys.argv and next(calls) == 2:
                {action}
            return tensor

        towline.Node.get = meddling_get
    """
    return on_startup(folder, source)


@pytest.mark.parametrize(
    ("action", "fault"),
    [
        ("memoryview(tensor).cast('B')[-1] ^= 1", "arrived with other bytes"),
        ("tensor = towline.Node(pool='2MiB').empty((1000, 300), 'float32')", "as float32 [1000, 300]"),
        ("tensor = towline.Node(pool='2MiB').empty((300, 1000), 'int32')", "as int32 [300, 1000]"),
        ("tensor = {}", "did not arrive"),
    ],
    ids=["bit", "shape", "dtype", "missing"],
)
def test_damage_is_a_failure(sample, action, fault):
    result = command("demo", sample, "--json", **on_second_get(sample.parent, action))
    found = json.loads(result.stdout)
    assert (result.returncode, found["ok"], len(found["faults"])) == (1, False, 1)
    assert found["faults"][0].startswith("receiver 2, round 2: 'sample.npy'")
    assert fault in found["faults"][0]


def test_corrupted_byte_shows_in_the_table(sample):
    result = command("demo", sample, **on_second_get(sample.parent, "memoryview(tensor).cast('B')[9] += 1"))
    assert result.returncode == 1
    assert result.stdout.count("FAILED") == 2
    assert "Every byte" not in result.stdout


def test_round_cannot_pass_on_the_bytes_of_the_last(sample):
    source = """
        import itertools, numpy, towline

        get, calls = towline.Node.get, itertools.count(1)

        def get_that_stops_writing(node, *arguments, **options):
            if next(calls) == 1:
                return get(node, *arguments, **options)
            elsewhere = get(node, *arguments, **options, out=numpy.empty((300, 1000), "float32"))
            return node.empty(elsewhere.shape, "float32")

        towline.Node.get = get_that_stops_writing
    """
    result = command("demo", sample, "--json", "--rounds", 2, **on_startup(sample.parent, source))
    faults = json.loads(result.stdout)["faults"]
    assert [fault.split(":")[0] for fault in faults] == ["receiver 1, round 2", "receiver 2, round 2"]


@pytest.fixture
def stalled(sample):
    """A demo whose second receiver is stuck in a get, and a pidfd for each of its workers, by role."""
    variables = on_second_get(sample.parent, "print('stalled', file=sys.stderr, flush=True); time.sleep(600)")
    workers = {}
    with subprocess.Popen(
        [*COMMAND, "demo", sample],
        env=environment(**variables),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stderr.readline() == "stalled\n"
            for status in Path("/proc").glob("[0-9]*/status"):
                with contextlib.suppress(OSError):
                    if f"PPid:\t{process.pid}\n".encode() in status.read_bytes():
                        role = (status.parent / "cmdline").read_text().split("\0")[3]
                        workers[role] = os.pidfd_open(int(status.parent.name))
            assert len(workers) == 3
            yield process, workers
        finally:
            process.kill()
            for worker in workers.values():
                os.close(worker)


def ending(process, workers):
    """The demo's status and its errors, once no worker is left."""
    process.wait(PATIENCE)
    for worker in workers.values():
        assert select.select([worker], [], [], PATIENCE)[0]
    return process.returncode, process.stderr.read()


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        (signal.SIGINT, (130, "towline: interrupted\n")),
        (signal.SIGTERM, (143, "")),
        (signal.SIGKILL, (-9, "")),
    ],
    ids=["SIGINT", "SIGTERM", "SIGKILL"],
)
def test_signal_leaves_no_worker(stalled, number, expected):
    process, workers = stalled
    process.send_signal(number)
    assert ending(process, workers) == expected


@pytest.mark.parametrize("role", ["sender", "receiver 1", "receiver 2"])
def test_dead_worker_ends_the_demo(stalled, role):
    process, workers = stalled
    signal.pidfd_send_signal(workers[role], signal.SIGKILL)
    status, errors = ending(process, workers)
    assert status == 1
    assert errors.startswith(f"towline: PeerLost: {role} (pid")
    assert errors.endswith("signal 9 (Killed)\n")
