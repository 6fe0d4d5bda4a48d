"""The entry point by which vLLM knows TowlineECConnector without `ec_connector_module_path`."""

import contextlib


def register() -> None:
    """Every vLLM process runs this, so it must do nothing where it does not fit, or has been run before."""
    with contextlib.suppress(ImportError, ValueError):
        from vllm.distributed.ec_transfer.ec_connector.factory import ECConnectorFactory  # noqa: PLC0415

        ECConnectorFactory.register_connector(
            "TowlineECConnector", "towline.integrations.vllm", "TowlineECConnector"
        )
