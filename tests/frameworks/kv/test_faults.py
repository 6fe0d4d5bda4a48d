"""Under TowlineKVConnector no fault gives a wrong answer, hangs a request or leaks a block."""

import time

import pytest

import towline
from harness import HOST, metric, wait_for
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


def count(instance, name):
    return sum(metric(instance.metrics(), f"vllm:towline_kv_connector_{name}_total"))


def await_claim(prefiller):
    wait_for(lambda: prefiller.on_each_rank("node_stats")[0]["leases"] == 1, "the claim")


def assert_fails(decoder, prompt, params, words):
    earlier = decoder.log().count(words)
    assert ask(decoder, prompt, params).finish == "error"
    assert decoder.log().count(words) == earlier + 1, decoder.log()


def test_a_reference_opens_its_own_prompt_once(instance):
    prefiller, decoder = instance("producer", num_gpu_blocks_override=70), instance("consumer")
    params = prefill(prefiller, prompt := prompt_of(600))
    assert_loaded(ask(decoder, prompt, params))
    await_idle(prefiller)
    # These have the same blocks.
    other_params = prefill(prefiller, prompt_of(600))
    assert_fails(decoder, prompt, params, "cannot be loaded")
    decoder.overlook_lost_claims()
    assert_fails(decoder, prompt, params, "the reference is stale")
    assert_fails(decoder, prompt, other_params, "that of another prompt")
    await_idle(prefiller, decoder)
    assert (count(decoder, "loaded"), count(decoder, "failed")) == (1, 3)


def test_blocks_that_nobody_claims_return(instance):
    prefiller = instance("producer", 2, extra={"claim_timeout": "500ms"})
    decoder = instance("consumer", transfer={"kv_load_failure_policy": "recompute"})
    params = prefill(prefiller, prompt := prompt_of(100))
    await_idle(prefiller)
    assert count(prefiller, "unclaimed") == 1
    assert "no decoder came" in prefiller.log()
    assert_loaded(ask(decoder, prompt, params), computed=100)
    assert [stats["offers"] for stats in prefiller.on_each_rank("node_stats")] == [1, 0]


@pytest.mark.parametrize("max_lease", [3600, 4])
def test_a_decoder_that_queues_keeps_its_blocks_up_to_max_lease(instance, max_lease):
    prefiller, decoder = (
        instance("producer", extra={"claim_timeout": 3, "max_lease": max_lease}),
        instance("consumer"),
    )
    assert_loaded(relay(prefiller, decoder, prompt_of(20)))
    await_idle(prefiller)
    decoder.pause()
    name = submit(decoder, prompt := prompt_of(100), prefill(prefiller, prompt))
    await_claim(prefiller)
    if max_lease == 4:
        await_idle(prefiller)
    else:
        time.sleep(4)
        assert metric(prefiller.metrics(), "vllm:towline_kv_held_blocks") == [7]
    decoder.pause(False)
    assert await_outcome(decoder, name).finish == ("error" if max_lease == 4 else "length")
    await_idle(prefiller, decoder)


@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_the_blocks_of_a_lost_decoder_return(instance, route, fate):
    prefiller, decoder = (instance(role, extra={"peer_timeout": 5}) for role in ("producer", "consumer"))
    decoder.pause()
    submit(decoder, prompt := prompt_of(100), prefill(prefiller, prompt))
    await_claim(prefiller)
    getattr(decoder, fate)()
    await_idle(prefiller)
    assert count(prefiller, "abandoned") == 1


@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_a_prefiller_that_is_lost_in_mid_load_fails_it(instance, tmp_path, fate):
    prefiller = instance("producer", extra={"peer_timeout": 5})
    decoder = instance(
        "consumer", extra={"peer_timeout": 5}, transfer={"kv_load_failure_policy": "recompute"}
    )
    prefiller.on_each_rank("halt_after_layer", 2, tmp_path / "never")
    prompt, (for_prefill, for_decode) = prompt_of(200), at_once(prefiller)
    name = submit(decoder, prompt, for_decode)
    submit(prefiller, prompt, for_prefill)
    wait_for(
        lambda: decoder.status(name) == "WAITING_FOR_REMOTE_KVS" and decoder.layers_loaded(name), "a layer"
    )
    getattr(prefiller, fate)()
    assert_loaded(await_outcome(decoder, name), computed=200)
    await_idle(decoder)


def test_a_restarted_prefiller_is_a_new_one(instance):
    prefiller, decoder, stranger = instance("producer"), instance("consumer"), instance("consumer")
    assert_loaded(relay(prefiller, decoder, prompt_of(50)))
    params = prefill(prefiller, prompt := prompt_of(50))
    prefiller.kill()
    assert_fails(decoder, prompt, params, "cannot be loaded")
    successor = instance("producer", 2, port=prefiller.port)
    assert_loaded(relay(successor, decoder, prompt))
    assert_fails(decoder, prompt, params, "cannot be loaded")
    assert_fails(stranger, prompt, params, "has restarted")


def test_an_abort_at_the_decoder_frees_both_ends(pair, tmp_path):
    prefiller, decoder = pair
    decoder.reject(prefill(prefiller, prompt_of(50)))
    await_idle(prefiller, decoder)

    decoder.step_and("abort", "planned", prompt := prompt_of(50), prefill(prefiller, prompt))
    await_idle(prefiller, decoder)

    prefiller.on_each_rank("halt_after_layer", 2, tmp_path / "go")
    prompt, (for_prefill, for_decode) = prompt_of(200), at_once(prefiller)
    name = submit(decoder, prompt, for_decode)
    submit(prefiller, prompt, for_prefill)
    wait_for(
        lambda: decoder.status(name) == "WAITING_FOR_REMOTE_KVS" and decoder.layers_loaded(name), "a layer"
    )
    decoder.abort(name)
    await_idle(decoder)
    # It has the aborted load's blocks while the prefiller writes the other layers.
    later = submit(decoder, prompt_of(200), None, 800)
    wait_for(lambda: decoder.status(later) != "WAITING", "its prefill")
    (tmp_path / "go").touch()
    assert await_outcome(decoder, later).is_right
    await_idle(prefiller, decoder)
    assert count(prefiller, "released") == 3


def test_an_abort_at_the_prefiller_frees_its_blocks_and_fails_an_early_load(instance):
    prefiller, decoder = instance("producer"), instance("consumer", extra={"prefill_timeout": 1})
    prompt, (for_prefill, for_decode) = prompt_of(100), at_once(prefiller)
    prefiller.step_and("abort", "aborted", prompt, for_prefill)
    await_idle(prefiller)
    assert_fails(decoder, prompt, for_decode, "timed out")
    await_idle(decoder)


def test_preemption_at_either_end(instance):
    prefiller, decoder = instance("producer", async_scheduling=True), instance("consumer")
    prefiller.step_and("preempt", "preempted", prompt := prompt_of(100), FOR_PREFILL)
    params = await_outcome(prefiller, "preempted").params
    ask(prefiller, prompt_of(900), None)
    name = submit(decoder, prompt, params, 900)
    wait_for(lambda: decoder.status(name) == "RUNNING", "decoding")
    decoder.preempt(name)
    assert_loaded(await_outcome(decoder, name), computed=101)
    await_idle(prefiller, decoder)


@pytest.mark.parametrize("is_early", [False, True])
def test_blocks_that_vllm_finds_wrong_are_never_read(instance, is_early):
    prefiller, decoder = (
        instance("producer", transfer={"kv_load_failure_policy": "recompute"}),
        instance("consumer"),
    )
    prompt, (for_prefill, for_decode) = prompt_of(100), at_once(prefiller)
    prefiller.ready()
    name = is_early and submit(decoder, prompt, for_decode)
    prefiller.submit_after_a_failed_load("prefill", prompt, for_prefill if is_early else FOR_PREFILL)
    params = await_outcome(prefiller, "prefill").params
    assert_loaded(await_outcome(decoder, name or submit(decoder, prompt, params)))
    await_idle(prefiller, decoder)


def test_a_copy_that_cannot_be_stopped_fails_its_request_and_keeps_its_blocks(pair):
    prefiller, decoder = pair
    decoder.on_each_rank("fail_to_stop_copies")
    assert_fails(decoder, prompt := prompt_of(50), prefill(prefiller, prompt), "stay out of use")
    await_idle(prefiller)
    assert decoder.used_blocks() == 4


def test_wrong_params_fail_only_their_request(pair):
    prefiller, decoder = pair
    good = prefill(prefiller, prompt := prompt_of(50))
    with towline.Node(pool=0) as other:
        for change, words in [
            ({"remote_port": "many"}, "remote_port"),
            ({"remote_port": 1 << 40}, "remote_port"),
            ({"remote_host": None}, "remote_host"),
            ({"remote_host": "a b\n"}, "cannot be loaded"),
            ({"remote_host": "\ud800"}, "cannot be loaded"),
            ({"remote_request_id": "\ud800"}, "cannot be loaded"),
            ({"remote_request_id": "x" * 9999}, "remote_request_id"),
            ({"remote_request_id": None}, "no remote_request_id"),
            ({"remote_request_id": "other", "remote_port": str(prefiller.port)}, "cannot be loaded"),
            ({"remote_port": prefiller.port + 9}, "cannot be loaded"),
            (
                {"remote_port": int(other.address.removeprefix(f"{HOST}:")), "remote_engine_id": None},
                "not the first rank",
            ),
        ]:
            assert_fails(decoder, prompt, {**good, **change}, words)
    assert_fails(prefiller, prompt, good, "kv_role is kv_producer")
    for transfer_id in 7, "", "\ud800", ["a"], "x" * 9999:
        params = ask(prefiller, prompt, {"do_remote_decode": 1, "transfer_id": transfer_id}).params
        assert_loaded(ask(decoder, prompt, params))
    assert ask(decoder, prompt, FOR_PREFILL).params is None
    assert_loaded(ask(decoder, prompt, good))
    await_idle(prefiller, decoder)


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ({"extra": {"model_identity": "other"}}, "the model is other here, but /"),
        ({"dtype": "float16"}, "is torch.float16 here, but torch.bfloat16 at the prefiller"),
        ({"layout": "LBHNC"}, "is LBHNC here, but LBNHC at the prefiller"),
        ({"block_size": 32}, "is 32 here, but 16 at the prefiller"),
        ({"attention": "sliding"}, "here, but FullAttentionManager at the prefiller"),
        ({"hf_overrides": {"num_key_value_heads": 8}}, "is (1, 8) here, but (1, 4) at the prefiller"),
    ],
    ids=["model", "dtype", "layout", "block size", "window", "heads"],
)
def test_ends_that_differ_are_refused_with_both_values(instance, difference, words):
    prefiller, decoder = instance("producer"), instance("consumer", **difference)
    assert_fails(decoder, prompt := prompt_of(50), prefill(prefiller, prompt), words)
    await_idle(prefiller, decoder)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"extra": {"claim_timeuot": 1}}, "did you mean 'claim_timeout'"),
        ({"extra": {"claim_timeout": "soon"}}, "claim_timeout must be"),
        ({"attention": "circular"}, "does not cover the caches of CircularBufferManager.*towline run"),
    ],
)
def test_what_cannot_work_fails_at_the_start(instance, options, words):
    with pytest.raises(Exception, match=words):
        instance("producer", **options).ready()
