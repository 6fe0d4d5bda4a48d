"""The example's three stages of Qwen3-Omni on TowlineConnector, against vllm-omni's shared memory."""

import base64
import hashlib
import io
import json
import operator
import pathlib
import subprocess
import sys
import tempfile
import wave
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from harness import HOST, PATIENCE, fresh_port
from serving import pictures
from serving.commands import EXAMPLES, FEW_CORES
from serving.server import Endpoint
from serving.verdict import judge

EXAMPLE = EXAMPLES.with_name("vllm-omni")
# The schedulers pass on chunks as they come, or the model runners one payload for each request.
MODES = "chunks", "whole"
CONNECTORS = "SharedMemoryConnector", "TowlineConnector"
WORDS, FRAMES, CODES_IN_A_FRAME = 12, 16, 16
PROMPTS = {
    "3 words": [{"type": "text", "text": "w10 w11 w12"}],
    "600 words": [{"type": "text", "text": " ".join(f"w{number}" for number in range(1000, 1600))}],
    # The talker uses the thinker's hidden states only for media.
    "a red disc": [pictures.as_part("red disc")],
    "a blue square": [pictures.as_part("blue square")],
}
_SMALL = {
    "devices": "cpu",
    "enforce_eager": True,
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 16 << 20,
    "skip_mm_profiling": True,
    "compilation_config": {"custom_ops": ["none"]},
}
_SAMPLING = [{"max_tokens": WORDS, "ignore_eos": True}, {"max_tokens": FRAMES, "seed": 0}, {}]
_ON_THE_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TORCH_COMPILE_DISABLE": "1",
    # As on one GPU, a stage's model runs in its scheduler's process.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


class Answer(NamedTuple):
    prompt_tokens: int
    text: str
    samples: int
    audio_sha256: str


class Pipeline:
    """The example's launch script, on a deployment that is based on the example's."""

    def __init__(self, fleet, model, mode, connector):
        self._model = model
        self._metrics = [Endpoint(fresh_port()) for _ in _SAMPLING]
        stages = [
            {
                **_SMALL,
                "stage_id": stage,
                "default_sampling_params": _SAMPLING[stage],
                "env": {"TOWLINE_METRICS_LISTEN": f"{HOST}:{metrics.port}"},
            }
            for stage, metrics in enumerate(self._metrics)
        ]
        extra = {"zmq_port": fresh_port(), "codec_chunk_frames": 5}
        deployment = {
            "base_config": str(EXAMPLE / "qwen3-omni.yaml"),
            "dtype": "bfloat16",
            "async_chunk": mode == "chunks",
            "connectors": {"towline": {"name": connector, "extra": extra}},
            "stages": stages,
        }
        name = f"omni-{mode}-{connector}"
        file = model / f"{name}.yaml"
        file.write_text(json.dumps(deployment))
        command = [EXAMPLE / "serve", "--deploy-config", file, "--stage-init-timeout", str(PATIENCE)]
        self.server = fleet.start(name, command, MODEL=str(model), **FEW_CORES, **_ON_THE_CPU)

    def ask(self, content):
        body = {"messages": [{"role": "user", "content": content}], "modalities": ["text", "audio"]}
        answer = self.server.post("/v1/chat/completions", {"model": str(self._model), **body})
        message = answer["choices"][0]["message"]
        with wave.open(io.BytesIO(base64.b64decode(message["audio"]["data"]))) as audio:
            samples = audio.getnframes()
            digest = hashlib.sha256(audio.readframes(samples)).hexdigest()
        return Answer(answer["usage"]["prompt_tokens"], message["content"], samples, digest)

    def carried(self):
        """The bytes of each edge. The talker's own count restarts when its connector moves to its port."""
        thinker, _, vocoder = self._metrics
        return thinker.metric("towline_sent_bytes_total"), vocoder.metric("towline_received_bytes_total")


def compare(reference, pipeline, width):
    """Prints the findings, and tells whether all is well."""
    passed, sounds = True, set()
    prompts = [*PROMPTS.items(), next(iter(PROMPTS.items()))]
    for name, content in prompts:
        before = pipeline.carried()
        with ThreadPoolExecutor() as pool:
            expected, answer = pool.map(Pipeline.ask, (reference, pipeline), [content] * 2)
        verdict = "as over shared memory" if answer == expected else f"but shared memory gave {expected}"
        print(
            f"{name}: {len(answer.text.split())} words, and {answer.samples} samples "
            f"with the hash {answer.audio_sha256[:8]}, {verdict}"
        )
        to_talker, to_vocoder = map(operator.sub, pipeline.carried(), before)
        # An embedding and a hidden state in bfloat16 for each token, and a byte or more for each code.
        least = 4 * width * answer.prompt_tokens, (FRAMES - 1) * CODES_IN_A_FRAME
        print(
            f"  Towline carried {to_talker:.0f} bytes to the talker and {to_vocoder:.0f} to the vocoder; "
            f"they need at least {least[0]} and {least[1]}",
            flush=True,
        )
        passed &= answer == expected and to_talker >= least[0] and to_vocoder >= least[1]
        sounds.add(expected.audio_sha256)
    # The payloads count if the sound changes with the prompt, and only with that.
    print(f"{len(prompts)} requests with {len(PROMPTS)} prompts gave {len(sounds)} different sounds")
    return passed and len(sounds) == len(PROMPTS)


def check(fleet, modes):
    model = pathlib.Path(fleet.enter_context(tempfile.TemporaryDirectory()))
    subprocess.run([sys.executable, "-m", "serving.random_omni", model], check=True)
    width = json.loads((model / "config.json").read_text())["talker_config"]["thinker_hidden_size"]

    results = []
    for mode in modes:
        print(f"{mode}:", flush=True)
        pipelines = [Pipeline(fleet, model, mode, connector) for connector in CONNECTORS]
        for pipeline in pipelines:
            pipeline.server.wait()
        results.append(compare(*pipelines, width))
        for pipeline in pipelines:
            pipeline.server.stop()
    return all(results)


if __name__ == "__main__":
    judge(check, __doc__, MODES, inputs=())
