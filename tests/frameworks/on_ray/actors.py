"""An actor that makes and takes tensors by Ray's NIXL transport."""

import importlib.util
import os

import ray
from ray.experimental.rdt.util import get_tensor_transport_manager

from harness import PATIENCE, Digest

SIZE = 8 << 20


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Actor:
    @ray.method(tensor_transport="nixl")
    def make(self, seed, sizes):
        import torch

        generator = torch.Generator().manual_seed(seed)
        tensors = [torch.rand(size // 4, generator=generator) for size in sizes]
        self._made = self.take(tensors)
        return tensors

    def made(self):
        return self._made

    def take(self, tensors):
        return list(map(Digest.of, tensors))

    def received(self):
        """The bytes that Towline has brought here."""
        return sum(_transport().get_nixl_agent().stats()["bytes_received"].values())

    def registered(self):
        """How many tensors Ray has registered here."""
        return len(_transport()._tensor_desc_cache)

    def peers(self):
        """For each known peer, Ray's count of its deregistrations. Ray adds a peer anew when that changes."""
        return list(_transport()._remote_agents.values())

    def finds_nixl(self):
        return importlib.util.find_spec("nixl") is not None

    def import_vllm(self):
        """What Ray imports to make one of vLLM's workers."""
        import vllm.v1.executor.ray_executor_v2  # noqa: F401

    def start_as_vllm(self, variables):
        """The first steps of such a worker. Gives the module of the agent that vLLM's connectors then use."""
        from vllm.plugins import load_general_plugins

        os.environ.update(variables | os.environ)
        load_general_plugins()
        from vllm.distributed.nixl_utils import NixlWrapper

        return NixlWrapper and NixlWrapper.__module__


def _transport():
    return get_tensor_transport_manager("NIXL")


def ask(method, *arguments):
    return ray.get(method.remote(*arguments), timeout=PATIENCE)


def move(sender, receiver, seed, sizes=(SIZE,)):
    """Checks that new tensors arrive whole, and by Towline. They live as long as the result."""
    before = ask(receiver.received)
    reference = sender.make.remote(seed, sizes)
    arrived = ask(receiver.take, reference)
    assert arrived == ask(sender.made)
    assert tuple(digest.size for digest in arrived) == sizes
    assert ask(receiver.received) - before == sum(sizes)
    return reference
