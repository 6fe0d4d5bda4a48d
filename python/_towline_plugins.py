"""The entry points that register the connectors with vLLM and vllm-omni.

Every vLLM process runs them, perhaps more than once. They lie outside the package, so that only a process
that uses Towline imports that.
"""

import contextlib
import importlib
import importlib.util
import logging
from typing import Any

_NAME = "TowlineConnector"


def register_with_vllm() -> None:
    with contextlib.suppress(ImportError, ValueError):
        module = importlib.import_module("vllm.distributed.ec_transfer.ec_connector.factory")
        module.ECConnectorFactory.register_connector(
            "TowlineECConnector", "towline.integrations.vllm", "TowlineECConnector"
        )
    with contextlib.suppress(ImportError, ValueError):
        module = importlib.import_module("vllm.distributed.kv_transfer.kv_connector.factory")
        module.KVConnectorFactory.register_connector(
            "TowlineKVConnector", "towline.integrations.vllm", "TowlineKVConnector"
        )


def register_with_omni() -> None:
    if importlib.util.find_spec("vllm_omni") is None:
        return
    replace_engines()  # vllm-omni imports Mooncake's engine with its connectors.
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


def replace_engines() -> None:
    """vLLM gives its variables to the workers of a Ray cluster only after their Python has started."""
    import _towline_replace  # noqa: PLC0415

    _towline_replace.install()
