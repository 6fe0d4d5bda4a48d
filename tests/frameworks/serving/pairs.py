"""A prefiller and a decoder on one of vLLM's KV connectors, and the proxy in front of them."""

import sys
from dataclasses import dataclass, field

from harness import HOST, fresh_port
from serving.commands import EXAMPLES, stock_proxy, toy_proxy, vllm_serve


@dataclass(frozen=True)
class Connector:
    name: str
    settings: dict = field(default_factory=dict)
    prefix: tuple = ("towline", "run")
    # The tokens at the end of a prompt that it does not move, as the decoder computes them anyway.
    computed: int = 0
    variables: dict = field(default_factory=dict)
    # Behind the example proxy, which asks both ends at once.
    is_early: bool = False


CONNECTORS = {
    "towline": Connector("TowlineKVConnector", prefix=(), computed=1),
    "nixl": Connector("NixlConnector"),
    "nixl-push": Connector("NixlPushConnector"),
}


class Pair:
    """Starts both servers, and returns at once. `prefill` and `decode` are further options of each."""

    def __init__(self, fleet, label, connector, model, prefill=(), decode=()):
        self.metrics_port = fresh_port()
        self._fleet, self._label, self.connector, self._model = fleet, label, connector, model
        self._bootstrap, self._kv_port = str(fresh_port()), fresh_port()
        self.prefill = self._start("prefill", "kv_producer", prefill)
        self.decode = self._start(
            "decode", "kv_consumer", decode, TOWLINE_METRICS_LISTEN=f"{HOST}:{self.metrics_port}"
        )

    def wait(self):
        self.prefill.wait()
        self.decode.wait()

    def start_proxy(self, source):
        self.wait()
        name = f"{self._label}-proxy"
        if self.connector.is_early:
            routes = [
                "--prefill",
                self.prefill.url,
                "--decode",
                self.decode.url,
                f"--kv-port={self._kv_port}",
            ]
            proxy = self._fleet.start(name, [sys.executable, EXAMPLES / "proxy.py", *routes])
            proxy.wait()
            return proxy
        if self.connector.name != "MooncakeConnector":
            proxy = self._fleet.start(name, toy_proxy(source, self.prefill.port, self.decode.port))
            proxy.wait("/healthcheck")
            return proxy
        routes = ["--prefill", self.prefill.url, self._bootstrap, "--decode", self.decode.url]
        proxy = self._fleet.start(
            name, stock_proxy(source, "mooncake_connector/mooncake_connector_proxy.py", *routes)
        )
        proxy.wait_for_log("All prefiller instances are ready")
        return proxy

    def stop(self):
        self.prefill.stop()
        self.decode.stop()

    def _start(self, side, role, options, **variables):
        transfer = {
            "kv_connector": self.connector.name,
            "kv_role": role,
            "kv_buffer_device": "cpu",
            "kv_port": self._kv_port,
            "kv_connector_extra_config": self.connector.settings,
        }
        command = [
            *self.connector.prefix,
            *vllm_serve(self._model, kv_transfer_config=transfer, **dict(options)),
        ]
        return self._fleet.start(
            f"{self._label}-{side}",
            command,
            # After a freeze, a server would close its idle connections just as the proxy reuses them.
            VLLM_HTTP_TIMEOUT_KEEP_ALIVE="600",
            VLLM_MOONCAKE_BOOTSTRAP_PORT=self._bootstrap,
            VLLM_NIXL_SIDE_CHANNEL_HOST=HOST,
            VLLM_NIXL_SIDE_CHANNEL_PORT=str(fresh_port()),
            **self.connector.variables,
            **variables,
        )
