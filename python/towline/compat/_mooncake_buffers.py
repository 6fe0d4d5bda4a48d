"""Mooncake's managed buffers, and its copies to and from an address."""

import ctypes
import mmap

import towline
from towline import _core
from towline.compat._engine_node import EngineNode


class Buffers:
    def __init__(self, engine_node: EngineNode) -> None:
        self._engine_node = engine_node
        self._mappings: dict[int, mmap.mmap] = {}

    def __del__(self) -> None:
        self._engine_node.close()  # Peers must have lost their access before the mappings go.

    def allocate(self, length: int) -> int:
        try:
            mapping = mmap.mmap(-1, length or 1, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            self._engine_node.complain(f"cannot allocate a managed buffer of {length} bytes: {error}")
            return 0
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        if not self._engine_node.register([address], [len(mapping)]):
            return 0
        self._mappings[address] = mapping
        return address

    def free(self, address: int) -> bool:
        mapping = self._mappings.pop(address, None)
        if mapping is None:
            self._engine_node.complain(f"no managed buffer starts at {address:#x}")
            return False
        # The caller may have registered the buffer again, or unregistered it.
        try:
            while True:
                self._engine_node.raw.withdraw(address, 0).result(None, False)
        except towline.Unfenced as error:
            self._engine_node.complain(error)
            self._mappings[address] = mapping
            return False
        except towline.Error:
            mapping.close()
        return True

    def write(self, address: int, data: bytes | bytearray | str, length: int) -> bool:
        given = data.encode() if isinstance(data, str) else data
        if not 0 <= length <= len(given):
            self._engine_node.complain(f"cannot write {length} bytes, as the data has {len(given)}")
            return False
        try:
            if length:
                _core.write_memory(address, bytes(given[:length]))
        except (towline.Error, TypeError) as error:
            self._engine_node.complain(error)
            return False
        return True

    @staticmethod
    def read(address: int, length: int) -> bytes:
        return _core.read_memory(address, length) if length else b""
