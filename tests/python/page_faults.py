"""Memory whose page faults last as long as a test likes."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import platform
import select
import struct

import pytest

from support import PATIENCE


@contextlib.contextmanager
def page_faults_held(array, *, in_kernel=False):
    """A thread that touches the fresh `array` waits until the block ends. Gives a wait for such a thread.

    With `in_kernel` a system call must wait too, which takes a privilege.
    """
    userfaultfd = {"x86_64": 323, "aarch64": 282}[platform.machine()]
    api, register, missing_pages, user_mode_only = 0xC018AA3F, 0xC020AA00, 1, 1
    for flags in [0] if in_kernel else [0, user_mode_only]:
        faults = ctypes.CDLL(None).syscall(userfaultfd, os.O_CLOEXEC | os.O_NONBLOCK | flags)
        if faults >= 0:
            break
    else:
        pytest.skip("this system has no userfaultfd")
    # Registering memory may have touched its first and last page.
    ctypes.CDLL(None).madvise(
        ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes), mmap.MADV_DONTNEED
    )
    try:
        fcntl.ioctl(faults, api, struct.pack("3Q", 0xAA, 0, 0))
        fcntl.ioctl(faults, register, struct.pack("4Q", array.ctypes.data, array.nbytes, missing_pages, 0))
        yield lambda: select.select([faults], [], [], PATIENCE)[0]
    finally:
        os.close(faults)
