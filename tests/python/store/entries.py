import torch

from support import wait_until
from towline.integrations.stores import Namespace

NAMESPACE = Namespace("model", "main", torch.bfloat16)
# Too large to travel inside an answer.
SHAPE = (64, 1024)


def embedding(seed=0, shape=SHAPE, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def settle(store):
    wait_until(lambda: not store.stats()["pending"])
    return store.stats()


def put(store, identifier, tensor):
    """Whether the store took it."""
    before = store.stats()["published"]
    return store.publish(identifier, tensor) and settle(store)["published"] > before


def holds(store, identifier, tensor):
    hit = store.load({identifier: tuple(tensor.shape)}).get(identifier)
    assert hit is None or (hit.dtype == tensor.dtype and torch.equal(hit, tensor))
    return hit is not None


def wait_until_it_works(store, identifier):
    wait_until(lambda: put(store, identifier, embedding()) and holds(store, identifier, embedding()), 0.05)


def log(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "towline.store"]
