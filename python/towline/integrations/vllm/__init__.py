"""vLLM's connectors for encoder outputs and for KV caches. docs/integrations/ has a page for each."""

import importlib

from towline.integrations._settings import written_for

with written_for("vllm", "0.35", "0.36"):
    from towline.integrations.vllm._connector import TowlineECConnector

__all__ = ["TowlineECConnector"]


def __getattr__(name: str) -> object:
    """The KV connector needs a newer vLLM. Dynamo takes it only under the name of NIXL's."""
    if name not in ("TowlineKVConnector", "NixlConnector"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.kv").TowlineKVConnector
