"""A driver under `towline run` reaches the workers of a cluster that was started without it."""

import os

import pytest

from on_ray.actors import Actor, ask, move


@pytest.fixture(autouse=True, scope="module")
def _cluster(start_cluster):
    with start_cluster():
        yield


def test_workers_do_not_inherit_the_switch():
    actor = Actor.remote()
    assert not ask(actor.finds_nixl)


def test_a_runtime_environment_switches_them():
    switched = Actor.options(runtime_env={"env_vars": {"TOWLINE_REPLACE": os.environ["TOWLINE_REPLACE"]}})
    move(switched.remote(), switched.remote(), seed=1)


def test_vllm_switches_workers_that_are_running():
    from vllm.v1.executor.ray_env_utils import get_driver_env_vars

    worker = Actor.remote()
    ask(worker.import_vllm)
    assert not ask(worker.finds_nixl)

    assert ask(worker.start_as_vllm, get_driver_env_vars(set())) == "towline.compat.nixl._api"
    peer = Actor.options(runtime_env={"env_vars": {"TOWLINE_REPLACE": "nixl"}}).remote()
    move(peer, worker, seed=2)
