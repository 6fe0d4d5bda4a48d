"""TowlineECConnector under vLLM's scheduler."""

import json
import os
import signal

import pytest

import towline
from ec import INSTANCE
from ec.checks import MIB, TOKEN_BYTES, TWO_RANKS, assert_delivered, bytes_received, started, wait_for_node
from ec.proxy import ask, encode, relay
from harness import HOST, fresh_port, snippets, wait_for


def test_pushes_and_pulls_reach_two_tensor_ranks(instance, route):
    encoder, consumer = started(instance("producer"), instance("consumer", parallel=TWO_RANKS))
    for push_to, images in [(consumer.address, {"cat": 256, "dot": 1}), (None, {"dog": 1024, "speck": 1})]:
        assert_delivered(*relay(encoder, consumer, images, push_to), ranks=2)

    size = 1282 * TOKEN_BYTES
    assert min(bytes_received(consumer)) >= size
    assert route.carried(2 * size)
    # The model's tensors are the pool's.
    assert all(stats["pool_bytes_used"] >= size for stats in consumer.node_stats())
    wait_for(lambda: encoder.counts()["pushes"] == 2 and consumer.counts()["received"] == 4, "the counts")
    assert consumer.counts()["pulled"] >= 4
    assert encoder.counts()["bytes_pushed"] > 0
    assert (encoder.shut_down(), consumer.shut_down()) == (0, 0)


def test_a_push_from_another_host_enters_that_of_two_ranks_once(instance):
    encoder, consumer = started(
        instance("producer", variables={"TOWLINE_TRANSPORT": "tcp"}), instance("consumer", parallel=TWO_RANKS)
    )
    encode(encoder, {"cat": 256}, consumer.address)
    wait_for(lambda: encoder.counts()["pushes"] == 1, "the push")
    ranks, size = consumer.node_stats(), 256 * TOKEN_BYTES
    crossed = 1 + sum(stats["hops_bypassed"] for stats in ranks)
    assert sum(stats["bytes_received"]["tcp"] for stats in ranks) == crossed * size
    assert sum(stats["bytes_received"]["shm"] for stats in ranks) == (2 - crossed) * size


def test_the_branches_for_a_gpu_push_an_output_and_keep_it(instance):
    # The pool has room for one copy of the large output, and not for two.
    encoder, consumer = started(instance("producer", pool=8 * MIB), instance("consumer"))
    for one in encoder, consumer:
        one.act_as_on_a_gpu()
    assert_delivered(*relay(encoder, consumer, {"cat": 64}, consumer.address))
    wait_for_node(encoder, cache_items=1, pool_bytes_used=0)
    assert_delivered(*relay(encoder, consumer, {"large": 800}, consumer.address))
    wait_for(lambda: encoder.counts()["pool_overflows"] == 1, "the overflow")
    assert_delivered(*relay(encoder, consumer, {"too large": 2000}, consumer.address))
    assert_delivered(*relay(encoder, consumer, {"dog": 64}, None))
    wait_for_node(encoder, offers=0)
    encoder.reset()
    wait_for_node(encoder, cache_items=0, pool_bytes_used=0)


def test_later_pipeline_stages_hold_nothing_and_replicas_have_their_own_ports(instance):
    port = fresh_port()
    stages = {**TWO_RANKS, "pipeline_parallel_size": 2}
    encoder, first, second = started(
        instance("producer", parallel=TWO_RANKS),
        instance("consumer", port=port, parallel=stages),
        instance("consumer", port=port + 1, parallel={"data_parallel_index": 1}),
    )
    assert_delivered(*relay(encoder, first, {"cat": 64}, first.address), ranks=2)
    assert bytes_received(first) == [64 * TOKEN_BYTES, 64 * TOKEN_BYTES, None, None]
    assert_delivered(*relay(encoder, second, {"cat": 64}, f"{HOST}:{port + 2}"))
    wait_for(lambda: second.counts()["received"], "the push")
    assert [stats["pool_bytes"] for stats in encoder.node_stats()] == [64 * MIB, 0]


def test_a_second_replica_of_an_encoder_with_two_stages_sends_from_its_own_port(instance):
    parallel = {"data_parallel_index": 1, "pipeline_parallel_size": 2}
    encoder, consumer = started(instance("producer", parallel=parallel), instance("consumer"))
    assert_delivered(*relay(encoder, consumer, {"cat": 64}, consumer.address))
    assert_delivered(*relay(encoder, consumer, {"dog": 64}))
    addresses = [stats and stats["address"] for stats in encoder.node_stats()]
    assert addresses == [f"{HOST}:{encoder.port + 1}", None]


def test_resident_outputs_are_reused_until_they_are_evicted_or_reset(instance):
    # vLLM's own cache has room for one of these, and the pool for three.
    tokens, size = 3000, 3000 * TOKEN_BYTES
    encoder, consumer = started(instance("producer", pool=256 * MIB), instance("consumer"))
    first = {}
    for name in ("a", "b", "a", "b"):
        sent, received = relay(encoder, consumer, {name: tokens}, consumer.address)
        assert (received.encoded, received.seen) == ([], first.setdefault(name, sent.seen))
    assert bytes_received(consumer) == [2 * size]

    for name in ("c", "d", "e"):
        assert_delivered(*relay(encoder, consumer, {name: tokens}, consumer.address))
    assert consumer.counts()["evictions"] >= 2

    wait_for_node(encoder, offers=0)
    encoder.reset()
    consumer.reset()
    assert_delivered(*relay(encoder, consumer, {"e": tokens}, consumer.address))
    assert bytes_received(consumer) == [6 * size]


def test_an_instance_with_both_roles_sends_and_receives(instance):
    first, second = started(instance("both", lag=True), instance("both", lag=True))
    assert_delivered(*relay(first, second, {"cat": 64}, second.address))
    assert_delivered(*relay(second, first, {"dog": 64}))


def test_a_wrong_address_is_logged_and_the_output_is_pulled(pair):
    encoder, consumer = pair
    assert_delivered(*relay(encoder, consumer, {"cat": 64}, f"tcp://{HOST}:1"))
    assert "check the proxy's --ec-consumer-zmq-addrs" in consumer.log()
    assert_delivered(*relay(encoder, consumer, {"dog": 64}, "no address"))
    assert "is not an address" in encoder.log()


def test_a_dead_encoder_means_local_encoding_or_a_failed_request(instance):
    encoder, consumer = started(instance("producer"), instance("consumer", enable_mm_embeds=True))
    params = {name: encode(encoder, {name: 64})[1] for name in ("cat", "dog")}
    encoder.kill()
    assert ask(consumer, {"cat": 64}, params["cat"]).encoded == ["cat"]
    assert ask(consumer, {"dog": 64}, params["dog"], with_media=False).finish == "error"
    assert consumer.log().count("nobody listens there") == consumer.counts()["fallbacks"] == 2

    (restarted,) = started(instance("producer", port=encoder.port))
    assert_delivered(*relay(restarted, consumer, {"bird": 64}))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_producer_lost_after_it_reserved_gives_the_pool_back(instance, route, fault):
    tokens = 1000
    patience = 120 if fault == signal.SIGKILL else 3
    lost, healthy, consumer = started(
        instance("producer", extra={"timeout": 3600}),
        instance("producer"),
        instance("consumer", pool=8 * MIB, peer_timeout=patience),
    )
    # A second rank that says nothing keeps the push at its reservation, with the whole pool.
    with towline.Node(pool=8 * MIB) as leader:
        (silent,) = started(instance("consumer"))
        leader.ranks = [consumer.address, silent.address]
        assert_delivered(*relay(lost, silent, {"hello": 1}, silent.address))
        silent.freeze()
        encode(lost, {"cat": tokens}, leader.address)
        wait_for_node(consumer, pool_bytes_used=tokens * TOKEN_BYTES, deliveries=1)
        os.kill(lost.pid, fault)
        wait_for_node(consumer, pool_bytes_used=0, deliveries=0)
    assert_delivered(*relay(healthy, consumer, {"dog": tokens}, consumer.address))


def test_an_abort_cancels_the_push_and_frees_both_pools(instance):
    encoder, consumer = started(instance("producer"), instance("consumer", pool=8 * MIB))
    with towline.Node(pool=0) as other:
        # What fills the pool stays there, as its sender never confirms and the consumer takes no step.
        other.push(consumer.address, "filler", bytes(7 * MIB), copy=False).result()
        _, params = encode(encoder, {"cat": 1000}, consumer.address)
        wait_for_node(consumer, pool_waiters=1)
        consumer.submit_and_abort("request", {"cat": 1000}, params)
    wait_for_node(encoder, pushes=0, pool_bytes_used=0)
    wait_for_node(consumer, deliveries=0, pool_bytes_used=0)
    wait_for(lambda: encoder.counts()["pushes_cancelled"] + encoder.counts()["pushes"] == 1, "the count")
    assert encoder.counts()["pushes_cancelled"] == 1


def test_an_abort_at_the_encoder_cancels_its_push(instance):
    (encoder,) = started(instance("producer"))
    encode(encoder, {"first": 1})
    encoder.step_and_abort("request", {"cat": 64}, {"consumer_zmq": f"{HOST}:1"})
    wait_for(lambda: encoder.counts()["pushes_cancelled"] + encoder.counts()["pushes_failed"], "the end")
    assert encoder.counts()["pushes_cancelled"] == 1
    wait_for_node(encoder, pushes=0)
    assert encoder.held_bytes() == TOKEN_BYTES  # The first is still leased.


def test_a_finished_request_drops_its_unsent_push(instance):
    (encoder,) = started(instance("producer"))
    with towline.Node(pool=8 * MIB) as consumer:
        encoder.set_encoding(False)
        _, unsent = encode(encoder, {"cat": 64}, consumer.address)
        encoder.counts()
        assert "has ended with no output for 'cat'" in encoder.log()

        encoder.set_encoding(True)
        encoder.reset()
        _, sent = encode(encoder, {"cat": 64}, consumer.address)
        wait_for(lambda: encoder.counts()["pushes"], "the push")
        wait_for_node(encoder, pushes=0)
        assert encoder.counts()["pushes"] == 1
        consumer.take(sent["cat"]["towline"]["key"], timeout=0)
        assert consumer.stats()["deliveries"] == 0
        assert ("towline" in unsent["cat"], unsent["cat"]["metadata"]) == (False, {})


def test_a_failed_push_is_counted_and_logged_and_spoils_no_other(instance):
    encoder, consumer = started(
        instance("producer", extra={"token": "ours"}), instance("consumer", extra={"token": "ours"})
    )
    with towline.Node(pool=8 * MIB, token="theirs") as stranger:
        assert encode(encoder, {"cat": 64}, stranger.address)[0].finish != "error"
        wait_for(lambda: "could not send 'cat': Refused" in encoder.log(), "the warning")
    assert (encoder.counts()["pushes_failed"], encoder.counts()["pushes"]) == (1, 0)
    assert_delivered(*relay(encoder, consumer, {"dog": 64}, consumer.address))


def test_an_output_that_does_not_fit_the_request_is_not_used(pair):
    encoder, consumer = pair
    _, params = encode(encoder, {"cat": 64}, consumer.address)
    assert ask(consumer, {"cat": 65}, params).encoded == ["cat"]
    assert "it is bfloat16[64, 3584], and the model needs bfloat16[65, 3584]" in consumer.log()
    assert ask(consumer, {"named-otherwise": 64}, params).encoded == ["named-otherwise"]
    assert "--no-rewrite" in consumer.log()
    _, params = encode(encoder, {"dog": 64})
    params["dog"]["towline"]["hidden_size"] += 1
    assert ask(consumer, {"dog": 64}, params).encoded == ["dog"]
    assert "hidden size of 577, and this one 576" in consumer.log()


def test_params_from_a_client_cannot_fail_the_engine(pair):
    encoder, consumer = pair
    handles = [
        5,
        {"address": 5},
        {"address": "?"},
        {"address": f"{HOST}:1", "key": ""},
        {"address": "", "key": "k" * 9999},
        {"address": "?", "width": -1},
        {"address": "?", "lease": {"key": "k" * 9999, "seconds": 1e-9}, "weights": "w" * 9999},
    ]
    for number, handle in enumerate(handles):
        name = f"image-{number}"
        assert ask(consumer, {name: 8}, {name: {"towline": handle}, "other": None}).encoded == [name]
        consumer.submit_and_abort(name, {name: 8}, {name: {"towline": handle}})
    encoder.submit_and_abort("r" * 9999, {"cat": 8}, {"consumer_zmq": ["?"]})
    assert relay(encoder, consumer, {"i" * 9999: 8}, consumer.address)[1].finish == "length"
    assert_delivered(*relay(encoder, consumer, {"dog": 8}, consumer.address))


def test_shutdown_flushes_a_push_that_still_waits(instance):
    port = fresh_port()
    (encoder,) = started(instance("producer"))
    sent, params = encode(encoder, {"cat": 64}, f"{HOST}:{port}")
    with towline.Node(listen=port) as late:
        assert encoder.shut_down() == 0
        assert late.take(params["cat"]["towline"]["key"], timeout=0).shape == sent.seen["cat"].shape


def test_a_second_encoder_takes_a_repeated_image_from_the_store(instance, store):
    first, second, consumer = started(
        instance("producer", extra=store.extra),
        instance("producer", extra=store.extra, parallel=TWO_RANKS),
        instance("consumer"),
    )
    sent, _ = encode(first, {"cat": 256})
    wait_for(lambda: first.counts()["store_published"], "the publication")
    found, received = relay(second, consumer, {"cat": 256}, consumer.address)
    assert (found.encoded, found.by_rank) == ([], [sent.seen] * 2)
    assert_delivered(sent, received)
    store.kill()
    store.wait()
    assert_delivered(*relay(second, consumer, {"dog": 256}, consumer.address))


def test_an_encoder_of_another_model_or_revision_misses(instance, store):
    first, same, *others = started(
        instance("producer", extra=store.extra),
        instance("producer", extra=store.extra),
        instance("producer", extra={**store.extra, "embedding_model_identity": "another"}),
        instance("producer", extra=store.extra, revision="main"),
    )
    encode(first, {"cat": 64})
    wait_for(lambda: first.counts()["store_published"], "the publication")
    assert encode(same, {"cat": 64})[0].encoded == []
    for other in others:
        assert encode(other, {"cat": 64})[0].encoded == ["cat"]
        assert (other.counts()["store_misses"], other.counts()["store_errors"]) == (1, 0)


def test_the_stores_client_gets_the_token_file(instance, tmp_path):
    (tmp_path / "token").write_text("secret")
    with towline.Node(listen=(HOST, 0), pool=8 * MIB, store=True, token="secret") as store:
        extra = {"store": store.address, "token_file": str(tmp_path / "token")}
        (encoder,) = started(instance("producer", extra=extra))
        encode(encoder, {"cat": 8})
        wait_for(lambda: encoder.counts()["store_published"] + encoder.counts()["store_errors"], "the store")
        assert encoder.counts()["store_errors"] == 0


def test_the_guides_settings_work(start):
    small = {"ec_ip": HOST, "ec_port": 0, "ec_buffer_size": 8 * MIB}
    transfers = [
        json.loads(text) | small for text in snippets("integrations/vllm-encoder.md", r"'(\{.*?\})'")
    ]
    encoder, consumer = started(*(start(INSTANCE, transfer) for transfer in transfers))
    assert_delivered(*relay(encoder, consumer, {"cat": 64}))


@pytest.mark.parametrize(
    ("role", "extra", "message"),
    [
        ("producer", {"Stroe": "x"}, "no setting 'Stroe'; did you mean 'store'"),
        ("producer", {"store": "ftp://host"}, "InvalidArgument: .*URL"),
        ("consumer", {"store": "host:1"}, "store is for encoders"),
        ("producer", {"max_held_bytes": 0}, "max_held_bytes must be above 0"),
        ("consumer", {"timeout": "soon"}, "timeout must be"),
        ("consumer", {"pool": 1}, "no setting 'pool'; it has .*attach_limit"),
        ("consumer", {"attach_limit": "much"}, "attach_limit.* is not a size"),
        ("producer", {"store": f"{HOST}:1", "store_max_pending_bytes": "much"}, "max_pending_bytes: "),
    ],
)
def test_a_bad_setting_fails_at_start(instance, role, extra, message):
    with pytest.raises(RuntimeError, match=message):
        instance(role, extra=extra).ready()


def test_the_device_and_rdma_settings_reach_the_node(instance):
    cases = {
        "lower ec_buffer_size": instance("consumer", pool=1 << 50),
        "each rank's own GPU": instance("consumer", device="cuda:1"),
        "transport is rdma, but": instance(
            "consumer", extra={"transport": "rdma", "device_name": ["absent_0"]}
        ),
        "service_level must be from 0 to 15": instance("consumer", extra={"service_level": 16}),
    }
    for message, refused in cases.items():
        with pytest.raises(RuntimeError, match=message):
            refused.ready()
