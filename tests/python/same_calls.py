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

results = {}
for label, call in CALLS.items():
    mine[:], theirs[:] = pattern(SIZE, 1), pattern(SIZE, 2)
    try:
        result = call()
    except TypeError:
        result = "TypeError"
    results[label] = {"result": result, "bytes": [zlib.crc32(mine), zlib.crc32(theirs)]}
print(json.dumps(results), flush=True)
