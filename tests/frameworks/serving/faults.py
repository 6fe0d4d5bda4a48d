"""Compares the KV connectors under faults, through real servers under steady requests.

docs/integrations/vllm-kv.md has the method and the results. It fails only if Towline's own connector does.
"""

import dataclasses
import math
import os
import re
import subprocess
import time
from typing import NamedTuple

from serving.load import Load
from serving.pairs import Connector, Pair
from serving.verdict import judge

# Each prefiller keeps blocks that no decoder asks for only so long, so that the faults can outlast that.
LEASE = 10
LONGEST_RECOVERY = 10
_GIVE_UP_AFTER = 40
_OPTIONS = {"block_size": 32, "max_model_len": 256, "max_num_seqs": 8, "kv_cache_memory_bytes": 128 << 20}
# All go over TCP, as between hosts, so that there is a link to cut.
_TOWLINE_TCP = {"TOWLINE_TRANSPORT": "tcp"}
_TOWLINE = Connector(
    "TowlineKVConnector", {"claim_timeout": LEASE, "prefill_timeout": LEASE}, (), variables=_TOWLINE_TCP
)
_NIXL = Connector("NixlConnector", {"kv_lease_duration": LEASE})
_MOONCAKE = Connector("MooncakeConnector", {"mooncake_protocol": "tcp", "kv_lease_duration": LEASE})
# The least that Mooncake takes for a transfer's deadline, and the lease for a pull's.
_MOONCAKE_TIMES = {"MC_TRANSFER_TIMEOUT": "5", "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(LEASE)}


def _real(connector, folder, **variables):
    path = os.pathsep.join([os.path.join(os.environ["PEERS"], folder), os.environ["PYTHONPATH"]])
    return dataclasses.replace(connector, prefix=(), variables={"PYTHONPATH": path, **variables})


def contenders():
    return {
        "towline": _TOWLINE,
        "towline-at-once": dataclasses.replace(_TOWLINE, is_early=True),
        "nixl": _real(_NIXL, "nixl", UCX_TLS="tcp"),
        "nixl-on-towline": dataclasses.replace(_NIXL, variables=_TOWLINE_TCP),
        "mooncake": _real(
            _MOONCAKE, "mooncake", MC_FORCE_TCP="1", MC_TCP_ENABLE_CONNECTION_POOL="1", **_MOONCAKE_TIMES
        ),
        "mooncake-on-towline": dataclasses.replace(_MOONCAKE, variables=_TOWLINE_TCP | _MOONCAKE_TIMES),
    }


class Result(NamedTuple):
    asked: int
    wrong: int
    failed: int
    hung: int
    # NaN if an engine no longer answers.
    leaked: float
    # From the end of the fault until a new request has its right answer. None if none had.
    recovery: float | None


class Trial:
    """One pair of servers and their proxy, which is started anew if a fault leaves it out of service."""

    def __init__(self, fleet, model, source, name, connector):
        self._source = source
        self.pair = Pair(fleet, f"faults-{name}", connector, model, _OPTIONS, _OPTIONS)
        self.proxies = [self.pair.start_proxy(source)]
        self.load = Load(model, self.pair.prefill, self.proxies[0])
        self._leaked = {}

    def run(self, fault):
        with self.load.running():
            if self.load.await_answer(time.monotonic(), _GIVE_UP_AFTER) is None:
                raise ChildProcessError(
                    f"no request succeeds even without a fault; see {self.pair.decode.log}"
                )
            fault(self)
            recovery = self.load.await_answer(time.monotonic(), _GIVE_UP_AFTER)
        counts, deadline = self.load.take_counts(), time.monotonic() + 2 * LEASE
        leaked = sum(self._count_leaks(server, deadline) for server in (self.pair.prefill, self.pair.decode))
        result = Result(counts.total(), counts["wrong"], counts["failed"], counts["hung"], leaked, recovery)
        if recovery is None or math.isnan(leaked):
            self.restart(self.pair.prefill, self.pair.decode)
        return result

    def restart(self, *servers):
        for server in servers:
            server.kill()
            self._leaked.pop(server, None)
        time.sleep(3)
        with self.load.paused():
            for server in servers:
                server.start()
            self.pair.wait()
            # Mooncake's proxy asks a prefiller for its id only once.
            if self.pair.prefill in servers:
                self.proxies.append(self.pair.start_proxy(self._source))
                self.load.proxy = self.proxies[-1]

    def _count_leaks(self, server, deadline):
        """The blocks that are still in use then, beyond those that earlier faults have left."""
        earlier = self._leaked.get(server, 0)
        while (used := self._used_blocks(server)) > earlier and time.monotonic() < deadline:
            time.sleep(1)
        self._leaked[server] = used
        return used if math.isnan(used) else max(used - earlier, 0)

    def _used_blocks(self, server):
        try:
            self.load.ask_directly(server)  # An idle engine shows the figure of its last step.
            return round(server.metric("vllm:kv_cache_usage_perc") * (_block_count(server) - 1))
        except OSError:
            return math.nan


def _block_count(server):
    return int(re.search(r'num_gpu_blocks="(\d+)"', server.get("/metrics"))[1])


def _frozen(server, seconds):
    server.freeze()
    try:
        time.sleep(seconds)
    finally:
        server.thaw()


def _cut_link(trial):
    """Drops all traffic of the ports that the two listen on, but for their HTTP."""
    servers = trial.pair.prefill, trial.pair.decode
    ports = set().union(*(server.listening_ports() - {server.port} for server in servers))
    rules = "".join(f"tcp {end} {{ {', '.join(map(str, ports))} }} drop;" for end in ("sport", "dport"))
    table = f"table inet cut {{ chain input {{ type filter hook input priority 0; {rules} }}; }}"
    subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)
    try:
        time.sleep(1.5 * LEASE)
    finally:
        subprocess.run(["nft", "delete", "table", "inet", "cut"], check=True)


def _abort_clients(trial):
    with trial.load.aborting():
        time.sleep(LEASE)


FAULTS = {
    "Clients abort": _abort_clients,
    "The prefiller freezes": lambda trial: _frozen(trial.pair.prefill, 0.7 * LEASE),
    "The decoder freezes": lambda trial: _frozen(trial.pair.decode, 0.3 * LEASE),
    "The decoder falls behind": lambda trial: _frozen(trial.pair.decode, 2 * LEASE),
    "The link is cut": _cut_link,
    "The prefiller is killed": lambda trial: trial.restart(trial.pair.prefill),
    "The decoder is killed": lambda trial: trial.restart(trial.pair.decode),
}


def check(fleet, model, source, names):
    print("| Connector | Fault | Requests | Wrong | Failed | Hung | Leaked blocks | Seconds to recover |")
    print("|---|---|--:|--:|--:|--:|--:|--:|", flush=True)
    passed = True
    for name in names:
        trial = Trial(fleet, model, source, name, contenders()[name])
        for title, fault in FAULTS.items():
            *counts, recovery = result = trial.run(fault)
            shown = f"over {_GIVE_UP_AFTER}" if recovery is None else f"{recovery:.1f}"
            cells = " | ".join(map(str, counts)).replace("nan", "no answer")
            print(f"| {name} | {title} | {cells} | {shown} |", flush=True)
            is_sound = (
                not (result.wrong or result.hung or result.leaked)
                and (recovery or _GIVE_UP_AFTER) <= LONGEST_RECOVERY
            )
            passed &= is_sound or not name.startswith("towline")
        for server in trial.pair.prefill, trial.pair.decode, *trial.proxies:
            server.kill()
    return passed


if __name__ == "__main__":
    judge(check, __doc__, contenders())
