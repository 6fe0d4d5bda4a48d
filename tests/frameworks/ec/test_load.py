"""TowlineECConnector when there are more outputs than room for them."""

import random
import subprocess
import sys
import time
import uuid

import pytest

from ec.checks import TOKEN_BYTES, TWO_RANKS, assert_delivered, started, wait_for_node
from ec.proxy import ask, await_outcome, encode, relay, serve, submit
from harness import wait_for

TOKENS = 64
OUTPUT = TOKENS * TOKEN_BYTES
POOL = 3 * OUTPUT + 4096
# The bound is two pools, and the request that crosses it gets in.
MOST_HELD = 7 * OUTPUT
TIMEOUT = 3
both_ways = pytest.mark.parametrize("pushes", [True, False], ids=["pushed", "pulled"])


def assert_all_delivered(results, ranks=1):
    for name, (sent, received) in results.items():
        assert sent
        assert (name, received.finish, received.encoded) == (name, "length", [])
        assert received.by_rank == [sent] * ranks


def occupy(consumer):
    """Takes the consumer's only place for a running request."""
    consumer.submit_endless("long", {}, None)
    wait_for(lambda: consumer.is_decoding("long"), "the long request to run")


@both_ways
def test_200_queued_requests_pass_through_pools_of_three_outputs(instance, pushes):
    extra = {"timeout": TIMEOUT}
    encoder, consumer = started(
        instance("producer", pool=POOL, extra=extra),
        instance("consumer", pool=POOL, extra=extra, max_num_seqs=1, lag=True),
    )
    # The consumer takes nothing from its queue for longer than any timeout.
    occupy(consumer)
    consumer.let_go("long", after=2 * TIMEOUT)
    requests = {f"request-{number}": {f"image-{number}": TOKENS} for number in range(200)}
    results = serve([encoder], consumer, requests, consumer.address if pushes else None)

    assert_all_delivered(results)
    assert len({sent[f"image-{number}"] for number, (sent, _) in enumerate(results.values())}) == 200
    assert 3 * OUTPUT < encoder.peak_bytes() <= MOST_HELD
    # Its pool, the request that runs, the one that has just ended, and the first in line.
    assert consumer.peak_bytes() <= 6 * OUTPUT
    assert consumer.counts()["received" if pushes else "pulled"] >= (3 if pushes else 200)
    assert (consumer.counts()["fallbacks"], encoder.counts()["leases_expired"]) == (0, 0)
    wait_for_node(encoder, offers=0, pushes=0, pool_bytes_used=0)
    assert encoder.held_bytes() == consumer.held_bytes() == 0


@both_ways
def test_requests_in_several_parts_and_any_order_do_not_deadlock(instance, pushes):
    # No lease can expire, so only the order of admission frees room.
    extra = {"timeout": 3600}
    encoder, consumer = started(
        instance("producer", pool=POOL, extra=extra),
        instance("consumer", pool=POOL, extra=extra, parallel=TWO_RANKS, max_num_seqs=2),
    )
    draw = random.Random(1)
    sizes = [9, *(draw.randint(1, 4) for _ in range(15))]
    requests = {
        f"request-{number}": {f"image-{number}-{index}": draw.randint(8, TOKENS) for index in range(size)}
        for number, size in enumerate(sizes)
    }

    def shuffled(parts):
        return draw.sample(parts, len(parts))

    assert_all_delivered(serve([encoder], consumer, requests, pushes and consumer.address, shuffled), ranks=2)
    assert encoder.peak_bytes() <= 2 * POOL + 9 * OUTPUT


def test_requests_that_are_spread_over_two_encoders_pass(instance):
    *encoders, consumer = started(
        *(instance(role, pool=POOL) for role in ("producer", "producer", "consumer"))
    )
    requests = {
        f"r{number}": {f"image-{number}-{index}": TOKENS for index in range(3)} for number in range(20)
    }
    assert_all_delivered(serve(encoders, consumer, requests, consumer.address))


def test_queued_requests_fetch_only_as_far_as_the_pool_has_room(instance):
    extra = {"timeout": 3600}
    encoder, consumer = started(
        instance("producer"), instance("consumer", pool=POOL, extra=extra, max_num_seqs=1)
    )
    occupy(consumer)
    encoded = {name: encode(encoder, {name: TOKENS}) for name in "abcde"}
    names = [submit(consumer, {name: TOKENS}, encoded[name][1], with_media=False) for name in "abcde"]
    wait_for_node(consumer, pool_waiters=2)
    consumer.let_go("long")
    for name, (sent, _) in zip(names, encoded.values(), strict=True):
        assert_delivered(sent, await_outcome(consumer, name))


@both_ways
def test_one_request_or_output_may_exceed_both_pools(instance, pushes):
    encoder, consumer = started(instance("producer", pool=POOL), instance("consumer", pool=POOL, lag=True))
    for images in ({f"image-{number}": TOKENS for number in range(10)}, {"large": 10 * TOKENS}):
        sent, params = encode(encoder, images, pushes and consumer.address)
        assert_delivered(sent, ask(consumer, images, params, with_media=False))


def test_a_preempted_request_has_its_output_after_all_caches_have_lost_it(instance):
    encoder, consumer = started(instance("producer", pool=POOL), instance("consumer", pool=POOL))
    sent, params = encode(encoder, {"cat": TOKENS})
    consumer.submit_endless("long", {"cat": TOKENS}, params)
    wait_for(lambda: consumer.is_decoding("long"), "the request to run")
    for number in range(5):
        assert_delivered(*relay(encoder, consumer, {f"image-{number}": TOKENS}))
    encoder.kill()
    consumer.preempt_all()
    consumer.let_go("long")
    assert_delivered(sent, await_outcome(consumer, "long"))


@pytest.mark.parametrize("dead", ["proxy", "consumer"])
def test_outputs_that_nobody_takes_make_requests_wait_until_their_leases_expire(instance, dead):
    encoder, consumer = started(
        instance("producer", pool=POOL, extra={"timeout": TIMEOUT}),
        instance("consumer", pool=0, max_num_seqs=1),
    )
    occupy(consumer)
    for number in range(7):
        images = {f"image-{number}": TOKENS}
        _, params = encode(encoder, images)
        if dead == "consumer":
            submit(consumer, images, params)
    late = submit(encoder, {"late": TOKENS}, None)
    if dead == "consumer":
        time.sleep(TIMEOUT + 1)
        assert (encoder.outcome(late), encoder.held_bytes()) == (None, MOST_HELD)
        consumer.kill()
    assert await_outcome(encoder, late).encoded == ["late"]
    assert encoder.peak_bytes() == MOST_HELD
    # The engine is idle by now.
    wait_for_node(encoder, offers=0, pool_bytes_used=0)
    assert (encoder.held_bytes(), encoder.counts()["leases_expired"]) == (0, 8)
    assert "until its lease expired" in encoder.log()


def test_an_output_is_kept_while_older_ones_are_still_being_claimed(instance):
    encoder, consumer = started(instance("producer", extra={"timeout": TIMEOUT}), instance("consumer"))
    encoded = {name: encode(encoder, {name: TOKENS}) for name in "abcdef"}
    for name, (sent, params) in encoded.items():
        time.sleep(TIMEOUT / 4)
        assert_delivered(sent, ask(consumer, {name: TOKENS}, params))
    assert encoder.counts()["leases_expired"] == 0


def test_leases_end_without_errors_for_an_operator_to_chase(pair):
    encoder, consumer = pair
    for name, push_to in ("cat", consumer.address), ("dog", None):
        assert_delivered(*relay(encoder, consumer, {name: TOKENS}, push_to))
    wait_for_node(encoder, offers=0, pool_bytes_used=0)
    assert not any(encoder.node_stats()[0]["errors"].values())


def test_an_instance_with_both_roles_holds_nothing_for_requests_that_it_serves(instance):
    (both,) = started(instance("both", pool=POOL, extra={"timeout": 3600}))
    for number in range(10):
        assert ask(both, {f"image-{number}": TOKENS}, None).finish == "length"
    assert both.held_bytes() == 0


def test_an_output_that_can_be_neither_pushed_nor_pulled_is_not_announced(instance):
    encoder, consumer = started(instance("producer", max_num_batched_tokens=1100), instance("consumer"))
    encoder.report_metadata()
    encoder.fail_to_keep()
    sent, params = encode(encoder, {"cat": TOKENS}, consumer.address)
    assert (sent.finish, params["cat"]["metadata"], "towline" in params["cat"]) == ("stop", {}, False)
    assert ask(consumer, {"cat": TOKENS}, params).encoded == ["cat"]
    assert "the device has failed" in encoder.log()
    # A request that has more steps to go fails instead, before it has encoded the rest.
    sent, _ = encode(encoder, dict.fromkeys("abcd", 1000), consumer.address)
    assert (sent.finish, "d" in sent.encoded) == ("error", False)
    assert encoder.held_bytes() == 0


def test_an_output_is_kept_while_an_older_one_waits_in_a_consumers_queue(instance):
    """Its request may have another part, which waits at another encoder for that same queue."""
    encoder, consumer = started(
        instance("producer", pool=0, extra={"timeout": TIMEOUT}), instance("consumer", pool=0, max_num_seqs=1)
    )
    occupy(consumer)
    submit(consumer, {"older": TOKENS}, encode(encoder, {"older": TOKENS})[1])
    sent, params = encode(encoder, {"younger": TOKENS})
    time.sleep(2 * TIMEOUT)
    consumer.let_go("long")
    assert_delivered(sent, ask(consumer, {"younger": TOKENS}, params, with_media=False))


def test_all_parts_of_a_request_of_tokens_cross_the_bound_together(instance):
    (encoder,) = started(instance("producer", extra={"timeout": TIMEOUT, "max_held_bytes": 1}))
    parts = {f"generate-tokens-id:e:{uuid.uuid4().hex}-0a1b2c3d": ({name: TOKENS}, None) for name in "ab"}
    encoder.submit_together(parts)
    for part in parts:
        await_outcome(encoder, part)
    assert encoder.peak_bytes() == 2 * OUTPUT


def test_a_client_that_fills_the_store_waits_for_no_consumer(instance, store):
    extra = {**store.extra, "timeout": TIMEOUT, "max_held_bytes": 1}
    encoder, consumer = started(instance("producer", extra=extra), instance("consumer"))
    encoder.report_metadata()
    for name in "abc":
        sent, params = encode(encoder, {name: TOKENS})
        assert params[name]["metadata"] == {}, "a proxy must keep the media of an output that may be evicted"
    assert encoder.peak_bytes() == 0
    assert_delivered(sent, ask(consumer, {"c": TOKENS}, params))
    assert encode(encoder, {"d": TOKENS}, consumer.address)[1]["d"]["metadata"]


def test_an_output_that_the_consumer_knows_by_another_name_is_let_go(instance):
    encoder, consumer = started(instance("producer", extra={"timeout": 4 * TIMEOUT}), instance("consumer"))
    assert ask(consumer, {"Katze": TOKENS}, encode(encoder, {"cat": TOKENS})[1]).encoded == ["Katze"]
    wait_for_node(encoder, offers=0, pool_bytes_used=0)
    assert encoder.counts()["leases_expired"] == 0


@pytest.fixture
def far_consumer():
    """The address of a node on another host, which takes every push. Its token is "secret"."""
    script = """echo; read go; ip address add 10.9.0.2/24 dev far; ip link set far up
        TOWLINE_TOKEN=secret exec "$0" -m towline store --listen 10.9.0.2:7000 --pool 8MiB"""
    command = ["unshare", "--net", "sh", "-c", script, sys.executable]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            setup = f"""link add near type veth peer name far netns {process.pid}
                address add 10.9.0.1/24 dev near\nlink set near up\n"""
            subprocess.run(["ip", "-batch", "-"], input=setup, text=True, check=True)
            process.stdin.close()
            yield process.stdout.readline().decode().strip().removeprefix("towline://")
            subprocess.run(["ip", "link", "delete", "near"], check=True)
        finally:
            process.kill()


def test_an_encoder_on_loopback_holds_nothing_for_another_host_after_the_push(instance, far_consumer):
    (encoder,) = started(instance("producer", extra={"timeout": 4 * TIMEOUT, "token": "secret"}))
    encode(encoder, {"cat": TOKENS}, far_consumer)
    wait_for_node(encoder, offers=0, pool_bytes_used=0)
    assert (encoder.counts()["pushes"], encoder.counts()["leases_expired"]) == (1, 0)


def test_a_failed_push_that_no_pull_can_replace_fails_its_request(instance, far_consumer):
    (encoder,) = started(instance("producer", extra={"token": "another"}, max_num_batched_tokens=1100))
    push = {"consumer_zmq": far_consumer, "ec_items": [{"transfer_id": name} for name in "abcd"]}
    encoder.step_and_pause("request", dict.fromkeys("abcd", 1000), push)
    wait_for_node(encoder, offers=0)
    encoder.wake_up()
    sent = await_outcome(encoder, "request")
    assert (sent.finish, "d" in sent.encoded) == ("error", False)
