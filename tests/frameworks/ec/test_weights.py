"""Sleep and pause lose nothing, and new weights are never answered with old outputs."""

import time

import pytest

from ec.checks import TWO_RANKS, assert_delivered, started
from ec.proxy import ask, await_outcome, encode, submit
from harness import wait_for

CAT = {"cat": 64}


def publish(encoder, images):
    before = encoder.counts()["store_published"]
    sent, _ = encode(encoder, images)
    assert sent.encoded == list(images)
    wait_for(lambda: encoder.counts()["store_published"] > before, "the publication")
    return sent


def update(encoder, version, rank=0):
    """As a trainer does it. An abort in between makes the engine take a step while it sleeps."""
    encoder.sleep()
    encoder.submit_and_abort(f"aborted-{version}", CAT, None)
    wait_for(lambda: not encoder.has_work(), "the step")
    encoder.load_weights(version, rank)
    encoder.wake_up()


def test_an_encoder_that_has_slept_still_uses_the_store(instance, store):
    first, second = started(*(instance("producer", extra=store.extra) for _ in range(2)))
    sent = publish(first, CAT)
    update(second, 0)
    found, _ = encode(second, CAT)
    assert (found.encoded, found.seen) == ([], sent.seen)
    publish(second, {"dog": 64})
    assert encode(first, {"dog": 64})[0].encoded == []


def test_only_encoders_with_the_same_weights_share_entries(instance, store):
    first, second, old = started(*(instance("producer", extra=store.extra) for _ in range(3)))
    before = publish(first, CAT)
    for encoder in first, second:
        update(encoder, 1)
    after = publish(first, CAT)
    assert encode(second, CAT)[0].seen == after.seen != before.seen
    assert encode(old, CAT)[0].seen == before.seen
    update(first, 0)
    assert encode(first, CAT)[0].seen == before.seen


@pytest.mark.parametrize(
    "options", [{"parallel": TWO_RANKS}, {"shows_weights": False}], ids=["rank", "unseen"]
)
def test_a_change_that_the_sending_rank_cannot_see_counts_too(instance, store, options):
    encoder, old = started(
        instance("producer", extra=store.extra, **options), instance("producer", extra=store.extra)
    )
    before = publish(encoder, CAT)
    update(encoder, 1, rank=-1)
    assert publish(encoder, CAT).seen != before.seen
    publish(encoder, {"dog": 64})
    assert encode(old, CAT)[0].seen == before.seen
    assert encode(old, {"dog": 64})[0].encoded == ["dog"]


@pytest.mark.parametrize("pushes", [True, False], ids=["pushed", "pulled"])
def test_a_consumer_that_was_not_reset_does_not_reuse_an_old_output(pair, pushes):
    encoder, consumer = pair
    old, params = encode(encoder, CAT, pushes and consumer.address)
    consumer.submit_endless("old", CAT, params)
    wait_for(lambda: consumer.is_decoding("old"), "the request to run")
    update(encoder, 1)
    new, params = encode(encoder, CAT, pushes and consumer.address)
    name = submit(consumer, CAT, params, with_media=False)
    consumer.let_go("old")
    assert_delivered(old, await_outcome(consumer, "old"))
    assert_delivered(new, await_outcome(consumer, name))
    assert new.seen != old.seen


def test_a_transfer_of_weights_without_a_reset_counts_too(instance, store):
    encoder, old = started(*(instance("producer", extra=store.extra) for _ in range(2)))
    publish(old, {"dog": 64})
    publish(encoder, CAT)
    encoder.load_weights(1)
    encoder.finish_weight_update()
    sent, params = encode(encoder, {"dog": 64, **CAT})
    assert sent.encoded == ["dog"]
    # vLLM's own cache still has the other, which must not go by the new weights' name.
    assert ["weights" in params[name]["towline"] for name in ("dog", "cat")] == [True, False]


def test_new_weights_end_the_leases_of_old_outputs(pair):
    encoder, consumer = pair
    _, params = encode(encoder, CAT)
    update(encoder, 1)
    encode(encoder, {"dog": 64})
    assert ask(consumer, CAT, params).encoded == ["cat"]


def test_sleeping_engines_have_no_work_and_lose_no_request(instance):
    timeout = 3
    encoder, consumer = started(instance("producer", extra={"timeout": timeout}), instance("consumer"))
    consumer.sleep()
    sent, params = encode(encoder, CAT)
    encoder.sleep()
    name = submit(consumer, CAT, params, with_media=False)
    waiting = submit(encoder, {"dog": 64}, None)
    assert (encoder.has_work(), consumer.has_work()) == (False, False)
    time.sleep(timeout + 1)
    encoder.wake_up()
    assert await_outcome(encoder, waiting).encoded == ["dog"]
    assert encoder.counts()["leases_expired"] == 0
    consumer.wake_up()
    assert_delivered(sent, await_outcome(consumer, name))
