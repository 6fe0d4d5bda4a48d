"""The time that a prompt's KV cache takes to reach a decoder, with Towline's connector and with NIXL's.

Both run under vLLM's scheduler, around the model of tests/frameworks/kv, which checks every byte.
"""

import argparse
import importlib
import multiprocessing
from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple

from benchmarks.harness import pages
from benchmarks.harness.case import Table, announce, verdict
from benchmarks.harness.errors import BenchmarkError
from loopback import require_loopback_only
from remote import Remote

TARGET = 2.5

_INSTANCE = "kv.instance:Instance"
# That of Llama 3's model of 8 billion parameters, in which a token takes 128 KiB.
_GEOMETRY = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 4096,
}
_TOKEN_BYTES = 128 << 10
# The least that NIXL's connector takes on the CPU.
_BLOCK = 32


class _Setup(NamedTuple):
    connector: str
    variables: Mapping[str, str]
    settings: Mapping[str, object] = {}


def _nixl(**variables: str) -> list[_Setup]:
    return [_Setup("NixlConnector", variables, {"num_threads": threads}) for threads in (0, 4)]


def _towline(**variables: str) -> list[_Setup]:
    return [_Setup("TowlineKVConnector", variables, {"peer_timeout": 60})]


_ROWS = {
    "One host": _towline(),
    "TCP": _towline(TOWLINE_TRANSPORT="tcp"),
    "TLS": _towline(TOWLINE_TRANSPORT="tcp", TOWLINE_TOKEN="benchmark"),
}
# Each counts at the best of its setups.
_PEERS = {"One host": _nixl(), "TCP": _nixl(UCX_TLS="tcp")}


def _start(setup: _Setup, role: str, tokens: int) -> Any:
    fresh_port = importlib.import_module("harness").fresh_port
    transfer = {
        "kv_connector": setup.connector,
        "kv_role": role,
        "kv_port": fresh_port(),
        "kv_connector_extra_config": dict(setup.settings),
    }
    options = {
        "layout": "LBHNC",
        "block_size": _BLOCK,
        "hf_overrides": _GEOMETRY,
        **dict.fromkeys(["max_model_len", "max_num_batched_tokens"], tokens + _BLOCK),
        "num_gpu_blocks_override": tokens // _BLOCK * 5 // 4 + 4,
    }
    side_channel = {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(fresh_port()),
    }
    return Remote(
        _INSTANCE, [transfer, fresh_port()], options, environment={**setup.variables, **side_channel}
    )


def _seconds(setup: _Setup, tokens: int, repeats: int) -> list[float]:
    """From a request's arrival at the decoder until its first step. The first only warms up."""
    router, found = importlib.import_module("kv.router"), []
    with _start(setup, "kv_producer", tokens) as prefiller, _start(setup, "kv_consumer", tokens) as decoder:
        for _ in range(1 + repeats):
            for instance in prefiller, decoder:
                instance.scatter_free_blocks()
            outcome = router.relay(prefiller, decoder, router.prompt_of(tokens), tokens_out=1)
            if (outcome.finish, outcome.is_right, outcome.computed) != ("length", True, 1):
                raise BenchmarkError(f"{setup} gave {outcome}")
            router.await_idle(prefiller, decoder)
            found.append(outcome.waited)
    return found[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=2, help="each with fresh processes")
    parser.add_argument("--repeats", type=int, default=2, help="requests in each round")
    pages.add_option(parser)
    options = parser.parse_args()
    require_loopback_only()
    multiprocessing.set_forkserver_preload([_INSTANCE.partition(":")[0]])

    setups = [setup for path, ours in _ROWS.items() for setup in ours + _PEERS.get(path, [])]
    times: dict[int, list[float]] = {id(setup): [] for setup in setups}
    for number in range(options.rounds):
        for setup in setups[:: -1 if number % 2 else 1]:
            times[id(setup)] += _seconds(setup, options.tokens, options.repeats)
            announce(f"Round {number + 1}: {setup}: {times[id(setup)][-1]:.3f} s")

    rows = []
    for path, row in _ROWS.items():
        both = row, _PEERS.get(path, _PEERS["TCP"])
        ours, theirs = (min(median(times[id(setup)]) for setup in side) for side in both)
        cells = [
            f"{one * 1e3:.0f} ms, {options.tokens * _TOKEN_BYTES / 1e9 / one:.1f} GB/s"
            for one in (ours, theirs)
        ]
        rows.append(
            [path, *cells, f"{theirs / ours:.2f}, {verdict(theirs / ours >= TARGET, path in _PEERS)}"]
        )
    header = ["Path", "`TowlineKVConnector`", "`NixlConnector` on NIXL", f"Ratio (target {TARGET})"]
    caption = f"The median of {options.rounds * options.repeats} requests of {options.tokens:,} tokens."
    pages.report("kv", Table(caption, header, rows), options.docs)


if __name__ == "__main__":
    main()
