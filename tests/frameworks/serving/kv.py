"""Prefill and decode through vLLM's unchanged MooncakeConnector, against a single instance."""

from concurrent.futures import ThreadPoolExecutor

from harness import HOST, fresh_port
from serving.commands import stock_proxy, vllm_serve
from serving.verdict import judge, took_route

PROXY = "mooncake_connector/mooncake_connector_proxy.py"
METRICS_PORT = fresh_port()
LOG = " ".join(f"Barge {number} carries {number * 37 % 101} sacks of grain." for number in range(1, 41))
# The last fills several blocks of the cache, and its answer lies in the first of them.
PROMPTS = [
    "The capital of France is",
    "Once upon a time a horse pulled a barge along a canal, until one morning",
    f"{LOG} To repeat: Barge 1 carries",
]


def launch(fleet, model, source):
    def side(name, role, **environment):
        transfer = {
            "kv_connector": "MooncakeConnector",
            "kv_role": role,
            "kv_connector_extra_config": {"mooncake_protocol": "tcp"},
        }
        command = ["towline", "run", *vllm_serve(model, kv_transfer_config=transfer)]
        return fleet.start(name, command, **environment)

    bootstrap = str(fresh_port())
    single = fleet.start("single", vllm_serve(model))
    prefill = side("prefill", "kv_producer", VLLM_MOONCAKE_BOOTSTRAP_PORT=bootstrap)
    decode = side("decode", "kv_consumer", TOWLINE_METRICS_LISTEN=f"{HOST}:{METRICS_PORT}")
    for server in (prefill, decode, single):
        server.wait()
    routes = ["--prefill", prefill.url, bootstrap, "--decode", decode.url]
    proxy = fleet.start("proxy", stock_proxy(source, PROXY, *routes))
    proxy.wait_for_log("All prefiller instances are ready")
    return single, decode, proxy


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


def compare(single, decode, proxy, model):
    """Prints the findings, and tells whether all are as they should be."""
    expected, answers = complete(single, model), complete(proxy, model)
    passed = True
    for reference, answer in zip(expected, answers, strict=True):
        same = bool(answer["token_ids"]) and answer["token_ids"] == reference["token_ids"]
        verdict = "as the single instance" if same else f"but the single instance gave {reference['text']!r}"
        print(f"{len(answer['prompt_token_ids']):4} prompt tokens gave {answer['text']!r}, {verdict}")
        passed &= same

    # Without this the tokens prove nothing, as a decoder that receives no cache can compute its own.
    asked = sum(len(answer["prompt_token_ids"]) for answer in expected)
    moved = decode.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
    print(f"{moved:4.0f} of the decoder's {asked} prompt tokens came by external_kv_transfer")
    # The cache is vLLM's own memory, which a neighbour reads by these two.
    return took_route(METRICS_PORT, {"attach", "ring"}) and passed and moved == asked


if __name__ == "__main__":
    judge(lambda fleet, model, source: compare(*launch(fleet, model, source), model), __doc__)
