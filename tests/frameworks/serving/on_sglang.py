"""Prefill and decode through SGLang's unchanged transfer back ends, against transformers."""

import argparse
import http.client
import importlib.metadata
import pathlib
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import HOST, fresh_port, metric, scrape
from serving.server import Fleet
from serving.verdict import took_route

ENGINES = ("nixl", "mooncake")
NEW_TOKENS = 16
PAGE_TOKENS = 16
LOG = " ".join(f"Barge {number} carries {number * 37 % 101} sacks of grain." for number in range(1, 41))
# The last fills many pages of the cache, and its answer lies in the first of them.
PROMPTS = [
    "The capital of France is",
    "Once upon a time a horse pulled a barge along a canal, until one morning",
    f"{LOG} To repeat: Barge 1 carries",
]
_ENVIRONMENT = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": HOST}
_SMALL = f"""
    --device cpu --dtype float32 --attention-backend torch_native --grammar-backend none
    --disable-overlap-schedule --disable-radix-cache --skip-server-warmup --page-size {PAGE_TOKENS}
    --max-total-tokens 2048 --context-length 1024 --max-running-requests 4 --mem-fraction-static 0.9
""".split()


class Reference:
    """What transformers makes of the prompts."""

    def __init__(self, model):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.prompts = self.tokenizer(PROMPTS)["input_ids"]
        self.answers = []
        for prompt in self.prompts:
            tokens = network.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
            self.answers.append(tokens[0, len(prompt) :].tolist())
        shape = network.config
        token_bytes = 2 * shape.num_hidden_layers * shape.num_key_value_heads * shape.head_dim * 4
        self.cache_bytes = token_bytes * sum(map(len, self.prompts))


class Pair:
    """A prefiller and a decoder."""

    def __init__(self, fleet, model, engine):
        self.metrics_port, self._bootstrap_port = fresh_port(), fresh_port()

        def side(mode, *options, **environment):
            command = ["towline", "run", sys.executable, "-m", "sglang.launch_server", "--model-path", model]
            command += ["--disaggregation-mode", mode, "--disaggregation-transfer-backend", engine]
            command += ["--disaggregation-bootstrap-port", str(self._bootstrap_port), *_SMALL, *options]
            return fleet.start(f"sglang-{engine}-{mode}", command, **_ENVIRONMENT, **environment)

        self._servers = [
            side("prefill"),
            # Its usual backup wants 10 GiB to be free.
            side(
                "decode",
                "--disaggregation-decode-retraction-backup=cpu_tensor",
                TOWLINE_METRICS_LISTEN=f"{HOST}:{self.metrics_port}",
            ),
        ]
        for server in self._servers:
            server.wait("/model_info")

    def complete(self, prompts):
        """The answers to all prompts, asked at once. As SGLang's router does, it asks both sides for each."""
        with ThreadPoolExecutor(2 * len(prompts)) as pool:
            asked = [
                [pool.submit(server.post, "/generate", self._body(room, prompt)) for server in self._servers]
                for room, prompt in enumerate(prompts, 1)
            ]
            return [prefill.result() and decode.result()["output_ids"] for prefill, decode in asked]

    def _body(self, room, prompt):
        return {
            "input_ids": prompt,
            "sampling_params": {"temperature": 0, "max_new_tokens": NEW_TOKENS},
            "bootstrap_host": HOST,
            "bootstrap_port": self._bootstrap_port,
            "bootstrap_room": room,
        }


def compare(pair, reference):
    """Prints the findings, and tells whether all are as they should be."""
    passed, text = True, reference.tokenizer.decode
    answers = pair.complete(reference.prompts)
    for prompt, expected, answer in zip(reference.prompts, reference.answers, answers, strict=True):
        verdict = "as transformers" if answer == expected else f"but transformers gave {text(expected)!r}"
        print(f"{len(prompt):4} prompt tokens gave {text(answer)!r}, {verdict}")
        passed &= answer == expected

    # Whole pages move, and a few bytes for each request.
    moved = sum(metric(scrape(pair.metrics_port), "towline_route_received_bytes_total"))
    print(f"The decoder received {moved:.0f} bytes, and the prompts' cache has {reference.cache_bytes}")
    # The cache is SGLang's own memory, which reaches a neighbour by these.
    routes = {"attach", "inline", "ring"}
    return took_route(pair.metrics_port, routes) and passed and moved >= reference.cache_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("logs", type=pathlib.Path)
    parser.add_argument("engines", nargs="+", choices=ENGINES)
    arguments = parser.parse_args()
    names = [distribution.name.lower() for distribution in importlib.metadata.distributions()]
    if originals := [name for name in names if name.startswith(ENGINES)]:
        sys.exit(f"FAIL: this environment has {', '.join(originals)}, which could do Towline's work")

    reference, failed = Reference(arguments.model), []
    for engine in arguments.engines:
        print(f"Starting SGLang on {engine}, which logs to {arguments.logs}...", flush=True)
        try:
            with Fleet(arguments.logs) as fleet:
                passed = compare(Pair(fleet, arguments.model, engine), reference)
        except (OSError, http.client.HTTPException) as error:
            print(error)
            passed = False
        if not passed:
            failed.append(engine)
    print(f"FAIL: {', '.join(failed)}" if failed else "PASS")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
