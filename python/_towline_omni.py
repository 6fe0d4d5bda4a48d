"""The entry point that registers TowlineConnector with vllm-omni.

Every vLLM process loads it. It lies outside the package so that only a stage that uses Towline imports that.
"""

import importlib
import importlib.util
import logging
from typing import Any

_NAME = "TowlineConnector"


def register() -> None:
    if importlib.util.find_spec("vllm_omni") is None:
        return
    try:
        factory = importlib.import_module("vllm_omni.distributed.omni_connectors").OmniConnectorFactory
    except (ImportError, AttributeError) as error:
        # An error here would also stop deployments that do not use the connector.
        logging.getLogger("towline.omni").warning(
            "%s is unavailable, as it needs the connector factory of vllm-omni 0.30: %s", _NAME, error
        )
        return
    if _NAME not in factory.list_registered_connectors():
        factory.register_connector(_NAME, _create)


def _create(config: dict[str, Any]) -> object:
    from towline.integrations.omni import TowlineConnector  # noqa: PLC0415

    return TowlineConnector(config)
