"""After a known load, each of Towline's series in vLLM's /metrics has exactly the value that it implies."""

import collections

from ec.checks import MIB, TOKEN_BYTES, TWO_RANKS, assert_delivered, started, wait_for_node
from ec.proxy import ask, encode, relay
from harness import HOST, fresh_port, wait_for
from series import NODE, await_equal, calls, of_connector, of_node, received, with_pool

SIZE = 64 * TOKEN_BYTES
_NAMES = """pushes bytes_pushed pushes_failed pushes_cancelled leases_expired pool_overflows received pulled
    resident_hits copies evictions fallbacks store_hits store_misses store_errors store_published
    store_dropped"""


def expect_counts(instance, **counts):
    """All others are there, at 0."""
    expected = dict.fromkeys(_NAMES.split(), 0) | counts
    await_equal(lambda: of_connector(instance.metrics(), "vllm:towline_connector_"), expected)


def node_series(instance):
    page = instance.metrics()
    return [of_node(page, stats["address"]) for stats in instance.node_stats()]


def cache_requests(instance):
    return [(node["cache_hits_total"], node["cache_misses_total"]) for node in node_series(instance)]


def test_five_new_images_are_five_misses_whether_pushed_or_pulled(instance):
    encoder, consumer = started(instance("producer"), instance("consumer"))
    for one in encoder, consumer:
        expect_counts(one)
        assert node_series(one) == [NODE | with_pool(64 * MIB)]

    for number in range(5):
        assert_delivered(*relay(encoder, consumer, {f"pushed {number}": 64}, consumer.address))
    assert cache_requests(encoder) == cache_requests(consumer) == [(0, 5)]
    for number in range(5):
        assert_delivered(*relay(encoder, consumer, {f"pulled {number}": 64}))
    expect_counts(encoder, pushes=5, bytes_pushed=5 * SIZE)
    expect_counts(consumer, received=5, pulled=5)
    # The model's tensors are the pool's.
    got = received(10 * SIZE, "shm", "mapped") | calls(get=5, take=5) | with_pool(64 * MIB, 10 * SIZE)
    await_equal(lambda: node_series(consumer)[0], NODE | got | {"cache_misses_total": 10, "peers shm": 1})
    wait_for_node(encoder, offers=0)
    (sent,) = node_series(encoder)
    # Its other peer and its puts are for the leases, whose renewals go by the clock.
    puts = sent["operation_seconds_count put"]
    assert puts >= 20
    assert sent == NODE | with_pool(64 * MIB) | calls(push=5, put=puts) | {
        "sent_bytes_total shm": 10 * SIZE,
        "cache_misses_total": 10,
        "store_reads_total found": 5,
        "store_reads_total absent": sent["store_reads_total absent"],
        "cache_items": 10,
        "cache_bytes": 10 * SIZE,
        "peers shm": 2,
    }

    assert_delivered(*relay(encoder, consumer, {"pushed 0": 64}, consumer.address))
    expect_counts(encoder, pushes=6, bytes_pushed=5 * SIZE)
    assert cache_requests(encoder) == cache_requests(consumer) == [(1, 10)]


def test_the_ranks_add_up_and_agree_with_the_log(instance):
    encoder, consumer = started(instance("producer"), instance("consumer", parallel=TWO_RANKS))
    assert_delivered(*relay(encoder, consumer, {"cat": 64}, consumer.address), ranks=2)
    assert_delivered(*relay(encoder, consumer, {"dog": 64}), ranks=2)
    expect_counts(encoder, pushes=1, bytes_pushed=2 * SIZE)
    expect_counts(consumer, received=2, pulled=2)
    assert [node["received_bytes_total shm"] for node in node_series(consumer)] == [2 * SIZE] * 2
    assert consumer.counts() == collections.Counter(received=2, pulled=2)

    _, params = encode(encoder, {"bird": 64})
    encoder.kill()
    assert ask(consumer, {"bird": 64}, params).encoded == ["bird"]
    consumer.reset()
    consumer.counts()
    expect_counts(consumer, received=2, pulled=2, fallbacks=1, evictions=4)


def test_an_idle_encoder_shows_what_happens_after_its_last_step(instance, store):
    (encoder,) = started(instance("producer", extra={"timeout": 1, **store.extra}))
    encode(encoder, {"cat": 64}, f"tcp://{HOST}:{fresh_port()}")
    wait_for(lambda: not encoder.has_work(), "the last step")
    expect_counts(encoder, pushes_failed=1, leases_expired=1, store_misses=1, store_published=1)


def test_an_output_from_the_store_and_one_that_overflows_the_pool(instance, store):
    first, second = started(*(instance("producer", pool=MIB, extra=store.extra) for _ in range(2)))
    encode(first, {"larger than the pool": 256})
    expect_counts(first, pool_overflows=1, store_misses=1, store_published=1)
    assert encode(second, {"larger than the pool": 256})[0].encoded == []
    expect_counts(second, pool_overflows=1, store_hits=1)
