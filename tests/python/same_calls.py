"""Makes one series of calls on the engine of the named module, and prints each result and its effect."""

import importlib
import json
import sys
import time
import zlib

import numpy as np

from support import MIB, pattern, wait_until

module = importlib.import_module(sys.argv[1])
Read, Write = module.TransferOpcode.Read, module.TransferOpcode.Write
SIZE = 4 * MIB
NOBODY = "127.0.0.1:1"


def start(host="127.0.0.1", protocol="tcp"):
    made = module.TransferEngine()
    return made.initialize(host, "P2PHANDSHAKE", protocol, ""), made


def finish(batch_id):
    """0 if the batch was refused at once, else its last status."""
    status = 0
    while batch_id and not (status := engine.transfer_check_status(batch_id)):
        time.sleep(0.001)
    return status


def waited(*batch_ids):
    return engine.get_batch_transfer_status(list(batch_ids))


def notified(call, *arguments):
    status, notes = call(*arguments, module.TransferNotify("from", "text")), []
    wait_until(lambda: notes.extend(peer.get_notifies()) or notes)
    return status, [(note.name, note.msg) for note in notes]


def drained(ticket):
    status = ticket.drain(60_000)
    return status.name, int(status), ticket.status == status, ticket.drained


def pages(own, theirs, *fields, way="write", most=0, to=None):
    call = getattr(engine, f"batch_transfer_sync_{way}_pages")
    return call(to or name, np.int64(own), np.int64(theirs), np.int64(fields), most)


def one_range(capacity, own, theirs, lengths, to=None):
    return drained(
        engine.submit_scatter_write(to or name, [a], [capacity], [b], [64], [own], [theirs], [lengths])
    )


def managed():
    here, there = engine.allocate_managed_buffer(100), peer.allocate_managed_buffer(100)
    fresh = start()[1]  # Mooncake's first engine still has the peer's old list of regions.
    statuses = [
        engine.write_bytes_to_buffer(here, b"\0\xffbytes", 7),
        engine.read_bytes_from_buffer(here, 7).hex(),
        fresh.register_memory(here, 100),
        fresh.transfer_sync_write(name, here, there, 7),
        peer.read_bytes_from_buffer(there, 7).hex(),
        fresh.unregister_memory(here),
    ]
    return [*statuses, engine.free_managed_buffer(here, 100)]


def registered(addresses, lengths):
    """On an engine of its own."""
    return start()[1].batch_register_memory(addresses, lengths)


(_, engine), (_, peer) = start(), start()
name = f"127.0.0.1:{peer.get_rpc_port()}"
mine, theirs, spare = (np.zeros(SIZE, np.uint8) for _ in range(3))
a, b, c = (array.ctypes.data for array in (mine, theirs, spare))
half = SIZE // 2
assert engine.register_memory(a, SIZE) == peer.batch_register_memory([b, b + half], [half, half]) == 0
ONE = name, a + 5, b + 9, MIB
MANY = name, [a + MIB, a, a + half + 7], [b, b + half, b + 3 * MIB], [100, MIB, 70_000]

CALLS = {
    "write": lambda: engine.transfer_sync_write(*ONE),
    "read": lambda: engine.transfer_sync_read(*ONE),
    "keywords": lambda: engine.transfer_sync_read(
        target_hostname=name, buffer=a, peer_buffer_address=b, length=9, transport_hint=""
    ),
    "batch write": lambda: engine.batch_transfer_sync_write(*MANY),
    "batch read": lambda: engine.batch_transfer_sync_read(*MANY),
    "arrays for lists": lambda: engine.batch_transfer_sync_write(name, *map(np.uint64, MANY[1:])),
    "opcode": lambda: (engine.transfer_sync(*ONE, Write), engine.batch_transfer_sync(*MANY, Read)),
    "notified write": lambda: notified(engine.transfer_sync, *ONE, Write),
    "notified batch": lambda: notified(engine.batch_transfer_sync, *MANY, Read),
    "no notifications": lambda: engine.get_notifies(),
    "submit": lambda: finish(engine.transfer_submit_write(*ONE)),
    "async write": lambda: waited(engine.batch_transfer_async_write(*MANY)),
    "async read": lambda: waited(engine.batch_transfer_async_read(*MANY)),
    "async opcode": lambda: waited(engine.batch_transfer_async(*MANY, Write)),
    "no batches": lambda: waited(),
    "no bytes": lambda: engine.transfer_sync_write(name, a, b, 0),
    "no pieces": lambda: engine.batch_transfer_sync_write(name, [], [], []),
    "unequal lists": lambda: engine.batch_transfer_sync_write(name, [a], [b, b], [1]),
    "unequal lists, async": lambda: engine.batch_transfer_async_read(name, [a], [b], []),
    "unregistered there": lambda: engine.transfer_sync_write(name, a, c, 8),
    "past the end there": lambda: engine.transfer_sync_read(name, a, b + SIZE - 1, 2),
    "negative length": lambda: engine.transfer_sync_read(name, a, b, -1),
    "unknown peer": lambda: engine.transfer_sync_write(NOBODY, a, b, 8),
    "unknown peer, no pieces": lambda: engine.batch_transfer_sync_read(NOBODY, [], [], []),
    "unknown peer, async": lambda: engine.transfer_submit_write(NOBODY, a, b, 8),
    "probe": lambda: engine.send_probe(name),
    "probe of nobody": lambda: engine.send_probe(NOBODY),
    "first buffer": lambda: engine.get_first_buffer_address(name) - b,
    "first buffer of nobody": lambda: engine.get_first_buffer_address(NOBODY),
    "topology": lambda: json.loads(engine.get_local_topology())["cpu:0"],
    "warm-up": lambda: engine.warmup_efa_segment(name),
    "register nothing": lambda: engine.register_memory(c, 0),
    "register adjacent": lambda: registered([c, c + 8], [8, 8]),
    "unregister unknown": lambda: (engine.unregister_memory(a + 1), engine.batch_unregister_memory([c])),
    "register, unregister": lambda: (
        engine.register_memory(c, 8, "cpu:0"),
        engine.batch_unregister_memory([c]),
    ),
    "managed": managed,
    "protocols": lambda: [start(protocol=protocol)[0] for protocol in ("rdma", "anything")],
    "default ports": lambda: 15000 <= engine.get_rpc_port() <= 17000,
    "register overlapping": lambda: registered([c, c + 4], [8, 8]),
    "register unmapped": lambda: registered([4096], [8]),
    "unregistered here": lambda: engine.transfer_sync_write(name, c, b, 8),
    "across adjacent regions": lambda: engine.transfer_sync_write(name, a, b + half - 4, 8),
    "port in the name": lambda: start("127.0.0.1:23456")[1].get_rpc_port() == 23456,
    "one bad piece": lambda: engine.batch_transfer_sync_write(name, [a, a], [b, c], [8, 8]),
}

ARRAYS = name, *map(np.int64, MANY[1:])
FIELDS = [a + 1, 4096, b + 2, 8192, 4000], [a + half, 10, b + half, 20, 7]
RANGES = (
    name,
    [a, a + MIB],
    [99, MIB],
    [b + half, b],
    [50, MIB],
    [[90, 0], [1]],
    [[0, 41], [7]],
    [[9, 9], [70_000]],
)

BULK_CALLS = {
    "NIC hint": lambda: engine.transfer_sync_write(*ONE, nic_hint="absent_0"),
    "write arrays": lambda: engine.batch_transfer_sync_write_arrays(*ARRAYS),
    "read arrays": lambda: engine.batch_transfer_sync_read_arrays(*ARRAYS),
    "async write arrays": lambda: waited(engine.batch_transfer_async_write_arrays(*ARRAYS)),
    "async read arrays": lambda: waited(engine.batch_transfer_async_read_arrays(*ARRAYS)),
    "lists for arrays": lambda: engine.batch_transfer_sync_read_arrays(*MANY),
    "narrow array": lambda: engine.batch_transfer_sync_read_arrays(*ARRAYS[:3], np.int32([1, 1, 1])),
    "unequal arrays": lambda: engine.batch_transfer_sync_read_arrays(*ARRAYS[:3], np.int64([1])),
    "negative array": lambda: engine.batch_transfer_sync_read_arrays(*ARRAYS[:3], -ARRAYS[3]),
    "write pages": lambda: pages([3, 0, 9], [1, 7, 2], *FIELDS),
    "read pages": lambda: pages([3, 0, 9], [1, 7, 2], *FIELDS, way="read", most=2),
    "no pages": lambda: pages([], [], *FIELDS, to=NOBODY),
    "unequal pages": lambda: pages([1], [1, 2], *FIELDS),
    "negative page": lambda: pages([-1], [1], *FIELDS),
    "empty field": lambda: pages([1], [1], [a, 8, b, 8, 0]),
    "short field": lambda: pages([1], [1], [a, 8, b, 8]),
    "pages of nobody": lambda: pages([1], [1], *FIELDS, to=NOBODY),
    "page that wraps around": lambda: pages([2**62], [1], [a, 4, b, 8, 8]),
    "submit write": lambda: drained(engine.submit_scatter_write(*RANGES)),
    "submit read": lambda: drained(engine.submit_scatter_read(*RANGES)),
    "scatter write": lambda: engine.scatter_transfer_sync_write_with_ticket(*RANGES).status.name,
    "scatter read": lambda: engine.scatter_transfer_sync_read_with_ticket(*RANGES).drained,
    "no ranges": lambda: drained(engine.submit_scatter_read(NOBODY, *[[]] * 7)),
    "unequal ranges": lambda: drained(engine.submit_scatter_read(*RANGES[:-1], [])),
    "empty fragment": lambda: one_range(8, [8], [0], [0], to=NOBODY),
    "unequal fragments": lambda: one_range(8, [0, 1], [0], [1]),
    "fragment outside": lambda: (one_range(8, [7], [0], [2]), one_range(8, [0], [63], [2])),
    "negative offset": lambda: one_range(8, [-1], [0], [1]),
    "range of nobody": lambda: one_range(8, [0], [0], [1], to=NOBODY),
    "register for no peer": lambda: start()[1].register_memory(c, 8, remote_accessible=False),
}

results = {}
for label, call in (BULK_CALLS | CALLS).items():
    mine[:], theirs[:] = pattern(SIZE, 1), pattern(SIZE, 2)
    try:
        result = call()
    except TypeError:
        result = "TypeError"
    except ValueError:
        result = "ValueError"
    results[label] = {"result": result, "bytes": [zlib.crc32(mine), zlib.crc32(theirs)]}
print(json.dumps(results), flush=True)
