"""The few calls of the CUDA driver that the GPU benchmark and the CUDA tests need, so neither needs torch."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

LEGACY_STREAM = 1
_NON_BLOCKING = 1
_DISABLE_TIMING = 2


class DriverError(RuntimeError):
    pass


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the driver, and does not start it."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DriverError(f"there is no CUDA driver: {error}") from None


def call(function: str, *arguments: object) -> None:
    words = (ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments)
    if result := getattr(library(), function)(*words):
        name = ctypes.c_char_p()
        library().cuGetErrorName(result, ctypes.byref(name))
        raise DriverError(f"{function} failed: {name.value.decode() if name.value else result}")


def ask(function: str, *arguments: object) -> int:
    """For a function that answers through its first parameter."""
    answer = ctypes.c_uint64()
    call(function, ctypes.byref(answer), *arguments)
    return answer.value


def device_count() -> int:
    call("cuInit", 0)
    return ask("cuDeviceGetCount")


def device_name(device: int) -> str:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), _device(device))
    return name.value.decode()


def _device(ordinal: int) -> int:
    if ordinal >= (count := device_count()):
        raise DriverError(f"there is no cuda:{ordinal} among this process's {count} GPU(s)")
    return ask("cuDeviceGet", ordinal)


@functools.cache
def _context(device: int) -> int:
    return ask("cuDevicePrimaryCtxRetain", _device(device))


@contextlib.contextmanager
def on(device: int) -> Iterator[None]:
    """Makes a GPU current. Elsewhere the thread has none, so Towline cannot come to rely on it."""
    call("cuCtxPushCurrent_v2", _context(device))
    try:
        yield
    finally:
        ask("cuCtxPopCurrent_v2")


class Stream:
    """A new non-blocking stream, or the one with `handle`. It lasts as long as the process."""

    def __init__(self, device: int = 0, handle: int | None = None) -> None:
        self.device = device
        with on(device):
            self.cuda_stream = ask("cuStreamCreate", _NON_BLOCKING) if handle is None else handle

    def copy(self, to: int, source: int, size: int) -> None:
        with on(self.device):
            call("cuMemcpyAsync", to, source, size, self.cuda_stream)

    def synchronize(self) -> None:
        with on(self.device):
            call("cuStreamSynchronize", self.cuda_stream)

    def precede(self, other: int) -> None:
        """Has the stream `other` wait for the work that this one has now."""
        with on(self.device):
            event = ask("cuEventCreate", _DISABLE_TIMING)
            call("cuEventRecord", event, self.cuda_stream)
            call("cuStreamWaitEvent", other, event, 0)
            call("cuEventDestroy_v2", event)
