"""The promise, in NIXL's terms."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import towline
from flight import CANARY, Missed, until_caught
from support import KIB, MIB, pattern, same, wait_until
from towline.compat.nixl import _bindings as bindings
from towline.compat.nixl import _errors

SIZE = 96 * MIB
ENDINGS = {
    "released": lambda agent, handles, address: agent.release_xfer_handle(handles[0]),
    "dropped": lambda agent, handles, address: handles.clear(),
    "deregistered": lambda agent, handles, address: agent.deregister_memory(
        agent.get_reg_descs([(address, SIZE, 0, "")], "DRAM")
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
@until_caught
def test_no_byte_of_a_read_lands_once_it_is(path, make_agent, spawn_agent, ending):
    agent, peer = make_agent(), spawn_agent()
    ours, theirs, spare = agent.hold_zeros(SIZE), peer.hold_pattern(SIZE), agent.hold_zeros(MIB)
    name, array = agent.meet(peer), agent.arrays[ours]
    handles = [agent.request("READ", ours, name, theirs, SIZE)]
    agent.transfer(handles[0])
    wait_until(lambda: array[0], pause=0)
    ENDINGS[ending](agent, handles, ours)
    if array.min():
        raise Missed
    array[:] = CANARY
    agent.run(agent.request("READ", spare, name, theirs, MIB))
    time.sleep(0.05)
    assert array.min() == array.max() == CANARY


def test_no_byte_of_a_write_lands_once_it_is_released_though_its_target_is_frozen(
    path, make_agent, spawn_agent
):
    agent, peer = make_agent(), spawn_agent()
    ours, theirs = agent.hold_pattern(MIB), peer.hold_zeros(MIB)
    name = agent.meet(peer)
    agent.run(agent.request("READ", ours, name, theirs, 1))
    peer.freeze()
    handle = agent.request("WRITE", ours + 1, name, theirs + 1, MIB - 1, b"late")
    assert agent.transfer(handle) == "PROC"
    with pytest.raises(bindings.nixlRepostActiveError):
        agent.transfer(handle)
    handle.release()
    peer.thaw()
    agent.send_notif(name, b"after")
    assert peer.await_notifs(1) == {agent.name: [b"after"]}
    assert not peer.contents(theirs).any()


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("fate", ["freeze", "kill"])
def test_a_lost_peer_is_a_disconnect_and_is_forgotten(path, make_agent, spawn_agent, fate, operation):
    agent, peer = make_agent(peer_timeout=1), spawn_agent()
    ours, theirs = agent.hold_zeros(MIB), peer.hold_pattern(MIB)
    name, metadata = agent.meet(peer), peer.get_agent_metadata()
    handle = agent.request(operation, ours, name, theirs, MIB)
    getattr(peer, fate)()
    agent.transfer(handle)
    for _ in range(2):
        with pytest.raises(bindings.nixlRemoteDisconnectError):
            agent.finish(handle)
    assert not agent.check_remote_metadata(name)
    with pytest.raises(bindings.nixlNotFoundError):
        agent.transfer(handle)
    agent.release_xfer_handle(handle)
    assert agent.add_remote_agent(metadata) == name


def test_a_notification_to_a_dead_peer_has_it_forgotten(make_agent, spawn_agent, caplog):
    agent, peer = make_agent(), spawn_agent()
    name = agent.meet(peer)
    peer.kill()
    agent.send_notif(name, b"heartbeat")
    wait_until(lambda: not agent.check_remote_metadata(name))
    assert "was not delivered" in caplog.text


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_old_metadata_opens_nothing_in_a_successor(path, make_agent, operation):
    """It has the same name, the same port, and the same memory at the same address."""
    agent, first, array = make_agent(), make_agent(name="peer"), pattern(4 * KIB)
    ours, theirs = agent.hold_zeros(array.size), first.hold(array)
    old = first.get_agent_metadata()
    first.close()
    successor = make_agent(name="peer", listen=first.address)
    successor.hold(array)
    for is_connected in False, True:
        handle = agent.request(operation, ours, agent.add_remote_agent(old), theirs, array.size)
        with pytest.raises(bindings.nixlRemoteDisconnectError, match="another node has its address"):
            agent.run(handle)
        assert same(array, pattern(array.size)), is_connected
        assert not agent.contents(ours).any()
        spare = agent.hold_zeros(array.size)
        agent.run(agent.request("READ", spare, agent.meet(successor), theirs, array.size))
        assert same(agent.contents(spare), array)


@pytest.mark.parametrize("is_polled", [False, True])
def test_no_release_succeeds_for_a_copy_that_could_not_be_stopped(make_agent, is_polled):
    agent = make_agent()
    address = agent.hold_zeros(KIB)
    handle = agent.request("WRITE", address, agent.name, address + 8, 8)
    handle._op = mock.Mock(**{"result.side_effect": towline.Unfenced("the device is stuck")})
    for call in [agent.check_xfer_state] * is_polled + [agent.release_xfer_handle] * 2:
        with pytest.raises(bindings.nixlBackendError):
            call(handle)


def test_no_thread_sees_a_failed_transfer_as_done(make_agent):
    agent, peer = make_agent(), make_agent()
    ours, theirs = agent.hold_zeros(KIB), peer.hold_zeros(KIB)
    name = agent.meet(peer)
    peer.deregister_memory(peer.get_reg_descs([(theirs, KIB, 0, "")], "DRAM"))

    def poll(handle):
        with pytest.raises(bindings.nixlNotFoundError):
            wait_until(lambda: agent.check_xfer_state(handle) != "PROC", pause=0)

    with ThreadPoolExecutor(3) as pool:
        for _ in range(200):
            agent.transfer(handle := agent.request("WRITE", ours, name, theirs, KIB))
            list(pool.map(poll, [handle] * 3))


def test_failures_are_logged_without_a_further_call_and_without_a_flood(make_agent, caplog):
    agent, peer = make_agent(), make_agent(name="departed")
    name = agent.meet(peer)
    handle = agent.request("READ", agent.hold_zeros(KIB), agent.name, agent.hold_zeros(KIB), 8)
    peer.close()
    agent.send_notif(name, b"anybody?")
    wait_until(lambda: "a notification to 'departed' was not delivered" in caplog.text)
    for _ in range(1000):
        with pytest.raises(bindings.nixlNotPostedError):
            agent.check_xfer_state(handle)
    assert caplog.text.count("has not been posted") < 100
    _errors._repeats.cache_clear()
