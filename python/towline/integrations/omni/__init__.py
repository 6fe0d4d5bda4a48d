"""The connector for vllm-omni. docs/integrations/vllm-omni.md is its guide."""

from towline.integrations._settings import written_for

with written_for("vllm-omni", "0.30"):
    from towline.integrations.omni._connector import TowlineConnector

__all__ = ["TowlineConnector"]
