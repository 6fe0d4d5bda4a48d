"""vLLM's KV connector, from prefill to decode. docs/integrations/vllm-kv.md is its guide."""

from towline.integrations._settings import written_for

with written_for("vllm", "0.36"):
    from towline.integrations.vllm.kv._connector import TowlineKVConnector

__all__ = ["TowlineKVConnector"]
