"""The command lines of vLLM on a small machine."""

import json
import pathlib
import sys

from harness import HOST

EXAMPLES = pathlib.Path(__file__).parents[3] / "examples" / "vllm"
# Several instances share them.
FEW_CORES = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
# The variable would override the platform plug-in.
_ENVIRONMENT = ["env", "--unset=VLLM_TARGET_DEVICE", *map("=".join, FEW_CORES.items())]
_SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 256 << 20,
    "no_enable_prefix_caching": True,
}


def vllm_serve(model, **options):
    return small_machine(["vllm", "serve", model], **options)


def small_machine(command, **options):
    """Each option is a flag's name with `_` for `-`, and true, a value, a dictionary for JSON, or None."""
    command = [*_ENVIRONMENT, *command]
    for name, value in (_SMALL | options).items():
        if value is not None:
            command.append("--" + name.replace("_", "-"))
        if value is not None and value is not True:
            command.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return command


def stock_proxy(source, script, *arguments):
    """One of the proxies in vLLM's source distribution."""
    return [sys.executable, source / "examples" / "disaggregated" / script, *map(str, arguments)]


def toy_proxy(source, prefill_port, decode_port):
    """The proxy of vLLM's own tests, which speaks NIXL's fields."""
    script = source / "tests" / "v1" / "kv_connector" / "nixl_integration" / "toy_proxy_server.py"
    hosts = ["--prefiller-hosts", HOST, "--decoder-hosts", HOST]
    return [
        sys.executable,
        script,
        *hosts,
        f"--prefiller-ports={prefill_port}",
        f"--decoder-ports={decode_port}",
    ]
