"""An error says what has become of a key that is not there."""

import pytest

import towline
from support import wait_until

# A reader that waits is told of the cause at half of this. It must hear by the end, also on a busy machine.
WAITS = pytest.mark.parametrize(("timeout", "kind"), [(0, towline.NotFound), (0.6, towline.Timeout)])


def read_already(source, other):
    offer = source.put("key", b"data")
    other.get(source.address, "key")
    offer.result()
    return "already_read", f"already read by {other.address}"


def expired(source, other):
    with pytest.raises(towline.Expired):
        source.put("key", b"data", ttl=0.01).result()
    return "ttl_passed", "offer expired"


def cancelled(source, other):
    source.put("key", b"data").cancel()
    return "withdrawn", "cancelled or failed"


def pushed_elsewhere(source, other):
    source.push(other.address, "key", b"data").result()
    return "pushed_instead", r"pushed the key .* take\(\)"


def failed_to_push(source, other):
    other.cancel("key")
    with pytest.raises(towline.Cancelled):
        source.push(other.address, "key", b"data").result()
    return "withdrawn", "cancelled or failed"


def found_no_room(source, other):
    read_already(source, other)
    with pytest.raises(towline.PoolFull):
        source.put("key", bytes(40 << 20))
    return "withdrawn", "cancelled or failed"


def never_offered(source, other):
    source.put("another key", b"data").cancel()
    return "key_not_offered", "no such key|did not offer"


def reason_of(call, kind, reason, words):
    """A word that came too late leaves the plain cause, so a busy machine gets further tries."""

    def is_told():
        with pytest.raises(kind) as caught:
            call()
        errors.append(caught.value)
        return caught.value.reason != "key_not_offered" or reason == "key_not_offered" or len(errors) == 5

    errors = []
    wait_until(is_told)
    assert errors[-1].reason == reason
    with pytest.raises(kind, match=words):
        raise errors[-1]


@WAITS
@pytest.mark.parametrize(
    "fate", [read_already, expired, cancelled, pushed_elsewhere, failed_to_push, found_no_room, never_offered]
)
def test_a_get_names_the_fate_of_its_key(source, reader, make_node, fate, timeout, kind):
    expected = fate(source, make_node())
    reason_of(lambda: reader.get(source.address, "key", timeout=timeout), kind, *expected)


@WAITS
def test_a_get_of_what_was_pushed_to_the_reader(source, reader, make_node, timeout, kind):
    make_node().push(reader.address, "key", b"data").result()
    call = lambda: reader.get(source.address, "key", timeout=timeout)  # noqa: E731
    reason_of(call, kind, "pushed_instead", r"pushed to this node.*take\(\)")


def test_the_latest_fate_counts_and_a_reader_still_waits_for_the_next_offer(source, reader):
    expired(source, reader)
    expected = read_already(source, reader)
    reason_of(lambda: reader.describe(source.address, "key", timeout=0), towline.NotFound, *expected)
    waiting = reader.get_async(source.address, "key")
    wait_until(lambda: source.stats()["waiting_readers"])
    source.put("key", "again")
    assert waiting.result() == "again"


def test_a_stream_that_was_read_to_its_end(source, reader):
    writer = source.open_stream("key")
    writer.write(1)
    closed = writer.close()
    assert list(reader.read_stream(source.address, "key")) == [1]
    closed.result()
    late = reader.read_stream(source.address, "key", timeout=0.2)
    reason_of(late.read, towline.Timeout, "already_read", "already read")


@pytest.mark.parametrize(("timeout", "kind"), [(0, towline.NotFound), (0.01, towline.Timeout)])
def test_a_take_names_the_fate_of_its_key(source, reader, timeout, kind):
    reason_of(lambda: reader.take("key", timeout=timeout), kind, "no_delivery", r"with get\(\)")
    source.push(reader.address, "key", b"data").result()
    reader.take("key")
    reason_of(lambda: reader.take("key", timeout=timeout), kind, "already_read", "an earlier take")
