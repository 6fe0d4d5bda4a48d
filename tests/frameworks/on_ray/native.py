"""An actor that makes and takes tensors by Towline's own transport, and a host that has only that."""

import os
import weakref
from unittest import mock

import ray
import torch
from ray.experimental.rdt.util import get_tensor_transport_manager

import towline.integrations.ray
from harness import Digest

towline.integrations.ray.register()

SIZE = 8 << 20
CANARY = 0xEE
DTYPES = "bool", "uint8", "int64", "float16", "bfloat16", "float32", "complex64", "float8_e4m3fn"


def transport():
    return get_tensor_transport_manager("TOWLINE")


def filled(value):
    return torch.full((SIZE,), value, dtype=torch.uint8)


def assortment():
    numbers = torch.rand(300, 700, generator=torch.Generator().manual_seed(1)) * 2
    return {
        "dtypes": [numbers.floor().to(getattr(torch, name)) for name in DTYPES],
        "views": [numbers.t(), numbers[::2, 5:], numbers[0].expand(3, 700), numbers[:0], numbers[0, 0]],
        "parameter": [torch.nn.Parameter(numbers)],
        "twice": [numbers, numbers],
    }


def digests(item):
    def digest(tensor):
        return tensor.shape, Digest.of(
            tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
        )

    return {name: list(map(digest, tensors)) for name, tensors in item.items()}


@ray.remote(num_cpus=0)
class Actor:
    @ray.method(tensor_transport="towline")
    def make(self, function, *arguments):
        return function(*arguments)

    @ray.method(tensor_transport="towline")
    def make_watched(self):
        tensor = filled(1)
        self._watched = weakref.ref(tensor)
        return tensor

    def holds_watched(self):
        return self._watched() is not None

    @ray.method(tensor_transport="towline")
    def make_half(self):
        """Its offer has only the first half until `finish`, which keeps a reader in mid-transfer."""
        put = transport().node.put

        def put_half(*arguments, **options):
            del transport().node.put
            self._half = put(*arguments, **options, ready=SIZE // 2)
            return self._half

        transport().node.put = put_half
        return filled(1)

    def finish(self):
        self._half.set_ready(SIZE)

    def call(self, function, *arguments):
        return function(*arguments)


def stats():
    return transport().node.stats()


def received():
    return sum(stats()["bytes_received"].values())


def total(tensor):
    return int(tensor.sum())


class Host:
    """Calls the transport as Ray does, on a host where no Ray runs."""

    def __init__(self, options):
        self.address = options["address"]

    def restart(self, variables):
        self._transport = type(transport())()
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch("ray.util.get_node_ip_address", return_value=self.address),
        ):
            return self._transport.node.address

    def offer(self):
        return self._transport.extract_tensor_transport_metadata("object", [filled(1)])

    def read(self, offer):
        transfer = self._transport.get_communicator_metadata(None, None)
        return total(*self._transport.recv_multiple_tensors("object", offer, transfer))
