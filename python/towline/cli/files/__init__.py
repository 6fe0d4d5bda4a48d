"""Finds the tensors in a .safetensors or .npy file and reads them, without NumPy, torch or safetensors."""

import array
import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from towline import InvalidArgument
from towline.cli.files import npy, safetensors
from towline.cli.files.stored import BadFile, Contents, Stored

__all__ = ["Contents", "Stored", "chunks", "describe"]

_CHUNK_BYTES = 1 << 20
_WORD_CODES = {2: "H", 4: "I", 8: "Q"}
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data; fetch that with 'git lfs pull'",
    b"PK\x03\x04": "a zip archive, such as .npz or a torch checkpoint; save a .safetensors or .npy file",
    b"\x1f\x8b\x08": "compressed with gzip; unpack it first",
    b"GGUF": "a GGUF model, not a .safetensors or .npy file",
}


def describe(path: str) -> Contents:
    """Reads and checks the header. The format is told by the content, whatever the suffix."""
    with _opened(path) as file:
        size = os.fstat(file.fileno()).st_size
        start = file.read(256)
        if not start:
            raise BadFile("it is empty")
        if start.startswith(npy.MAGIC):
            name = os.fsencode(os.path.basename(path)).decode(errors="backslashreplace")
            return npy.read(file, size, name)
        if safetensors.recognises(start):
            return safetensors.read(file, size)
        for magic, what in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise BadFile(f"it is {what}")
        raise BadFile(f"it is neither a .safetensors nor a .npy file: it starts with {start[:16]!r}")


def chunks(path: str, tensor: Stored) -> Iterator[bytes]:
    """The tensor's bytes in this machine's byte order, a bounded number at a time."""
    with _opened(path) as file:
        file.seek(tensor.offset)
        for left in range(tensor.nbytes, 0, -_CHUNK_BYTES):
            wanted = min(left, _CHUNK_BYTES)
            chunk = file.read(wanted)
            if len(chunk) < wanted:
                raise BadFile("it was truncated while it was being read")
            if tensor.swap:
                words = array.array(_WORD_CODES[tensor.swap], chunk)
                words.byteswap()
                chunk = words.tobytes()
            yield chunk


@contextlib.contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    """Also puts the file's name on whatever goes wrong while it is open."""
    try:
        mode = os.stat(path).st_mode  # Before opening, which for a pipe waits for a writer.
        if stat.S_ISDIR(mode):
            raise BadFile("it is a directory; name a .safetensors or .npy file")
        if not stat.S_ISREG(mode):
            raise BadFile("it is a pipe, socket or device, not a regular file")
        with open(path, "rb") as file:
            yield file
    except BadFile as error:
        raise InvalidArgument(f"cannot read '{path}': {error}") from None
    except OSError as error:
        raise InvalidArgument(f"cannot read '{path}': {error.strerror}") from None
