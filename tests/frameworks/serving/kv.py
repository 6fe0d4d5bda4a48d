"""Prefill and decode through each KV connector, against a single instance."""

import functools
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from harness import HOST, fresh_port
from serving import guided, random_models
from serving.commands import EXAMPLES, small_machine, vllm_serve
from serving.pairs import CONNECTORS, Pair
from serving.server import Endpoint
from serving.verdict import judge, took_route

LOG = " ".join(f"Barge {number} carries {number * 37 % 101} sacks of grain." for number in range(1, 41))
# The last fills several blocks of the cache, and its answer lies in the first of them.
PROMPTS = [
    "The capital of France is",
    "Once upon a time a horse pulled a barge along a canal, until one morning",
    f"{LOG} To repeat: Barge 1 carries",
]
# The cache is vLLM's own memory, which a neighbour reads by these. The first brings the cache's description.
ROUTES = {"inline", "attach", "ring"}
_CHECK = "Check that Towline carries the cache"
# The page, and the steps that start and check its servers.
GUIDES = {
    "guide": ("prefill-decode.md", "Start the two instances", "Start the proxy", "Check the result"),
    "nixl": ("from-nixl.md", "Switch vLLM", _CHECK),
    "mooncake": ("from-mooncake.md", "Switch vLLM", _CHECK),
}


def complete(server, model, prompts=PROMPTS):
    """The answers to all prompts, asked at once."""

    def ask(prompt):
        body = {"model": model, "prompt": prompt, "max_tokens": 24, "temperature": 0}
        return server.post("/v1/completions", {**body, "return_token_ids": True})["choices"][0]

    with ThreadPoolExecutor() as pool:
        return list(pool.map(ask, prompts))


def compare(proxy, decoder, model, expected, computed, prompts=PROMPTS):
    """Prints the findings, and tells whether all is well. `computed` tokens of each prompt do not move."""
    passed, before = True, decoder.transferred_tokens()
    for reference, answer in zip(expected, complete(proxy, model, prompts), strict=True):
        same = bool(answer["token_ids"]) and answer["token_ids"] == reference["token_ids"]
        given, wanted = (one["text"] or one["token_ids"] for one in (answer, reference))
        verdict = "as the single instance" if same else f"but the single instance gave {wanted!r}"
        print(f"{len(answer['prompt_token_ids']):4} prompt tokens gave {given!r}, {verdict}")
        passed &= same

    asked = sum(len(answer["prompt_token_ids"]) for answer in expected)
    moved = decoder.transferred_tokens() - before
    print(f"{moved:4.0f} of the decoder's {asked} prompt tokens came by external_kv_transfer", flush=True)
    return passed and moved == asked - computed * len(expected)


def on_connector(fleet, model, source, expected, name):
    is_native = name == "towline"
    # vLLM's tests of prefix hits have short prompts.
    options = {"block_size": 32, "no_enable_prefix_caching": None} if is_native else {}
    pair = Pair(fleet, name, CONNECTORS[name], model, options, options)
    proxy = pair.start_proxy(source)
    passed = compare(proxy, pair.decode, model, expected, pair.connector.computed)
    passed &= took_route(pair.metrics_port, ROUTES)
    if is_native:
        passed &= passes_vllms_tests(pair, proxy, model, source)
    pair.stop()
    return passed


def passes_vllms_tests(pair, proxy, model, source):
    folder = source / "tests" / "v1" / "kv_connector" / "nixl_integration"
    servers = {"PREFILL": pair.prefill, "DECODE": pair.decode, "PROXY": proxy}
    variables = {f"{name}_PORT": str(server.port) for name, server in servers.items()}
    variables |= {f"{name}_HOST": HOST for name in servers}
    with tempfile.TemporaryDirectory() as scratch:
        accuracy = [folder / "test_disagg_accuracy.py", "--model_name", model, "--service_url"]
        commands = [
            [
                "-m",
                "pytest",
                "--noconftest",
                "--config-file=/dev/null",
                "-p",
                "no:cacheprovider",
                folder / "test_edge_cases.py",
            ],
            [*accuracy, pair.prefill.url, "--mode", "baseline"],
            [*accuracy, proxy.url, "--mode", "disagg"],
        ]
        run = functools.partial(
            subprocess.run, cwd=scratch, env=os.environ | variables, capture_output=True, text=True
        )
        failures = [
            done for done in (run([sys.executable, *command]) for command in commands) if done.returncode
        ]
    for failure in failures:
        print(failure.stdout, failure.stderr)
    loaded, failed = (
        pair.decode.metric(f"vllm:towline_kv_connector_{name}_total") for name in ("loaded", "failed")
    )
    verdict = "FAIL" if failures else "pass"
    print(
        f"vLLM's tests of edge cases and accuracy {verdict}, with {loaded:.0f} loads and {failed:.0f} failed"
    )
    return not failures and loaded > len(PROMPTS) and not failed


def by_guide(fleet, model, expected, name):
    with guided.following(fleet, *GUIDES[name]):
        computed = CONNECTORS["towline"].computed if name == "guide" else 0
        passed = compare(guided.PROXY, guided.DECODE, model, expected, computed)
        return took_route(guided.DECODE.port, ROUTES) and passed


def by_launch_script(fleet, model, expected):
    """Its proxy asks both instances at once."""
    port = fresh_port()
    command = small_machine([EXAMPLES / "launch-kv.sh", model])
    script = fleet.start("launch", command, port=port, PORT=str(port))
    script.wait()
    passed = compare(script, Endpoint(port + 2), model, expected, CONNECTORS["towline"].computed)
    script.stop()
    return passed


def on_random_model(fleet, source, name):
    """The prefiller is also the single instance."""
    model = fleet.enter_context(tempfile.TemporaryDirectory())
    random_models.make(name, model)
    options = {"skip_tokenizer_init": True, "block_size": 16 if name == "mla" else 32}
    # With vLLM's own CPU kernels, a single instance's answers for MLA depend on what else is in the batch.
    options["compilation_config"] = {"custom_ops": ["none"]}
    pair = Pair(fleet, name, CONNECTORS["towline"], model, options, options)
    proxy = pair.start_proxy(source)
    # They differ only in their earlier tokens, so different answers show that those count.
    prompts = [[*random.Random(length).choices(range(10, 2000), k=length), 5] for length in (5, 70, 71, 400)]
    expected = complete(pair.prefill, model, prompts)
    passed = compare(proxy, pair.decode, model, expected, pair.connector.computed, prompts)
    pair.stop()
    return passed and len({tuple(answer["token_ids"]) for answer in expected}) == len(prompts)


def check(fleet, model, source, names):
    @functools.cache
    def expected():
        single = fleet.start("single", vllm_serve(model))
        single.wait()
        answers = complete(single, model)
        single.stop()
        return answers

    results = []
    for name in names:
        print(f"{name}:", flush=True)
        if name in random_models.CONFIGS:
            results.append(on_random_model(fleet, source, name))
        elif name in GUIDES:
            results.append(by_guide(fleet, model, expected(), name))
        elif name == "launch":
            results.append(by_launch_script(fleet, model, expected()))
        else:
            results.append(on_connector(fleet, model, source, expected(), name))
    return all(results)


if __name__ == "__main__":
    judge(check, __doc__, ["towline", *GUIDES, "nixl-push", "launch", *random_models.CONFIGS])
