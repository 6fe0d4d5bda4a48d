"""The test driver notices the mistakes that the other tests rely on it to notice."""

import ctypes
import signal
import subprocess
import sys

import numpy as np
import pytest

import gpu
from gpu_driver import DriverError, Stream, ask, call, library, on
from support import SANITIZED, pattern, run_script

pytestmark = gpu.needs_knobs

PEEK = "import ctypes, gpu; print(ctypes.string_at(gpu.canaries(1).address, 1))"


@pytest.mark.skipif(SANITIZED, reason="it crashes on purpose, which the sanitizers report")
def test_the_host_cannot_read_device_memory():
    assert subprocess.run([sys.executable, "-c", PEEK], check=False).returncode == -signal.SIGSEGV


def test_peer_memory_is_open_to_the_host(monkeypatch):
    monkeypatch.setenv("TEST_CUDA_PEER_MEMORY", "1")
    assert run_script(PEEK) == r"b'\xee'"


@pytest.mark.parametrize(("handle", "waits"), [(None, False), (2, True)], ids=["non-blocking", "blocking"])
def test_only_blocking_streams_wait_for_the_legacy_stream(handle, waits):
    source, destination, other = gpu.upload(pattern(8)), gpu.canaries(8), Stream(handle=handle)
    with gpu.held(gpu.legacy_stream()):
        other.copy(destination.address, source.address, 8)
        if not waits:
            other.synchronize()
        assert gpu.is_untouched(destination) == waits
    other.synchronize()
    assert gpu.holds(destination, pattern(8))


def copy_from_pageable_memory(stream):
    stream.copy(gpu.canaries(8).address, np.zeros(8).ctypes.data, 8)


def copy_too_much(stream):
    stream.copy(gpu.canaries(8).address, gpu.canaries(9).address, 9)


def allocate_without_a_context(stream):
    ask("cuMemAlloc_v2", 8)


def record_on_another_gpu(stream):
    with on(1):
        call("cuEventRecord", ask("cuEventCreate", 0), stream.cuda_stream)


def allocate_during_a_capture(stream):
    with gpu.capturing(stream):
        gpu.canaries(8)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (copy_from_pageable_memory, "neither a GPU's nor pinned"),
        (copy_too_much, "leave their allocation"),
        (allocate_without_a_context, "no context"),
        (record_on_another_gpu, "two contexts"),
        (allocate_during_a_capture, "capture mode"),
    ],
)
def test_a_mistake_fails_and_is_listed(mistake, words, stream, mistakes):
    with pytest.raises(DriverError):
        mistake(stream)
    assert words in mistakes.read_text()
    mistakes.write_text("")


def test_a_handle_does_not_open_in_its_own_process():
    class Handle(ctypes.Structure):
        _fields_ = (("reserved", ctypes.c_char * 64),)

    handle = Handle()
    with on(0):
        call("cuIpcGetMemHandle", ctypes.byref(handle), gpu.canaries(8).address)
        with pytest.raises(DriverError, match="INVALID_CONTEXT"):
            ask("cuIpcOpenMemHandle_v2", handle, 1)


def test_nothing_can_ask_to_wait_for_the_whole_gpu():
    assert not hasattr(library(), "cuCtxSynchronize")
