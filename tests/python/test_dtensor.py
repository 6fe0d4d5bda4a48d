"""DTensors, in a gloo group of two ranks on a host that has only loopback."""

import os

import numpy as np
import pytest

import towline
from hosts import Site

WHOLE = np.arange(20, dtype="f").reshape(5, 4)
ROWS = WHOLE[:3], WHOLE[3:]


class Rank:
    def __init__(self, options):
        self._node = towline.Node(pool="4MiB")
        self.address = self._node.address

    def join(self, rank, file):
        import torch
        from torch.distributed import tensor

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
        self._torch, self._tensor, self._rank = torch, tensor, rank
        self._mesh = tensor.init_device_mesh("cpu", (2,))

    def _spread(self, values, dim):
        placement = self._tensor.Replicate() if dim is None else self._tensor.Shard(dim)
        return self._tensor.distribute_tensor(self._torch.tensor(values), self._mesh, [placement])

    def _partial(self):
        return self._tensor.DTensor.from_local(
            self._torch.tensor(WHOLE), self._mesh, [self._tensor.Partial()]
        )

    def _through(self, data, **options):
        self._node.put("key", data, **options)
        return towline.to_numpy(self._node.get(self.address, "key"))

    def send_shards(self, copy):
        rows = self._torch.nn.Parameter(self._spread(WHOLE, 0))
        data = {"rows": rows, "columns": self._spread(WHOLE, 1), "all": self._spread(WHOLE, None)}
        # The second lone tensor takes the way of a type that is remembered.
        return self._through(data, copy=copy), [self._through(rows, copy=copy) for _ in range(2)]

    def offer_whole(self):
        self._node.put("whole", {"weight": WHOLE}, readers=2)

    def load(self, address):
        weight = self._torch.nn.Parameter(self._spread(np.zeros_like(WHOLE), 1))
        losses = [(weight * weight).sum(), (weight.to_local() ** 2).sum()]
        out = {"weight": weight}
        columns = np.s_[:, 2 * self._rank : 2 * self._rank + 2]
        assert self._node.get(address, "whole", select=columns, out=out)["weight"] is weight
        for loss in losses:
            with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
                loss.backward()
        return weight.detach().full_tensor().numpy()

    def send_sum(self):
        return self._through(
            self._partial().redistribute(placements=[self._tensor.Replicate()], async_op=True)
        )

    def misuse(self, how):
        if how == "data":
            self._node.put("key", {"w": self._partial()})
        elif how == "out":
            self._node.get(self.address, "key", out={"w": self._partial()}, timeout=0)
        else:
            towline.pages(WHOLE, self._spread(np.arange(4), 0))


def on_both(ranks, method, *arguments):
    for rank in ranks:
        rank.tell(method, *arguments)
    return [rank.answer() for rank in ranks]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    file = tmp_path_factory.mktemp("gloo") / "store"
    with Site() as site:
        host = site.host()
        ranks = [host.spawn(Rank) for _ in range(2)]
        for index, rank in enumerate(ranks):
            rank.tell("join", index, file)
        for rank in ranks:
            rank.answer()
        yield ranks


@pytest.mark.parametrize("copy", [True, False])
def test_each_rank_sends_its_shard(ranks, copy):
    for index, (got, lone) in enumerate(on_both(ranks, "send_shards", copy)):
        assert [part.tolist() for part in (got["rows"], *lone)] == [ROWS[index].tolist()] * 3
        assert got["columns"].tolist() == WHOLE[:, 2 * index : 2 * index + 2].tolist()
        assert got["all"].tolist() == WHOLE.tolist()


def test_each_rank_fills_its_shard_and_autograd_sees_that(ranks):
    ranks[0].offer_whole()
    assert [whole.tolist() for whole in on_both(ranks, "load", ranks[0].address)] == [WHOLE.tolist()] * 2


def test_a_collective_under_way_is_waited_for(ranks):
    assert [total.tolist() for total in on_both(ranks, "send_sum")] == [(2 * WHOLE).tolist()] * 2


@pytest.mark.parametrize(
    ("how", "words"),
    [("data", r'at "w": .*Partial.*redistribute'), ("out", 'at "w": .*Partial'), ("indices", "over ranks")],
)
def test_a_shard_that_is_not_the_value_is_refused(ranks, how, words):
    for rank in ranks:
        rank.tell("misuse", how)
    for rank in ranks:
        with pytest.raises(towline.InvalidArgument, match=words):
            rank.answer()
