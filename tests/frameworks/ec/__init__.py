"""Encoder-cache connectors under vLLM's scheduler."""

INSTANCE = "ec.instance:Instance"
