"""Prefill and decode through each KV connector, against a single instance."""

from concurrent.futures import ThreadPoolExecutor

from serving.commands import vllm_serve
from serving.pairs import CONNECTORS, Pair
from serving.verdict import judge, took_route

LOG = " ".join(f"Barge {number} carries {number * 37 % 101} sacks of grain." for number in range(1, 41))
# The last fills several blocks of the cache, and its answer lies in the first of them.
PROMPTS = [
    "The capital of France is",
    "Once upon a time a horse pulled a barge along a canal, until one morning",
    f"{LOG} To repeat: Barge 1 carries",
]


def complete(server, model):
    """The answers to all prompts, asked at once."""

    def ask(prompt):
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": 24,
            "temperature": 0,
            "return_token_ids": True,
        }
        return server.post("/v1/completions", body)["choices"][0]

    with ThreadPoolExecutor() as pool:
        return list(pool.map(ask, PROMPTS))


def compare(pair, proxy, model, expected):
    """Prints the findings, and tells whether all are as they should be."""
    passed = True
    for reference, answer in zip(expected, complete(proxy, model), strict=True):
        same = bool(answer["token_ids"]) and answer["token_ids"] == reference["token_ids"]
        verdict = "as the single instance" if same else f"but the single instance gave {reference['text']!r}"
        print(f"{len(answer['prompt_token_ids']):4} prompt tokens gave {answer['text']!r}, {verdict}")
        passed &= same

    asked, moved = sum(len(answer["prompt_token_ids"]) for answer in expected), pair.transferred_tokens()
    print(f"{moved:4.0f} of the decoder's {asked} prompt tokens came by external_kv_transfer")
    # The cache is vLLM's own memory, which a neighbour reads by these two.
    return took_route(pair.metrics_port, {"attach", "ring"}) and passed and moved == asked


def check(fleet, model, source, names):
    single = fleet.start("single", vllm_serve(model))
    single.wait()
    expected = complete(single, model)
    single.stop()
    results = []
    for name in names:
        print(f"{name}:", flush=True)
        pair = Pair(fleet, name, CONNECTORS[name], model)
        results.append(compare(pair, pair.start_proxy(source), model, expected))
        pair.stop()
    return all(results)


if __name__ == "__main__":
    judge(check, __doc__, CONNECTORS)
