"""KV connectors under vLLM's scheduler."""

INSTANCE = "kv.instance:Instance"
