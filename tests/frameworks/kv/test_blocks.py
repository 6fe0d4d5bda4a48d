"""TowlineKVConnector puts each byte of a prompt's KV cache in its place."""

import itertools

import pytest

from harness import metric, wait_for
from kv.router import (
    FOR_PREFILL,
    ask,
    assert_loaded,
    at_once,
    await_idle,
    await_outcome,
    prefill,
    prompt_of,
    relay,
    submit,
)

# Around the ends of a block and of a window.
LENGTHS = 1, 2, 16, 17, 41, 56, 57, 300


def received(decoder):
    return [sum(stats["bytes_received"].values()) for stats in decoder.on_each_rank("node_stats")]


def relay_all(prefiller, decoder):
    for instance in prefiller, decoder:
        instance.scatter_free_blocks()
    for length in LENGTHS:
        assert_loaded(relay(prefiller, decoder, prompt_of(length)))
    await_idle(prefiller, decoder)


@pytest.mark.parametrize(("attention", "heads"), [("dense", 4), ("dense", 2), ("mla", 1)])
def test_any_two_sizes_of_tensor_parallelism(instance, attention, heads):
    """Each rank gets its own heads once, also where ranks hold copies."""
    model = {"attention": attention, "hf_overrides": {"num_key_value_heads": heads}}
    instances = {ranks: instance("both", ranks, **model) for ranks in (1, 2, 4)}
    head_bytes = 6 * 16 * 32 * 2 * (1 if attention == "mla" else 2)
    for theirs, own in itertools.product(instances, repeat=2):
        before = received(instances[own])
        assert_loaded(relay(instances[theirs], instances[own], prompt_of(161)))
        for earlier, now in zip(before, received(instances[own]), strict=True):
            assert now - earlier == 10 * head_bytes * max(heads // own, 1)
    await_idle(*instances.values())


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_each_layout(instance, layout):
    one, two = (instance("both", ranks, layout=layout, attention="hybrid") for ranks in (1, 2))
    relay_all(one, two)
    relay_all(two, one)


@pytest.mark.parametrize(
    "model",
    [
        {"attention": "sliding"},
        {"attention": "padded"},
        {"kernel_block_size": 8},
        {"attention": "hybrid", "async_scheduling": True, "max_num_batched_tokens": 64, "max_num_seqs": 8},
    ],
    ids=["window", "padded pages", "kernel blocks", "chunks, planned ahead"],
)
def test_other_caches(instance, model):
    relay_all(instance("producer", **model), instance("consumer", 2, **model))


def test_blocks_take_the_route_that_is_set(instance, route):
    prefiller, decoder = instance("producer"), instance("consumer")
    assert_loaded(relay(prefiller, decoder, prompt_of(1000)))
    assert route.carried(*received(decoder))
    (stats,) = prefiller.on_each_rank("node_stats")
    assert stats["pool_bytes"] == 0


def test_a_window_holds_and_moves_only_its_tail(instance):
    prefiller, decoder = instance("producer", attention="sliding"), instance("consumer", attention="sliding")
    prompt = prompt_of(801)
    params = prefill(prefiller, prompt)
    assert prefiller.used_blocks() == 3
    assert_loaded(ask(decoder, prompt, params))
    assert received(decoder) == [3 * 6 * 4 * 16 * 128]


def test_pipelines_of_any_depth(instance):
    instances = [instance("both", *sizes, attention="hybrid") for sizes in [(1, 1), (2, 2), (1, 3)]]
    for prefiller, decoder in itertools.permutations(instances, 2):
        assert_loaded(relay(prefiller, decoder, prompt_of(100)))
    await_idle(*instances)


def test_each_replica_has_ports_of_its_own(instance):
    first = instance("producer", 2)
    second, decoder = instance("producer", 2, port=first.port, replica=1), instance("consumer")
    for replica, prefiller in enumerate([first, second]):
        params = prefill(prefiller, prompt := prompt_of(50))
        assert params["remote_port"] == first.port + 2 * replica
        assert_loaded(ask(decoder, prompt, params))


@pytest.mark.parametrize("attention", ["dense", "hybrid"])
def test_prefix_hits_at_either_end_move_only_the_rest(instance, attention):
    model = {"attention": attention, "enable_prefix_caching": True}
    prefiller, decoder = instance("producer", **model), instance("consumer", 2, **model)
    start, sizes = prompt_of(160), []
    for prompt in [*start, 11], [*start, *prompt_of(17)], [*start, 12]:
        assert_loaded(relay(prefiller, decoder, prompt))
        sizes.append(sum(received(decoder)) - sum(sizes))
    assert sizes[0] > sizes[1] == 6 * 4 * 16 * 128
    assert sizes[2] == 0
    await_idle(prefiller, decoder)
    assert sum(metric(prefiller.metrics(), "vllm:towline_kv_connector_released_total")) == 3


def test_more_requests_than_the_decoder_has_blocks_for(instance):
    prefiller = instance("producer", num_gpu_blocks_override=4096, async_scheduling=True)
    decoder = instance("consumer", num_gpu_blocks_override=70, async_scheduling=True)
    prompts = [prompt_of(60 + number % 50) for number in range(300)]
    asked = [submit(prefiller, prompt, FOR_PREFILL) for prompt in prompts]
    answers = [await_outcome(prefiller, name).params for name in asked]
    decoder.pause()
    names = [submit(decoder, prompt, params, 20) for prompt, params in zip(prompts, answers, strict=True)]
    decoder.pause(False)
    for name in names:
        outcome = await_outcome(decoder, name)
        assert (outcome.finish, outcome.is_right) == ("length", True)
    await_idle(prefiller, decoder)
    assert sum(metric(decoder.metrics(), "vllm:towline_kv_connector_loaded_total")) == 300
    assert not any(prefiller.on_each_rank("node_stats")[0]["errors"].values())


def test_samples_of_one_prompt_share_a_reference(instance):
    prefiller, decoder = (
        instance("producer"),
        instance("consumer", max_num_seqs=1, num_gpu_blocks_override=70),
    )
    params = prefill(prefiller, prompt := prompt_of(700))
    decoder.pause()
    names = [submit(decoder, prompt, params, 5) for _ in range(3)]
    decoder.pause(False)
    for name in names:
        assert_loaded(await_outcome(decoder, name))
    await_idle(prefiller)


def test_samples_share_an_offer_and_may_come_one_after_another(pair):
    prefiller, decoder = pair
    prompt = prompt_of(50)
    for name in "0_completion", "1_completion":
        prefiller.submit(name, prompt, FOR_PREFILL)
        params = await_outcome(prefiller, name).params
    assert prefiller.used_blocks() == 4
    decoder.keep_claims_of_samples(3600)
    for name in "0_completion", "1_completion":
        decoder.submit(name, prompt, params)
        assert_loaded(await_outcome(decoder, name))
    decoder.keep_claims_of_samples(0)
    await_idle(prefiller, decoder)


def test_prompts_that_are_sent_at_once_may_share_an_id_and_be_served_in_any_order(instance):
    """Each end has room for only one."""
    prefiller, decoder = (instance(role, num_gpu_blocks_override=70) for role in ("producer", "consumer"))
    prompts, (for_prefill, for_decode) = [prompt_of(700), prompt_of(700)], at_once(prefiller)
    prefiller.ready()
    names = [submit(decoder, prompt, for_decode) for prompt in prompts]
    for prompt, name in zip(prompts[::-1], names[::-1], strict=True):
        ask(prefiller, prompt, for_prefill)
        assert_loaded(await_outcome(decoder, name))
    await_idle(prefiller, decoder)


def test_a_prefill_that_goes_on_keeps_the_window_of_its_prompt(instance):
    model = {"attention": "sliding", "num_gpu_blocks_override": 70}
    prefiller, decoder = instance("producer", **model), instance("consumer", **model)
    params = ask(prefiller, prompt := prompt_of(100), FOR_PREFILL, tokens_out=100).params
    ask(prefiller, prompt_of(900), None)
    assert_loaded(ask(decoder, prompt, params))


def test_both_ends_serve_again_after_sleep(pair):
    for _ in range(2):
        assert_loaded(relay(*pair, prompt_of(100)))
        for one in pair:
            one.sleep_and_wake()


@pytest.mark.parametrize(("ranks", "on_gpu"), [(1, False), (2, False), (1, True)])
def test_layers_travel_while_prefill_runs(instance, tmp_path, ranks, on_gpu):
    prefiller, decoder = instance("producer"), instance("consumer", ranks)
    if on_gpu:
        prefiller.on_each_rank("act_as_on_a_gpu")
    prefiller.on_each_rank("halt_after_layer", 2, tmp_path / "go")
    prompt, (for_prefill, for_decode) = prompt_of(500), at_once(prefiller)
    name = submit(decoder, prompt, for_decode)
    submit(prefiller, prompt, for_prefill)
    wait_for(lambda: decoder.status(name) == "WAITING_FOR_REMOTE_KVS", "the load")
    wait_for(lambda: decoder.layers_loaded(name) == 3, "the first layers")
    assert decoder.outcome(name) is None
    (tmp_path / "go").touch()
    assert_loaded(await_outcome(decoder, name))
    await_idle(prefiller, decoder)


def test_requests_that_are_sent_at_once_may_come_in_either_order(pair):
    prefiller, decoder = pair
    for length in LENGTHS:
        for is_decoder_first in False, True:
            prompt, (for_prefill, for_decode) = prompt_of(length), at_once(prefiller)
            name = submit(decoder, prompt, for_decode) if is_decoder_first else None
            ask(prefiller, prompt, for_prefill)
            assert_loaded(await_outcome(decoder, name or submit(decoder, prompt, for_decode)))
    await_idle(prefiller, decoder)


def test_it_loads_under_the_name_that_dynamo_accepts(instance):
    named = {
        "kv_connector": "NixlConnector",
        "kv_connector_module_path": "towline.integrations.vllm",
        "kv_port": 14579,
    }
    prefiller, decoder = instance("both", transfer=named), instance("both", transfer=named)
    assert_loaded(relay(prefiller, decoder, prompt_of(50)))
    assert_loaded(relay(decoder, prefiller, prompt_of(50)))
    assert (prefiller.log() + decoder.log()).count("default kv_port is taken") == 1
