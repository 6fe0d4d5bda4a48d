"""Pushes that ranks pass on: on every path, and between hosts whose links fail or are slow."""

import pathlib

import numpy as np
import pytest

import towline
from flight import CANARY
from processes import Agent, Buffer
from support import KIB, MIB, PATIENCE, pattern, received, same, wait_for_stats, wait_until

SIZE = 16 * MIB


def sent(node):
    return sum(node.stats()["bytes_sent"].values())


@pytest.fixture
def afar(make_node, path):
    """A sender without shared memory, as on another host, and ranks that reach each other on the path."""
    is_local = path.transport == "shm"
    ranks = [make_node(**({"transport": "auto"} if is_local else {})) for _ in range(3)]
    return make_node(**({"transport": "tcp"} if is_local else {})), ranks


@pytest.mark.parametrize("into", ["pool", "out", "cache"])
def test_the_bytes_enter_a_host_once(afar, path, into):
    sender, ranks = afar
    item = {"large": pattern(3 * MIB + 1), "small": pattern(9, 1), "step": 4}
    outs = [{"small": np.zeros(9, np.uint8), "large": np.zeros(3 * MIB + 1, np.uint8)} for _ in ranks]
    takes = [
        rank.take_async("key", out=out if into == "out" else None)
        for rank, out in zip(ranks, outs, strict=True)
    ]
    push = sender.push(
        [rank.address for rank in ranks], "key", item, content="id" if into == "cache" else None, timeout=600
    )
    assert push.result(PATIENCE) == {rank.address: "copied" for rank in ranks}
    for take in takes:
        got = take.result(PATIENCE)
        assert same(got["large"], item["large"])
        assert same(got["small"], item["small"])
        assert got["step"] == 4
    size, bypassed = 3 * MIB + 10, sum(rank.stats()["hops_bypassed"] for rank in ranks)
    assert bypassed < 2, "a busy machine may cost one hop"
    assert sent(sender) == (1 + bypassed) * size
    assert [received(rank) for rank in ranks] == [size] * 3
    assert sum(rank.stats()["bytes_relayed"] for rank in ranks) == (2 - bypassed) * size
    assert sum(rank.stats()["bytes_received"][path.transport] for rank in ranks) >= (2 - bypassed) * size
    for rank in ranks:
        wait_for_stats(rank, offers=0, leases=0, gets=0, errors={})


def test_content_that_some_ranks_have_gives_each_the_plain_values_of_its_own_push(afar):
    sender, ranks = afar
    for number, holder in enumerate(ranks):
        content, tensors = f"id {number}", {"a": pattern(MIB, number), "b": pattern(MIB, 9)}
        holder.keep(content, {"b": tensors["b"], "a": tensors["a"], "step": "old"})
        results = sender.push(
            [rank.address for rank in ranks], content, {**tensors, "step": "new"}, content=content
        ).result()
        assert results == {rank.address: "shared" if rank is holder else "copied" for rank in ranks}
        for got in (rank.take(content) for rank in ranks):
            assert (got["step"], same(got["a"], tensors["a"]), same(got["b"], tensors["b"])) == (
                "new",
                True,
                True,
            )


@pytest.mark.parametrize(("size", "checksum"), [(64 * KIB, False), (MIB, True)])
def test_a_small_push_and_one_with_a_checksum_come_from_the_sender(make_node, size, checksum):
    sender, ranks = make_node(transport="tcp"), [make_node(checksum=checksum) for _ in range(2)]
    sender.push([rank.address for rank in ranks], "key", pattern(size)).result()
    assert sent(sender) == 2 * size


class Hosts:
    """A sender, and ranks on hosts of their own. The ranks are in the order in which they pass a push on."""

    def __init__(self, site, count, *, ranks_on_each=1, rate="400mbit"):
        self.site = site
        hosts = [site.host(lan=f"10.0.0.{number + 1}/24") for number in range(count + 1)]
        options = {"token": "relay", "pool": 2 * SIZE, "prefault": False, "peer_timeout": 60}
        self.host_of = {}
        for number, host in enumerate(hosts):
            for _ in range(ranks_on_each if number else 1):
                self.host_of[host.spawn(Agent, listen=f"10.0.0.{number + 1}:0", **options)] = host
        self.sender, *self.ranks = self.host_of
        self.addresses = [rank.address for rank in self.ranks]
        self._pushes = 0
        self.limit(self.sender, rate)

    def limit(self, node, rate, *, incoming=False):
        host = self.host_of[node]
        place, device = (self.site.switch, self.site.port(host, "lan")) if incoming else (host, "lan")
        place.run(f"tc qdisc replace dev {device} root tbf rate {rate} burst 128k latency 50ms")

    def carried(self, node):
        """The bytes that its host's link has brought in, and sent."""
        lines = pathlib.Path(f"/proc/{self.host_of[node].pid}/net/dev").read_text().splitlines()
        (counts,) = [line.partition(":")[2].split() for line in lines if line.strip().startswith("lan:")]
        return int(counts[0]), int(counts[8])

    def start(self, size=SIZE):
        """Returns the key, and the buffer of each rank."""
        self._pushes += 1
        key, buffers = str(self._pushes), [Buffer(size) for _ in self.ranks]
        for rank, buffer in zip(self.ranks, buffers, strict=True):
            rank.start_take(key, buffer)
        self.sender.push(self.addresses, key, size, copy=False, timeout=600)
        return key, buffers

    def push(self):
        key, buffers = self.start()
        assert set(self.sender.ranks(key).values()) == {"copied"}
        for rank, buffer in zip(self.ranks, buffers, strict=True):
            rank.result(key)
            assert same(buffer.array, pattern(SIZE))

    def learn_order(self):
        """A rank has a session with the one that it read from, and so knows its incarnation."""
        self.push()
        dialled = {
            address: rank
            for rank in self.ranks
            for address, peer in rank.stats()["peers"].items()
            if peer["incarnation"] and address in self.addresses
        }
        (first,) = set(self.ranks) - set(dialled.values())
        self.ranks = [first]
        while self.ranks[-1].address in dialled:
            self.ranks.append(dialled[self.ranks[-1].address])
        assert len(self.ranks) == len(self.addresses)
        return self.ranks

    def bypassed(self):
        return sum(rank.stats()["hops_bypassed"] for rank in self.ranks)


def test_each_link_carries_one_copy(site):
    hosts = Hosts(site, 3, ranks_on_each=2)
    hosts.push()
    # A busy machine may cost a hop, or make a rank sample its sender.
    spare = (0.5 + hosts.bypassed()) * SIZE
    assert hosts.bypassed() < 2
    assert SIZE < hosts.carried(hosts.sender)[1] < SIZE + spare
    for rank in hosts.ranks:
        assert SIZE < hosts.carried(rank)[0] < SIZE + spare


def test_pushes_that_queue_behind_each_other_are_not_taken_for_slow_hops(site):
    hosts, keys = Hosts(site, 2, ranks_on_each=2, rate="40mbit"), [f"burst {number}" for number in range(24)]
    for key in keys:
        hosts.sender.push(hosts.addresses, key, MIB, copy=False, timeout=600)
    for key in keys:
        hosts.sender.result(key)
    assert sent(hosts.sender) < 1.25 * len(keys) * MIB


@pytest.mark.parametrize("rule", ["drop", "reject with tcp reset"])
def test_ranks_that_cannot_reach_each_other_read_from_the_sender(site, rule):
    hosts = Hosts(site, 2, rate="2gbit")
    for rank in hosts.ranks:
        chain = f"type filter hook input priority 0; ip saddr != 10.0.0.1 ip protocol tcp {rule};"
        hosts.host_of[rank].run(f"nft 'table ip wall {{ chain input {{ {chain} }}; }}'")
    for pushes in 1, 2:
        hosts.push()
        assert (hosts.bypassed(), sent(hosts.sender)) == (pushes, 2 * pushes * SIZE)


@pytest.mark.parametrize("frozen", [0, 1, 2])
def test_a_frozen_rank_holds_up_no_other(site, frozen):
    hosts = Hosts(site, 3, rate="200mbit")
    ranks = hosts.learn_order()
    key, buffers = hosts.start()
    wait_until(lambda: buffers[-1].array[0], pause=0.001)
    ranks[frozen].freeze()
    for rank, buffer in zip(ranks, buffers, strict=True):
        if rank is not ranks[frozen]:
            rank.result(key)
            assert same(buffer.array, pattern(SIZE))
            buffer.array[:] = CANARY
    ranks[frozen].thaw()
    assert set(hosts.sender.ranks(key).values()) == {"copied"}
    ranks[frozen].result(key)
    assert same(buffers[frozen].array, pattern(SIZE))


@pytest.mark.parametrize(("slow", "incoming"), [(0, True), (1, True), (0, False)])
def test_a_slow_link_is_bypassed(site, slow, incoming):
    hosts = Hosts(site, 3)
    ranks = hosts.learn_order()
    hosts.limit(ranks[slow], "6mbit", incoming=incoming)
    _, before = hosts.carried(ranks[slow])
    key, buffers = hosts.start()
    ranks[-1].result(key)
    assert same(buffers[-1].array, pattern(SIZE))
    assert hosts.carried(ranks[slow])[1] - before < SIZE // 2
    assert hosts.bypassed() > 0


@pytest.mark.parametrize("fault", ["kill", "cancel"])
def test_a_push_that_breaks_at_one_hop_fails_at_all_and_lands_no_more(site, fault):
    hosts = Hosts(site, 3)
    first, *others = hosts.learn_order()
    hosts.limit(hosts.sender, "40mbit")
    key, (_, *buffers) = hosts.start()
    wait_until(lambda: buffers[-1].array[0], pause=0.001)
    if fault == "kill":
        first.kill()
    else:
        assert hosts.sender.cancel(key)
        hosts.sender.overwrite(key)
    with pytest.raises(towline.PeerLost if fault == "kill" else towline.Cancelled):
        hosts.sender.result(key)
    assert hosts.sender.failed_ranks(key) == set(hosts.addresses)
    for rank, buffer in zip(others, buffers, strict=True):
        with pytest.raises(towline.Cancelled):
            rank.result(key)
        buffer.array[::-1] = CANARY
    for rank, buffer in zip(others, buffers, strict=True):
        wait_for_stats(rank, gets=0, offers=0, leases=0, deliveries=0, pool_bytes_used=0)
        assert buffer.array.min() == buffer.array.max() == CANARY
