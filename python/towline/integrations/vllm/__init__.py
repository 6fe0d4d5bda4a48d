"""vLLM's encoder-cache connector. docs/vllm.md is its guide."""

from towline.integrations._settings import check_version

# First, as another version fails the import below with a message about its internals.
check_version("vllm", "0.35")

from towline.integrations.vllm._connector import TowlineECConnector  # noqa: E402

__all__ = ["TowlineECConnector"]
