"""After a known load, each of Towline's series in vLLM's /metrics has exactly the value that it implies."""

from kv.router import ask, assert_loaded, await_idle, prefill, prompt_of, relay
from series import NODE, await_equal, calls, nodes_on, of_connector, of_node, received

BLOCK_BYTES = 6 * 4 * 16 * 128
_NAMES = "offered", "released", "unclaimed", "abandoned", "loaded", "failed"


def expect_counts(instance, held_blocks=0, **counts):
    """All others are there, at 0."""
    expected = {f"connector_{name}": counts.get(name, 0) for name in _NAMES} | {"held_blocks": held_blocks}
    await_equal(lambda: of_connector(instance.metrics(), "vllm:towline_kv_"), expected)


def node_series(instance):
    (address,) = nodes_on(page := instance.metrics())
    return of_node(page, address)


def test_three_loads_one_that_fails_and_one_that_waits(pair):
    prefiller, decoder = pair
    for one in pair:
        expect_counts(one)
    assert_loaded(relay(prefiller, decoder, prompt_of(33)))
    assert_loaded(relay(prefiller, decoder, prompt_of(65)))
    params = prefill(prefiller, prompt := prompt_of(161))
    expect_counts(prefiller, offered=3, released=2, held_blocks=10)
    assert_loaded(ask(decoder, prompt, params))
    await_idle(prefiller, decoder)
    expect_counts(prefiller, offered=3, released=3)
    expect_counts(decoder, loaded=3)
    size, cache = 16 * BLOCK_BYTES, {"registered_bytes": 256 * BLOCK_BYTES}
    # The offer is the description of the cache, and the other peer holds the decoder's claims.
    sent = {"sent_bytes_total shm": size, "open offers": 1, "peers shm": 2}
    await_equal(lambda: node_series(prefiller), NODE | cache | sent)
    got = received(size, "shm", "attach") | calls(get=3) | {"peers shm": 1}
    assert node_series(decoder) == NODE | cache | got

    assert ask(decoder, prompt, params).finish == "error"
    expect_counts(decoder, loaded=3, failed=1)
