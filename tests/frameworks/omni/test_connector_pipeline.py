"""TowlineConnector under the chunk adapter and the KV manager, at the orchestrator's addresses."""

import os
import pathlib
import subprocess

import pytest

from harness import PATIENCE
from omni import CHUNK_STAGE, KV_RANK, WORKSHOP

EXAMPLE = pathlib.Path(__file__).parents[3] / "examples" / "vllm-omni"


@pytest.fixture
def deployment(start, edge, routed):
    """The example's three stages, on this test's ports and route."""
    loaded, devices = start(WORKSHOP).load(str(EXAMPLE / "qwen3-omni.yaml"))
    assert devices == ["0", "1", "1"]
    loaded["connectors"]["towline"]["extra"].update(edge)
    return loaded


def test_chunks_stream_through_a_middle_stage(start, deployment, routed):
    first, middle, last = stages = [
        start(CHUNK_STAGE, deployment, stage_id, replica) for stage_id, replica in enumerate((0, 1, 0))
    ]
    size = 0
    for is_last in False, False, True:
        middle.expect(first.announced()["payload"])
        last.expect(middle.announced()["payload"])
        chunk = first.send(is_last)
        assert middle.receive() == (chunk, is_last)
        middle.send(is_last)
        assert last.receive() == (chunk, is_last)
        size += 2 * chunk.size

    assert routed.carried(size)
    assert middle.model_setting("codec_chunk_frames") == 25
    assert [each.shut_down() for each in stages] == [0] * 3


@pytest.mark.parametrize(
    ("sending_stage", "replica", "sizes"), [(0, 0, (1, 1)), (0, 0, (2, 2)), (1, 0, (1, 2)), (1, 1, (2, 1))]
)
def test_each_rank_gets_its_heads_of_the_kv(start, deployment, routed, sending_stage, replica, sizes):
    request = {"blocks": [9, 1, 5, 30, 2, 17, 18], "tokens": 100}
    senders = [
        start(KV_RANK, deployment, sending_stage, sends=True, rank=rank, sizes=sizes, replica=replica)
        for rank in range(sizes[0])
    ]
    receivers = [
        start(KV_RANK, deployment, sending_stage + 1, sends=False, rank=rank, sizes=sizes)
        for rank in range(sizes[1])
    ]
    for sender in senders:
        sender.send(**request)

    shares = [receiver.receive(senders[0].announced()["kv"]) for receiver in receivers]
    assert shares == [receiver.share(**request) for receiver in receivers]
    assert routed.carried(sum(layer.size for share in shares for layer in share))


@pytest.mark.parametrize("send", ["send", "send_as_a_gpu_would"])
def test_the_kv_manager_reads_in_the_pool_and_gives_the_room_back(start, deployment, send):
    request = {"blocks": [9, 1, 5, 30], "tokens": 60}
    sender, receiver = (
        start(KV_RANK, deployment, stage_id, sends=not stage_id, rank=0, sizes=(1, 1)) for stage_id in (0, 1)
    )
    getattr(sender, send)(**request)

    share, (while_parsed,), afterwards = receiver.receive_watched(sender.announced()["kv"])
    assert share == receiver.share(**request)
    assert while_parsed >= sum(layer.size for layer in share)
    assert afterwards == 0


def test_a_rank_gathers_more_kv_than_its_pool_holds(start, deployment):
    request = {"blocks": list(range(32)), "tokens": 512}
    senders = [start(KV_RANK, deployment, 0, sends=True, rank=rank, sizes=(4, 1)) for rank in range(4)]
    deployment["connectors"]["towline"]["extra"]["memory_pool_size"] = "3MiB"
    receiver = start(KV_RANK, deployment, 1, sends=False, rank=0, sizes=(4, 1))
    for sender in senders:
        sender.send(**request)

    share = receiver.receive(senders[0].announced()["kv"])
    assert share == receiver.share(**request)
    assert sum(layer.size for layer in share) > 3 << 20


def test_the_launch_script_names_the_deployment_and_makes_a_token(tmp_path):
    command = tmp_path / "vllm-omni"
    command.write_text('#!/bin/sh\nprintf "%s\\n" "$TOWLINE_TOKEN" "$VLLM_PLUGINS" "$@"\n')
    command.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "VLLM_PLUGINS": "other"}

    token, plugins, *arguments = subprocess.check_output(
        [EXAMPLE / "serve", "--log-stats"], env=environment, text=True, timeout=PATIENCE
    ).splitlines()

    assert (len(token), plugins) == (64, "other,towline_omni")
    assert arguments[-3:] == ["--deploy-config", str(EXAMPLE.resolve() / "qwen3-omni.yaml"), "--log-stats"]
