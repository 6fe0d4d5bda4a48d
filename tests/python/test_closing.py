"""A node that closes says what nobody will receive, and is silent otherwise."""

import pytest

from support import run_script

PRELUDE = """
import logging, sys, towline
logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message)s")
node, peer = towline.Node(pool="1MiB"), towline.Node(pool="1MiB")
"""
ENDINGS = {"close": "node.close(); node.close()", "collection": "del node", "exit": ""}


@pytest.mark.parametrize("ending", ENDINGS)
def test_unread_offers_get_one_warning(ending):
    work = """
for number in range(5):
    node.put(f"image-{number}", b"x", readers=2)
peer.get(node.address, "image-0")
"""
    (line,) = run_script(PRELUDE + work + ENDINGS[ending]).splitlines()
    assert line.startswith("WARNING The node is closing with 5 unread offer(s)")
    assert '"image-0", "image-1", "image-2" and 2 more. Wait for each put\'s result()' in line


def test_untaken_deliveries_get_one_warning():
    work = 'peer.push(node.address, "request-7", b"x").result()'
    (line,) = run_script(PRELUDE + work).splitlines()
    assert 'with 1 pushed item(s) that nobody has taken: "request-7"' in line


def test_what_was_read_or_cancelled_or_is_for_anybody_gets_none():
    work = """
node.put("read", b"x")
node.put("cancelled", b"x").cancel()
node.put("weights", b"x", readers=sys.maxsize)
peer.push(node.address, "taken", b"x", content="hash").result()
node.take("taken")
peer.get(node.address, "read")
node.close(timeout=0)
"""
    assert run_script(PRELUDE + work) == ""
