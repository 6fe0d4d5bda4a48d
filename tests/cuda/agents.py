"""What a process with a GPU can be told to do."""

import ctypes
import pathlib
from dataclasses import dataclass

import numpy as np

import gpu
import towline
from engines import Engine
from nixl_agents import NixlAgent
from processes import Agent
from support import PATIENCE


@dataclass(frozen=True)
class OnGpu:
    """Stands for a copy of `array` on a GPU, in whichever process it is sent to, or for a part of that."""

    array: np.ndarray
    index: tuple = (...,)
    transposed: bool = False
    device: int = 0
    memory: str | None = None

    def view_of(self, whole):
        return whole[self.index].transpose() if self.transposed else whole[self.index]

    @property
    def expected(self):
        return self.view_of(self.array)


class Knobs:
    count = staticmethod(gpu.count)
    turn = staticmethod(gpu.turn)


class GpuAgent(Agent, Knobs):
    def __init__(self, options):
        self._wholes = {}
        gpu.usual_memory = options.pop("memory", "allocated")
        super().__init__(options)

    def put(self, key, data, pages=None, **options):
        """`pages` is the indices and the dimension."""
        self.ops[key] = self.node.put(key, self._place(key, data, pages), **{"copy": False, **options})

    def put_when_told(self, signal, key, data):
        self.node.take(signal, timeout=PATIENCE)
        self.put(key, data)

    def deliver(self, addresses, key, data, **options):
        self.ops[key] = self.node.push(addresses, key, self._place(key, data), **{"copy": False, **options})

    def start_into(self, address, key, out, **options):
        self.ops[key] = self.node.get_async(address, key, out=self._place(key, out), **options)

    def start_take_into(self, key, out):
        self.ops[key] = self.node.take_async(key, out=out and self._place(key, out))

    def contents(self, key):
        return gpu.download(self.ops[key].result(PATIENCE))

    def all_contents(self, key):
        return [gpu.download(tensor) for tensor in self.ops[key].result(PATIENCE)]

    def scribble(self, key):
        for whole in self._wholes[key]:
            whole.allocation.write(gpu.host_canaries(whole.nbytes))

    def sleep(self, key):
        for whole in self._wholes[key]:
            whole.allocation.sleep()

    def wake(self, key, data):
        for whole in self._wholes[key]:
            gpu.wake_with(whole, data)

    def put_again(self, key, **options):
        self.ops[key] = self.node.put(key, *self._wholes[key], copy=False, **options)

    def start_again(self, address, key):
        self.ops[key] = self.node.get_async(address, key, out=self._wholes[key][0])

    def end_leases_unannounced(self):
        """As a reader sees it whose Deny is still on its way."""
        self.node.stats()  # Shows ThreadSanitizer that the leases were posted before.
        for line in pathlib.Path("/proc/self/maps").read_text().splitlines():
            if "towline-leases" in line and " rw" in line:
                start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
                ctypes.memset(start + 8, 0, end - start - 8)

    def unregister(self, key):
        self.node.unregister(self._wholes[key])

    def _place(self, key, data, pages=None):
        wholes = self._wholes[key] = []

        def walk(part):
            if isinstance(part, dict):
                return {name: walk(each) for name, each in part.items()}
            if isinstance(part, list):
                return [walk(each) for each in part]
            if not isinstance(part, OnGpu):
                return part
            wholes.append(gpu.upload(part.array, part.device, memory=part.memory))
            return part.view_of(wholes[-1])

        placed = walk(data)
        if self.registers and wholes:
            self.node.register(wholes)
        return placed if pages is None else towline.pages(placed, *pages)


class GpuEngine(Engine, Knobs):
    def __init__(self, options):
        gpu.usual_memory = options.pop("memory", gpu.usual_memory)
        super().__init__(options)
        self.arrays = {}

    def hold_on_gpu(self, array, location="*"):
        """Registers a copy of the array, and returns its address."""
        held = gpu.upload(array)
        self.arrays[held.address] = held
        assert self.register_memory(held.address, held.nbytes, location) == 0
        return held.address

    def sleep(self, address):
        self.arrays[address].allocation.sleep()

    def wake(self, address, data):
        gpu.wake_with(self.arrays[address], data)

    def hold_on_host(self, array):
        self.arrays[array.ctypes.data] = array
        return self.hold(array)

    def contents(self, address):
        # Shows ThreadSanitizer that a peer's write has ended, which it cannot learn through another process.
        self.stats()
        return gpu.download(self.arrays[address])


class GpuNixlAgent(NixlAgent, Knobs):
    def __init__(self, options):
        gpu.usual_memory = options.pop("memory", gpu.usual_memory)
        super().__init__(options)

    def hold_on_gpu(self, array):
        held = gpu.upload(array)
        self.arrays[held.address] = held
        self.register_memory([(held.address, held.nbytes, 0, "")], "VRAM")
        return held.address

    def contents(self, address):
        self.stats()
        return gpu.download(self.arrays[address])
