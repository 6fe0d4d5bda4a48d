"""The connector for vllm-omni. docs/vllm-omni.md is its guide."""

from towline.integrations._settings import check_version

# Before the imports, which fail obscurely on another version.
check_version("vllm-omni", "0.30")

from towline.integrations.omni._connector import TowlineConnector  # noqa: E402

__all__ = ["TowlineConnector"]
