"""Runs the examples as a user does, each across real processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import towline

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"

# The first run downloads the models.
pytestmark = pytest.mark.timeout(900)


@contextlib.contextmanager
def started(*command, **options):
    """A process in a group of its own, so that a test that fails leaves none of its children behind."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TOWLINE_")}
    with subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, status=0):
    """The output. The pipes close only when the children that inherited them have ended too."""
    output, errors = process.communicate()
    assert process.returncode == status, output + errors
    return output, errors


def run(*command, status=0, **options):
    with started(*command, **options) as process:
        return finish(process, status)


def fields(output, label):
    return re.findall(rf"^{label}: +(.*)$", output, re.MULTILINE)


def check_two_inputs(output):
    """Different inputs give different tokens, so the second stage can only agree by using what it got."""
    split = [json.loads(tokens) for tokens in fields(output, "two processes")]
    assert split == [json.loads(tokens) for tokens in fields(output, "one process")]
    first, second = split
    # A prefill process chooses the first token itself.
    assert first[1:] != second[1:]
    assert [path.split()[0] for path in fields(output, "path")] == ["shm"]


def test_prefill_hands_its_cache_to_decode():
    from transformers import AutoConfig

    prompts = ["What is the capital of France?", "What is the capital of Japan?"]
    output, _ = run(sys.executable, EXAMPLES / "prefill_decode.py", "--max-new-tokens=16", *prompts)

    check_two_inputs(output)
    config = AutoConfig.from_pretrained(*fields(output, "model"))
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = heads * config.hidden_size // config.num_attention_heads
    bytes_per_token = 2 * config.num_hidden_layers * width * 4
    tokens_moved, remainder = divmod(int(*fields(output, "bytes moved")), bytes_per_token)
    assert remainder == 0
    assert tokens_moved >= sum(len(prompt.split()) for prompt in prompts)


def test_layers_travel_while_prefill_runs():
    output, _ = run(sys.executable, EXAMPLES / "layer_by_layer.py", "--max-new-tokens=6")
    assert fields(output, "two processes") == fields(output, "one process") != []
    assert int(*fields(output, "bytes moved during prefill")) > int(*fields(output, "bytes moved")) // 2


@pytest.mark.parametrize("shard", ["tensor", pytest.param("pipeline", marks=pytest.mark.slow)])
def test_a_trainer_updates_two_sharded_workers(shard):
    output, _ = run(sys.executable, EXAMPLES / "weight_sync.py", "--shard", shard)
    before, after = fields(output, "two processes")
    assert [before, after] == fields(output, "one process")
    assert before != after
    moved, whole = [int(size) for size in fields(output, "bytes moved")], int(*fields(output, "model bytes"))
    embeddings = (50257 + 1024) * 768 * 4
    assert moved == pytest.approx([embeddings + (whole - embeddings) / 2] * 4, rel=0.001)


def test_encoder_feeds_decoder(tmp_path):
    sentences = {"morning": "The ship is waiting for the morning.", "window": "Please open the window."}
    for word, sentence in sentences.items():
        run("espeak-ng", "-v", "en-us", "-s", "140", "-w", tmp_path / f"{word}.wav", sentence)

    wavs = [tmp_path / f"{word}.wav" for word in sentences]
    output, _ = run(sys.executable, EXAMPLES / "encoder_decoder.py", *wavs)

    check_two_inputs(output)
    for word, text in zip(sentences, fields(output, "text"), strict=True):
        assert word in text.lower()
    frames, width = 1500, 384
    assert int(*fields(output, "bytes moved")) == len(wavs) * frames * width * 4


@pytest.mark.slow
def test_encoder_decoder_needs_no_arguments():
    output, _ = run(sys.executable, EXAMPLES / "encoder_decoder.py")
    (text,) = fields(output, "text")
    assert "morning" in text.lower()


def test_images_reach_two_ranks_and_a_repeat_moves_nothing():
    output, _ = run(sys.executable, EXAMPLES / "image_push.py")

    assert fields(output, "model") == ["facebook/dinov2-small"]
    assert fields(output, "image") == ["rings", "stripes", "rings"]
    tokens, width = 1 + 16 * 16, 384
    copied = f"copied, {tokens * width * 4} bytes moved"
    assert fields(output, "rank 0") == fields(output, "rank 1") == [copied, copied, "shared, 0 bytes moved"]
    rings, stripes, repeat = fields(output, "two ranks")
    assert [rings, stripes, repeat] == fields(output, "one process")
    assert rings == repeat != stripes


def test_tokens_that_differ_fail_an_example():
    program = "import stages; stages.compare('text', [1, 2], [1, 3])"
    _, errors = run(sys.executable, "-c", program, cwd=EXAMPLES, status=1)
    assert "differ" in errors


@pytest.fixture
def two_stages(tmp_path):
    """A first stage that waits for a second one, which never ends by itself; and the second's process id."""
    script = tmp_path / "pipeline.py"
    script.write_text(
        f"import os, sys, threading\n"
        f"sys.path.insert(0, {str(EXAMPLES)!r})\n"
        f"import stages\n"
        f"def second():\n"
        f"    print(os.getpid(), flush=True)\n"
        f"    threading.Event().wait()\n"
        f"if __name__ == '__main__':\n"
        f"    stages.in_new_process(second)\n"
    )
    with started(sys.executable, script) as first:
        yield first, int(first.stdout.readline())


@pytest.mark.timeout(120)
def test_first_stage_fails_when_second_is_killed(two_stages):
    first, second_id = two_stages
    os.kill(second_id, signal.SIGKILL)
    _, errors = finish(first, status=1)
    assert "BrokenProcessPool" in errors


@pytest.mark.timeout(120)
def test_second_stage_ends_when_first_is_killed(two_stages):
    first, second_id = two_stages
    assert second_id != first.pid
    first.kill()
    finish(first, status=-signal.SIGKILL)


@pytest.fixture(scope="module")
def handoff(tmp_path_factory):
    """The C++ example, built against an installed Towline."""
    library = Path(os.environ.get("TOWLINE_BUILD_DIR", ROOT / "build" / "dev"))
    prefix, build = tmp_path_factory.mktemp("prefix"), tmp_path_factory.mktemp("build")
    run("cmake", "--install", library, "--component", "cpp", "--prefix", prefix)
    run("cmake", "-G", "Ninja", "-S", EXAMPLES / "cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    return build / "handoff"


def test_cpp_sender_and_receiver(handoff):
    with started(handoff, "send") as sender:
        output, _ = run(handoff, "receive", stdin=sender.stdout)
        finish(sender)
    assert "without an adapter" in output
    assert f"checked {(1024 + 2 * 1024 * 256) * 4} bytes over shm" in output


def test_python_reads_from_cpp_sender(handoff):
    with started(handoff, "send") as sender, towline.Node(pool="16MiB") as node:
        address = sender.stdout.readline().strip()
        tokens = node.get(address, "tokens")
        cache = node.get(address, "cache")
        finish(sender)

    assert isinstance(tokens, towline.Tensor)
    np.testing.assert_array_equal(tokens.numpy(), np.arange(1, 1025, dtype=np.int32), strict=True)
    assert cache.keys() == {"keys", "values"}
    expected = np.arange(2 * 1024 * 256, dtype=np.float32).reshape(2, 1024, 256)
    np.testing.assert_array_equal(cache["keys"].numpy(), expected[0], strict=True)
    np.testing.assert_array_equal(cache["values"].numpy(), expected[1], strict=True)


@pytest.mark.parametrize(
    ("tokens", "complaint"),
    [(np.zeros(1024, np.int32), "the bytes differ"), (np.arange(1, 1025, dtype=np.int32), "InvalidArgument")],
    ids=["wrong bytes", "wrong shape"],
)
def test_cpp_receiver_rejects(handoff, tokens, complaint):
    with towline.Node(pool="16MiB") as node, started(handoff, "receive", stdin=subprocess.PIPE) as receiver:
        node.put("tokens", tokens)
        node.put("cache", {"keys": np.zeros(3, np.float32), "values": np.zeros(3, np.float32)})
        print(node.address, file=receiver.stdin, flush=True)
        _, errors = finish(receiver, status=1)
    assert complaint in errors
