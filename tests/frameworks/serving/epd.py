"""Two and three stages on TowlineECConnector, behind vLLM's proxy, against a single instance."""

import operator
import subprocess

import towline
from harness import HOST, fresh_port, wait_for
from serving import guided
from serving.commands import stock_proxy, vllm_serve
from serving.kv import ROUTES
from serving.pairs import CONNECTORS, Pair
from serving.pictures import PICTURES, as_part
from serving.verdict import judge, took_route

PROXY = "disaggregated_encoder/disagg_epd_proxy.py"
VISION = {"limit_mm_per_prompt": {"image": 2}, "mm_processor_kwargs": {"do_image_splitting": False}}


def ask(server, model, picture):
    content = [as_part(picture), {"type": "text", "text": "What is in the picture?"}]
    body = {
        "model": model,
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 16,
        "temperature": 0,
        "return_token_ids": True,
    }
    answer = server.post("/v1/chat/completions", body)["choices"][0]
    return answer.get("token_ids"), answer["message"]["content"]


def encodings(log):
    """The CPU plug-in logs each run of the encoder."""
    return log.read_text().count("ENCODED")


def encoder_transfer(role, port, **extra):
    return {
        "ec_connector": "TowlineECConnector",
        "ec_role": role,
        "ec_port": port,
        "ec_connector_extra_config": extra,
    }


def two_stages(fleet, model, source, expected):
    store_address, decoder_port, metrics_port = f"{HOST}:{fresh_port()}", fresh_port(), fresh_port()

    def side(name, role, port, **extra):
        transfer = encoder_transfer(role, port, **extra)
        variables = {"VLLM_SERVER_DEV_MODE": "1"}  # For /pause.
        if role == "ec_consumer":
            variables["TOWLINE_METRICS_LISTEN"] = f"{HOST}:{metrics_port}"
        return fleet.start(name, vllm_serve(model, **VISION, ec_transfer_config=transfer), **variables)

    def proxy(name, encoder, *pushing):
        routes = ["--encode-servers-urls", encoder.url, "--decode-servers-urls", decoder.url, *pushing]
        return fleet.start(
            name, stock_proxy(source, PROXY, *routes, "--prefill-servers-urls", "disable", "--no-rewrite")
        )

    def count(way):
        return decoder.metric(f"vllm:towline_connector_{way}_total")

    def step(what, server, picture, encoder, runs, way="received"):
        before, counted = encodings(encoder.log), count(way)
        server.wait()
        tokens, text = ask(server, model, picture)
        same, ran = bool(tokens) and tokens == expected[picture][0], encodings(encoder.log) - before
        came = count(way) - counted
        print(
            f"{what}: {text!r}, {'as' if same else 'NOT as'} the single instance. "
            f"The encoder ran {ran} time(s), and the decoder {encodings(decoder.log)}. "
            f"The decoder has {way} {came:.0f} output(s)",
            flush=True,
        )
        return same and ran == runs and came == 1 and encodings(decoder.log) == 0

    store = fleet.enter_context(
        subprocess.Popen(["towline", "store", "--listen", store_address, "--pool", "256MiB"])
    )
    fleet.callback(store.terminate)
    first = side("encoder", "ec_producer", fresh_port(), store=store_address)
    decoder = side("decoder", "ec_consumer", decoder_port)
    for server in (first, decoder):
        server.wait()
    push = ["--ec-consumer-zmq-addrs", f"tcp://{HOST}:{decoder_port}"]
    pushing, pulling = proxy("proxy", first, *push), proxy("pulling-proxy", first)

    results = [
        step("Pushed", pushing, "red disc", first, 1),
        step("Pulled", pulling, "blue square", first, 1, "pulled"),
    ]
    # The decoder does not see this one yet, so it can later have it only by way of the store.
    with towline.Node(pool=0) as node:
        publications = node.watch(store_address)
        ask(first, model, "black square")
        wait_for(publications.poll, "the publication")
    first.kill()
    first.start()
    second = side("second-encoder", "ec_producer", fresh_port(), store=store_address)
    for server in (first, second):
        server.wait()
    for route in ("/pause", "/resume"):
        second.post(route, {})
    results.append(step("After the encoder was killed and restarted", pushing, "green disc", first, 1))
    results.append(
        step(
            "From the store, by a second encoder that has been paused",
            proxy("second-proxy", second, *push),
            "black square",
            second,
            0,
        )
    )
    results.append(took_route(metrics_port, {"mapped"}))
    for server in (first, second, decoder):
        server.stop()
    return all(results)


def three_stages(fleet, model, source, expected, name):
    """The prefiller pulls the encoder's outputs, and hands the KV cache to the decoder."""
    producing = vllm_serve(model, **VISION, ec_transfer_config=encoder_transfer("ec_producer", fresh_port()))
    encoder = fleet.start(f"{name}-encoder", producing)
    consuming = {**VISION, "ec_transfer_config": encoder_transfer("ec_consumer", fresh_port())}
    pair = Pair(fleet, name, CONNECTORS[name], model, prefill=consuming, decode=VISION)
    encoder.wait()
    pair.wait()
    stages = {"encode": encoder, "prefill": pair.prefill, "decode": pair.decode}
    routes = [f"--{stage}-servers-urls={server.url}" for stage, server in stages.items()]
    proxy = fleet.start(f"{name}-proxy", stock_proxy(source, PROXY, *routes, "--no-rewrite"))
    proxy.wait()
    logs = [server.log for server in stages.values()]
    passed = compare(proxy, pair.decode, logs, model, expected, pair.connector.computed)
    passed &= took_route(pair.metrics_port, ROUTES)
    for server in stages.values():
        server.stop()
    return passed


def by_guide(fleet, model, expected):
    steps = "Prepare vLLM", "Start the three instances", "Start the proxy", "Check the result"
    with guided.following(fleet, "three-stages.md", *steps) as folder:
        logs = [folder / f"{stage}.log" for stage in ("encoder", "prefill", "decode")]
        passed = compare(guided.PROXY, guided.DECODE, logs, model, expected, CONNECTORS["towline"].computed)
        return took_route(guided.DECODE.port, ROUTES) and passed


def compare(proxy, decoder, logs, model, expected, computed):
    """Prints the findings, and tells whether all is well. `logs` are those of the three stages."""

    def counts():
        return decoder.metric("vllm:prompt_tokens_total"), decoder.transferred_tokens(), *map(encodings, logs)

    before = counts()
    same = [ask(proxy, model, picture)[0] == tokens for picture, (tokens, _) in expected.items()]
    asked, moved, *runs = map(operator.sub, counts(), before)
    print(
        f"{sum(same)} of {len(same)} answers are the single instance's. The stages encoded {runs} times. "
        f"{moved:.0f} of the decoder's {asked:.0f} prompt tokens came by external_kv_transfer",
        flush=True,
    )
    return all(same) and moved == asked - computed * len(same) > 0 and runs == [len(same), 0, 0]


def check(fleet, model, source, names):
    single = fleet.start("single", vllm_serve(model, **VISION))
    single.wait()
    expected = {picture: ask(single, model, picture) for picture in PICTURES}
    single.stop()
    # The answers would be as good with any encoding, if they did not depend on the picture.
    results = [len({text for _, text in expected.values()}) == len(PICTURES)]
    for name in names:
        print(f"{name}:", flush=True)
        arguments = fleet, model, source, expected
        if name == "towline":
            results.append(by_guide(fleet, model, expected))
        else:
            results.append(two_stages(*arguments) if name == "two-stages" else three_stages(*arguments, name))
    return all(results)


if __name__ == "__main__":
    judge(check, __doc__, ["two-stages", "towline", "nixl"])
