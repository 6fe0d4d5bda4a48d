"""NIXL's drop-in moves exact bytes, and refuses bad input with NIXL's own exceptions."""

import gc
import pickle

import numpy as np
import pytest

from support import KIB, MIB, free_port, pattern, same, wait_until
from towline.compat.nixl import _bindings as bindings
from towline.compat.nixl import _vendor, nixl_agent_config

PAGE = 4 * KIB


@pytest.fixture
def agent(make_agent):
    return make_agent(name="here", config={"capture_telemetry": True})


@pytest.fixture
def peer(spawn_agent):
    return spawn_agent(name="there")


@pytest.mark.parametrize("size", [1, PAGE, 5 * MIB + 3])
def test_a_handle_writes_and_reads_again_and_again(path, agent, peer, size):
    source, back, theirs = agent.hold_zeros(size), agent.hold_zeros(size), peer.hold_zeros(size)
    name = agent.meet(peer)
    write, read = (
        agent.request("WRITE", source, name, theirs, size),
        agent.request("READ", back, name, theirs, size),
    )
    for seed in range(3):
        agent.arrays[source][:] = pattern(size, seed)
        agent.run(write)
        agent.run(read)
        assert same(peer.contents(theirs), pattern(size, seed))
        assert same(agent.contents(back), pattern(size, seed))


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("kind", [list, np.int32, np.int64])
def test_strided_and_plain_lists_are_chosen_from_by_index(path, agent, peer, operation, kind):
    """Here two layers of which each block gives its second half, and there the same number of whole pages."""
    layers, theirs = (
        [agent.hold_pattern(100 * PAGE, seed) for seed in (1, 2)],
        peer.hold_pattern(100 * PAGE, 3),
    )
    name = agent.meet(peer)
    halves = np.array([(layer + PAGE, PAGE, 0, 2 * PAGE, 50) for layer in layers], np.uint64)
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", halves, "VRAM")
    remote = agent.prep_xfer_dlist(name, [(theirs + page * PAGE, PAGE, 0) for page in range(100)], "VRAM")
    own, other = (np.random.default_rng(seed).permutation(100)[:70] for seed in (1, 2))
    here = np.concatenate([agent.contents(layer) for layer in layers]).reshape(100, 2, PAGE)
    there = peer.contents(theirs).reshape(100, PAGE)
    indices = [each.tolist() if kind is list else each.astype(kind) for each in (own, other)]
    handle = agent.make_prepped_xfer(operation, local, indices[0], remote, indices[1], b"moved")
    agent.release_dlist_handle(local)
    agent.run(handle)

    if operation == "READ":
        here[own, 1] = there[other]
    else:
        there[other] = here[own, 1]
    assert same(np.concatenate([agent.contents(layer) for layer in layers]), here.reshape(-1))
    assert same(peer.contents(theirs), there.reshape(-1))
    assert peer.await_notifs(1) == {"here": [b"moved"]}
    telemetry = agent.get_xfer_telemetry(handle)
    assert (telemetry.descCount, telemetry.totalBytes) == (70, 70 * PAGE)
    assert telemetry.xferDuration >= telemetry.postDuration > 0


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("blocks", [3, 40])
def test_blocks_move_between_two_strided_caches(path, agent, peer, operation, blocks):
    """Many blocks of each layer travel as lists of pages, and a few as pieces. The last layer has others."""
    sides = [(agent, "", 1), (peer, "there", 2)]
    layers = [[side.hold_pattern(100 * PAGE, 9 * halves + n) for n in range(3)] for side, _, halves in sides]
    agent.meet(peer)
    lists, indices, caches = [], [], []
    for (side, name, halves), bases in zip(sides, layers, strict=True):
        rows = [(base, PAGE, 0, halves * PAGE, 100 // halves) for base in bases]
        lists.append(agent.prep_xfer_dlist(name, np.array(rows, np.uint64), "DRAM"))
        chosen = [np.random.default_rng(halves + n // 2).permutation(50)[:blocks] for n in range(3)]
        indices.append(np.concatenate([n * 100 // halves + each for n, each in enumerate(chosen)]))
        caches.append(np.concatenate([side.contents(base) for base in bases]).reshape(-1, halves, PAGE))
    agent.run(agent.make_prepped_xfer(operation, lists[0], indices[0], lists[1], indices[1]))

    to, source = (0, 1) if operation == "READ" else (1, 0)
    caches[to][indices[to], 0] = caches[source][indices[source], 0]
    for (side, _, _), bases, expected in zip(sides, layers, caches, strict=True):
        assert same(np.concatenate([side.contents(base) for base in bases]), expected.reshape(-1))


def test_pages_of_unequal_lengths_are_refused(agent):
    address = agent.hold_pattern(100 * PAGE)
    local, remote = (
        agent.prep_xfer_dlist(name, np.array([(address, n, 0, PAGE, 50) for n in lengths], np.uint64), "DRAM")
        for name, lengths in (("", (8, 16)), ("here", (16, 8)))
    )
    with pytest.raises(bindings.nixlInvalidParamError, match="lengths"):
        agent.make_prepped_xfer("READ", local, np.arange(100), remote, np.arange(100))


def test_a_strided_list_may_stand_for_far_more_pieces_than_a_transfer_has(agent):
    address, rows = agent.hold_pattern(2 * MIB), 2000
    every_byte = np.array([(address, 1, 0, 1, 2 * MIB)] * rows, np.uint64)
    local, remote = (agent.prep_xfer_dlist(name, every_byte, "DRAM") for name in ("", "here"))
    agent.run(agent.make_prepped_xfer("READ", local, [0], remote, [rows * 2 * MIB - 1]))
    assert agent.contents(address)[0] == pattern(2 * MIB)[-1]


def test_a_large_writes_notification_needs_no_polling_and_follows_its_last_byte(path, agent, peer):
    ours, theirs = agent.hold_pattern(20 * MIB), peer.hold_zeros(20 * MIB)
    handle = agent.request("WRITE", ours, agent.meet(peer), theirs, 20 * MIB, b"first")
    agent.transfer(handle, b"\0\xff")
    assert peer.await_notifs(1) == {"here": [b"\0\xff"]}
    assert same(peer.contents(theirs), pattern(20 * MIB))


def test_notifications_keep_their_order_from_the_first_on(agent, peer):
    name, messages = agent.meet(peer), [str(number).encode() for number in range(500)]
    for message in messages:
        agent.send_notif(name, notif_msg=message)
    assert peer.await_notifs(500) == {"here": messages}
    agent.send_notif("here", "to itself")
    wait_until(lambda: agent.check_remote_xfer_done("here", b"self", tag_is_prefix=False))
    assert agent.notifs == {"here": []}


def test_a_source_that_never_takes_its_notifications_goes_on_serving(agent, make_agent):
    """As in Ray. Each round has more than half of what may wait."""
    source = make_agent(name="source")
    ours, theirs = agent.hold_zeros(8), source.hold_pattern(8)
    handle = agent.request("READ", ours, agent.meet(source), theirs, 8)
    for number in range(200):
        agent.run(handle, bytes([number]) * (MIB // 2))
        if number % 100 == 99:
            source.check_remote_metadata("here")
    # To ask for them would make room, so the test looks inside for the arrival of the last.
    wait_until(lambda: source._directory._inbox._added == 100 * MIB)
    with source._directory._catching_up:
        pass
    assert [message[0] for message in source.update_notifs()["here"]] == list(range(72, 200))


def test_a_notification_outlives_an_agent_that_is_dropped_at_once(make_agent, peer):
    agent = make_agent(name="brief")
    agent.send_notif(agent.meet(peer), b"farewell")
    agent.close()
    assert peer.await_notifs(1) == {"brief": [b"farewell"]}


def test_empty_memory_can_be_registered_and_named(agent, make_agent):
    other, ours = make_agent(name="other"), agent.hold_zeros(PAGE)
    theirs = other.hold_pattern(PAGE)
    empty = agent.register_memory([(0, 0, 0, ""), (ours, 0, 0, "")], "DRAM")
    lists = (
        agent.get_xfer_descs([(at, PAGE, 0), (at + PAGE, 0, 0), (0, 0, 0)], "DRAM") for at in (ours, theirs)
    )
    handle = agent.initialize_xfer("READ", *lists, agent.meet(other))
    agent.deregister_memory(empty)
    agent.run(handle)
    assert same(agent.contents(ours), pattern(PAGE))


def test_a_fetch_gives_what_the_listener_has_registered_before(agent, make_agent):
    port = free_port()
    listener = make_agent(name="listener", config={"enable_listen_thread": True, "listen_port": port})
    for _ in range(5):
        newest = agent.get_xfer_descs([(listener.hold_zeros(PAGE), PAGE, 0)], "DRAM")
        agent.fetch_remote_metadata("listener", "127.0.0.1", port)
        wait_until(lambda: agent.check_remote_metadata("listener", newest))  # noqa: B023


def test_partial_metadata_adds_up(agent, make_agent):
    other = make_agent(name="other")
    parts = [other.get_reg_descs([(other.hold_zeros(PAGE + at), PAGE, 0, "")], "DRAM") for at in range(2)]
    for known, part in enumerate(parts, 1):
        assert agent.add_remote_agent(other.get_partial_agent_metadata(part, True)) == b"other"
        assert [agent.check_remote_metadata("other", each.trim()) for each in parts] == [True, known == 2]


def test_the_listener_takes_metadata_and_gives_it_without_being_polled(agent, spawn_agent):
    port = free_port()
    agent.fetch_remote_metadata("listener", "127.0.0.1", port)
    listener = spawn_agent(name="listener", config={"enable_listen_thread": True, "listen_port": port})
    wait_until(lambda: agent.check_remote_metadata("listener"))
    agent.send_local_metadata("127.0.0.1", port)
    wait_until(lambda: listener.check_remote_metadata("here"))
    agent.invalidate_local_metadata("127.0.0.1", port)
    wait_until(lambda: not listener.check_remote_metadata("here"))


def test_registrations_that_start_together_are_undone_one_by_one(agent, make_agent):
    other, ours = make_agent(name="other"), agent.hold_zeros(2 * PAGE)
    theirs = other.hold_pattern(2 * PAGE)
    short = other.register_memory([(theirs, PAGE, 0, "")], "DRAM")
    handle = agent.request("READ", ours, agent.meet(other), theirs, 2 * PAGE)
    other.deregister_memory(short)
    agent.run(handle)
    with pytest.raises(bindings.nixlNotFoundError):
        other.deregister_memory(short)


def test_tensors_are_their_own_descriptors(agent, torch):
    tensors = [torch.arange(8.0), torch.zeros(8)]
    agent.register_memory(tensors)
    agent.run(agent.initialize_xfer("WRITE", *map(agent.get_xfer_descs, tensors), "here"))
    assert torch.equal(*tensors)
    assert agent.get_reg_descs(torch.zeros(2, 3).t()) is None


def test_lists_travel_without_pickle(agent):
    lists = agent.get_xfer_descs([(1, 2, 3)], "cuda"), agent.get_reg_descs([(1, 2, 3, "info")], "DRAM")
    for descs in lists:
        assert agent.deserialize_descs(agent.get_serialized_descs(descs)) == descs
        with pytest.raises(bindings.nixlMismatchError, match="both ends must switch"):
            agent.deserialize_descs(pickle.dumps(descs))


def test_an_agent_that_is_dropped_frees_its_port(make_agent):
    config = {"enable_listen_thread": True, "listen_port": free_port()}
    first = make_agent(config=config)
    with pytest.raises(bindings.nixlBackendError, match="in use"):
        make_agent(config=config)
    first.close()
    type(first)({"config": config})
    gc.collect()
    make_agent(config=config)


def test_ignored_variables_are_listed_once(make_agent, monkeypatch, caplog):
    for name in "UCX_NET_DEVICES", "NIXL_PLUGIN_DIR", "UCX_RCACHE_MAX_UNRELEASED":
        monkeypatch.setenv(name, "1")
    make_agent(), make_agent()
    assert caplog.text.count("Towline ignores NIXL_PLUGIN_DIR, UCX_NET_DEVICES;") == 1


class TestBadInput:
    @pytest.fixture
    def scene(self, agent, make_agent):
        class Scene:
            other = make_agent(name="other")
            ours, theirs = agent.hold_zeros(4 * PAGE), other.hold_pattern(4 * PAGE)
            agent.meet(other)
            local = agent.prep_xfer_dlist("", [(ours, PAGE, 0), (ours + PAGE, 1, 0)], "DRAM")
            remote = agent.prep_xfer_dlist("other", np.array([[theirs, PAGE, 0, PAGE, 4]]), "DRAM")

            def choose(self, own, theirs):
                return agent.make_prepped_xfer("READ", self.local, own, self.remote, theirs)

            def spent(self):
                (handle := self.choose([0], [0])).release()
                return handle

        return Scene()

    @pytest.mark.parametrize(
        ("kind", "cause", "call"),
        [
            ("Mismatch", "no agent's metadata", lambda agent, s: agent.add_remote_agent(b"junk")),
            (
                "Mismatch",
                "no agent's metadata",
                lambda agent, s: agent.add_remote_agent(s.other.get_agent_metadata()[:-1]),
            ),
            (
                "Mismatch",
                "Both ends must switch",
                lambda agent, s: agent.add_remote_agent(b"nixlSerDes|Agent"),
            ),
            ("InvalidParam", "this agent's name", lambda agent, s: agent.meet(agent)),
            ("InvalidParam", "index 4 is out of range", lambda agent, s: s.choose([0], [4])),
            ("InvalidParam", "run from -1", lambda agent, s: s.choose([-1], [0])),
            ("InvalidParam", "to 4294967296", lambda agent, s: s.choose([0], [2**32])),
            ("InvalidParam", "not empty", lambda agent, s: s.choose([], [])),
            ("InvalidParam", "differ", lambda agent, s: s.choose([0], [0, 1])),
            ("InvalidParam", "differ", lambda agent, s: s.choose([1], [0])),
            (
                "InvalidParam",
                "another use",
                lambda agent, s: agent.make_prepped_xfer("READ", s.remote, [0], s.local, [0]),
            ),
            ("InvalidParam", "released", lambda agent, s: agent.transfer(s.spent())),
            ("InvalidParam", "released", lambda agent, s: agent.check_xfer_state(s.spent())),
            ("InvalidParam", "already", lambda agent, s: agent.create_backend("UCX")),
            (
                "InvalidParam",
                "outside any memory",
                lambda agent, s: agent.prep_xfer_dlist("", np.array([[s.ours, 1, 0, 2**62, 9]]), "DRAM"),
            ),
            ("NotPosted", "not been posted", lambda agent, s: agent.check_xfer_state(s.choose([0], [0]))),
            ("NotFound", "'nobody'", lambda agent, s: agent.send_notif("nobody", b"x")),
            (
                "NotFound",
                "memory of 'other'",
                lambda agent, s: agent.request("READ", s.ours, "other", s.theirs + 1, 4 * PAGE),
            ),
            (
                "NotFound",
                "memory of 'here'",
                lambda agent, s: agent.request("READ", s.ours - 1, "other", s.theirs, 1),
            ),
            (
                "NotFound",
                "memory of 'here'",
                lambda agent, s: agent.prep_xfer_dlist("", np.array([[s.ours, PAGE, 0, PAGE, 5]]), "DRAM"),
            ),
            ("NotFound", "storage back end", lambda agent, s: agent.register_memory([(0, 1, 3, "")], "FILE")),
            (
                "Backend",
                "not all host memory",
                lambda agent, s: agent.register_memory([(PAGE, 1, 0, "")], "DRAM"),
            ),
            ("NotSupported", "etcd", lambda agent, s: agent.send_local_metadata()),
        ],
    )
    def test_raises_nixls_own_and_logs_the_cause_and_moves_nothing(
        self, agent, scene, caplog, kind, cause, call
    ):
        with pytest.raises(getattr(bindings, f"nixl{kind}Error"), match=cause):
            call(agent, scene)
        assert cause in caplog.text
        assert not agent.contents(scene.ours).any()

    def test_a_back_end_that_needs_nixl_says_so(self, agent, monkeypatch):
        monkeypatch.setattr(_vendor, "_package", lambda: None)
        monkeypatch.setattr(_vendor, "plugins", tuple)
        with pytest.raises(bindings.nixlNotFoundError, match="'POSIX', and NIXL is not installed"):
            agent.create_backend("POSIX")
        with pytest.raises(TypeError, match="sync_mode"):
            nixl_agent_config(sync_mode=1)
