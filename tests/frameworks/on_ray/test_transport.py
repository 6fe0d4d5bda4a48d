"""Ray's NIXL transport, in a cluster that `towline run` has started."""

import pytest
import ray

from harness import PATIENCE, Digest, wait_for
from on_ray.actors import SIZE, Actor, ask, move


@pytest.fixture(scope="module")
def _pair(start_cluster):
    with start_cluster("towline", "run"):
        yield Actor.remote(), Actor.remote()


@pytest.fixture
def pair(_pair):
    """A sender and a receiver, with nothing left of an earlier test."""
    wait_until_freed(*_pair)
    return _pair


def wait_until_freed(*actors):
    wait_for(lambda: not any(ask(actor.registered) for actor in actors), "Ray to free the tensors")


def test_a_tensor_moves_between_actors(pair):
    move(*pair, seed=1)


def test_tensors_move_together(pair):
    move(*pair, seed=2, sizes=(4, SIZE, 4100))


def test_a_tensor_moves_after_an_earlier_one_was_freed(pair):
    sender, receiver = pair
    move(sender, receiver, seed=3)
    [before] = ask(receiver.peers)
    wait_until_freed(sender, receiver)

    move(sender, receiver, seed=4)
    assert ask(receiver.peers) == [before + 1]


def test_a_tensor_outlives_the_freeing_of_another(pair):
    sender, receiver = pair
    kept = move(sender, receiver, seed=5)
    expected = ask(sender.made)
    move(sender, receiver, seed=6)
    wait_for(lambda: ask(sender.registered) == 1, "Ray to free the second tensor")
    move(sender, receiver, seed=7)

    assert ask(receiver.take, kept) == expected


def test_the_driver_reads_a_tensor(pair):
    sender, _ = pair
    tensors = ray.get(sender.make.remote(8, [SIZE]), timeout=PATIENCE)
    assert list(map(Digest.of, tensors)) == ask(sender.made)
