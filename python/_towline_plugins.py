"""The entry points that register the connectors and the metrics with vLLM and vllm-omni.

Every vLLM process runs them, perhaps more than once. They lie outside the package, so that only a process
that uses Towline imports that.
"""

import contextlib
import functools
import importlib
import importlib.util
import logging
import multiprocessing
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_NAME = "TowlineConnector"


def register_with_vllm() -> None:
    os.environ["_TOWLINE_SHARES_METRICS"] = "1"  # See towline._lifetime.share_metrics.
    _extend_metrics_page()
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


@functools.cache
def _extend_metrics_page() -> None:
    """vLLM serves the default registry. With several API servers it serves one that it makes and does not
    hand out, and whose only collector is therefore the way in."""
    import prometheus_client.multiprocess  # noqa: PLC0415

    prometheus_client.REGISTRY.register(_ServerMetrics())
    of_files = prometheus_client.multiprocess.MultiProcessCollector
    collect_files = of_files.collect

    def collect(self: Any) -> list[Any]:
        # The engines are then children of the process that has started the API servers.
        starter = multiprocessing.parent_process() or multiprocessing.current_process()
        return [*collect_files(self), *_metrics_below(starter.pid or os.getpid())]  # type: ignore[no-untyped-call]

    of_files.collect = collect  # type: ignore[method-assign]


class _ServerMetrics:
    def describe(self) -> list[Any]:
        return []

    def collect(self) -> Iterator[Any]:
        return _metrics_below(os.getpid())


def _metrics_below(root: int) -> Iterator[Any]:
    """A server that does not use Towline neither imports it nor shows any series of it."""
    if b"@towline-metrics/" in Path("/proc/net/unix").read_bytes():
        yield from _tree(root, os.getpid()).collect()


@functools.cache
def _tree(root: int, _for_process: int) -> Any:
    from towline._process_tree import ProcessTree  # noqa: PLC0415

    return ProcessTree(root)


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
