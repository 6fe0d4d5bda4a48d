"""Makes the same calls on the NIXL that the argument names, and prints what each gives as JSON."""

import importlib
import json
import os
import sys
import time
import zlib

import numpy as np

from loopback import require_loopback_only
from support import PATIENCE, pattern

require_loopback_only()
api = importlib.import_module(f"{sys.argv[1]}._api")
PAGE = 4096
results, spares = {}, []


def note(label, call):
    try:
        value = call()
        shown = (
            value
            if isinstance(value, bool | int | str | bytes | list | dict | tuple | None)
            else type(value).__name__
        )
    except Exception as error:
        value, shown = None, f"raises {type(error).__name__}"
    results[label] = [repr(shown), zlib.crc32(ours), zlib.crc32(theirs)]
    return value


def until(look):
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < deadline
    return found


def run(handle, message=b""):
    agent.transfer(handle, message)
    return until(lambda: agent.check_xfer_state(handle) == "DONE")


def request(operation, here, there, size, name="peer", message=b""):
    lists = (agent.get_xfer_descs([(address, size, 0)], "DRAM") for address in (here, there))
    return agent.initialize_xfer(operation, *lists, name, message)


def spare():
    """For a call whose failure may spoil NIXL's agent."""
    spares.append(api.nixl_agent(f"spare {len(spares)}"))
    return spares[-1]


def choose(own, other):
    return agent.make_prepped_xfer("READ", local, own, remote, other)


ours, theirs = pattern(16 * PAGE, 1), pattern(16 * PAGE, 2)
here, there = ours.ctypes.data, theirs.ctypes.data
agent, peer = (
    api.nixl_agent(name, api.nixl_agent_config(capture_telemetry=True)) for name in ("agent", "peer")
)
note("empty name", lambda: api.nixl_agent(""))
note("lists UCX", lambda: "UCX" in agent.get_plugin_list())
note("memory types", lambda: sorted(agent.get_backend_mem_types("UCX")))
note("unknown back end", lambda: agent.create_backend("UVX"))
note("back end twice", lambda: agent.create_backend("UCX"))
for number, (descs, kind) in enumerate(
    [
        ([(1, 2, 3)], "DRAM"),
        ([(1, 2, 3)], None),
        ([(1, 2, 3)], "RAM"),
        ([(1, 2, 3, "x")], "cpu"),
        ([[1, 2, 3]], "DRAM"),
        ([], "DRAM"),
        ([(-1, 2, 3)], "DRAM"),
    ]
    + [(np.ones(shape, dtype), "VRAM") for shape, dtype in [((2, 3), "u8"), ((2, 3), "i4"), ((2, 4), "u8")]]
):
    for getter in agent.get_xfer_descs, agent.get_reg_descs:
        made = note(f"{getter.__name__} {number}", lambda: getter(descs, kind))  # noqa: B023
        note(f"{getter.__name__} {number} holds", lambda: (made.descCount(), made[0], int(made.getType())))  # noqa: B023

registered = note("register", lambda: agent.register_memory([(here, 16 * PAGE, 0, "")], "DRAM"))
note("register again", lambda: agent.register_memory([(here, PAGE, 0, "")], "DRAM"))
note("register with an absent back end", lambda: agent.register_memory(registered, backends=["GDS"]))
note(
    "deregister what is not",
    lambda: agent.deregister_memory(agent.get_reg_descs([(there, 1, 0, "")], "DRAM")),
)
note("register host memory as VRAM", lambda: spare().register_memory([(there, 1, 0, "")], "VRAM"))
peer.register_memory([(there + at * PAGE, 8 * PAGE, 0, "") for at in (0, 8)], "DRAM")
note("unknown peer", lambda: request("READ", here, there, 1))
note("junk metadata", lambda: spare().add_remote_agent(b"junk"))
note("own metadata", lambda: spare().add_remote_agent(spares[-1].get_agent_metadata()))
for label in "add", "add again":
    note(label, lambda: agent.add_remote_agent(peer.get_agent_metadata()))
note("known", lambda: [agent.check_remote_metadata(name) for name in ("peer", b"peer", "nobody")])

handle = note("request", lambda: request("WRITE", here, there + PAGE, PAGE, message=b"written"))
note("state before posting", lambda: agent.check_xfer_state(handle))
note("write", lambda: run(handle))
note("its notification", lambda: until(peer.get_new_notifs))
note("post again", lambda: run(handle, b"other"))
note("the other notification", lambda: until(peer.update_notifs))
note("is taken once", lambda: [peer.check_remote_xfer_done("agent", b"oth") for _ in range(2)])
note(
    "telemetry",
    lambda: [getattr(agent.get_xfer_telemetry(handle), name) for name in ("totalBytes", "descCount")],
)
note("its back end", lambda: agent.query_xfer_backend(handle))
note("release twice", lambda: [agent.release_xfer_handle(handle) for _ in range(2)])
note("read", lambda: run(request("READ", here + 5, there + 9 * PAGE, 100, message=b"read")))
note("a read notifies", lambda: until(peer.get_new_notifs))
note("unregistered there", lambda: request("READ", here, there + 15 * PAGE, 2 * PAGE))
note("unregistered here", lambda: request("READ", here - 1, there, 2))
note("unknown operation", lambda: request("read", here, there, 2))

local = note(
    "prepare strided", lambda: agent.prep_xfer_dlist("", np.array([[here, PAGE, 0, 2 * PAGE, 8]]), "DRAM")
)
remote = note(
    "prepare",
    lambda: agent.prep_xfer_dlist("peer", [(there + at * PAGE, PAGE, 0) for at in range(16)], "DRAM"),
)
note("prepare unregistered", lambda: agent.prep_xfer_dlist("", [(there, PAGE, 0)], "DRAM"))
note("prepare without a type", lambda: agent.prep_xfer_dlist("", np.array([[here, PAGE, 0, PAGE, 8]])))
note("prepare overlapping", lambda: agent.prep_xfer_dlist("", np.array([[here, PAGE, 0, 1, 8]]), "DRAM"))
note("prepare no piece", lambda: agent.prep_xfer_dlist("", np.array([[here, PAGE, 0, PAGE, 0]]), "DRAM"))
note("prepare without a stride", lambda: agent.prep_xfer_dlist("", np.array([[here, PAGE, 0, 0, 8]]), "DRAM"))
note("by index", lambda: run(choose([7, 0, 3], np.array([15, 2, 3], np.int32))))
for label, own, other in (
    ("past the end", [8], [0]),
    ("negative", [-1], [0]),
    ("unequal", [0], [0, 1]),
    ("none", [], []),
):
    note(f"indices: {label}", lambda: choose(own, other))  # noqa: B023
note("across two registrations", lambda: request("READ", here, there + 7 * PAGE, 2 * PAGE))
note("notify", lambda: agent.send_notif("peer", b"\0\xff") or until(peer.get_new_notifs))
note("notify itself", lambda: agent.send_notif("agent", b"own") or until(agent.get_new_notifs))
note("notify nobody", lambda: agent.send_notif("nobody", b"x"))
note("serialize", lambda: agent.deserialize_descs(agent.get_serialized_descs(registered)) == registered)
note("remove twice", lambda: [agent.remove_remote_agent("peer") for _ in range(2)])
note("is forgotten", lambda: agent.check_remote_metadata("peer"))
note(
    "deregister a rebuilt list",
    lambda: agent.deregister_memory(agent.get_reg_descs([(here, 16 * PAGE, 0, "")], "DRAM")),
)
print(json.dumps(results), flush=True)
os._exit(0)
