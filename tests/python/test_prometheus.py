"""The dashboard and the alert rules in monitoring/, on a real Prometheus."""

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

import series
import towline
from commands import COMMAND, environment
from support import MIB, PATIENCE, wait_until
from test_served_metrics import free_address

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
RULES = ROOT / "monitoring/alerts.yml"
DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())
# As in a container. Memory outside this PID namespace cannot be read directly, which makes a slow path.
POD = [
    "unshare",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
    *["--map-root-user"] * (os.geteuid() != 0),
]


def program(name):
    found = shutil.which(name, path=f"{ROOT}/build/prometheus/usr/bin:{os.environ['PATH']}")
    assert found, f"{name} is missing; scripts/test slow installs it"
    return found


@pytest.mark.parametrize("arguments", [("check", "alerts.yml"), ("test", "alerts.test.yml")])
def test_promtool_accepts_the_rules(arguments):
    command = [program("promtool"), arguments[0], "rules", arguments[1]]
    done = subprocess.run(command, cwd=RULES.parent, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr


class Scraped:
    """A Prometheus that has scraped monitored_load.py before and after its load."""

    def __init__(self, stack, folder):
        self.target, self._address = free_address(), free_address()
        script = Path(__file__).with_name("monitored_load.py")
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        command = [*POD, *COMMAND, "run", "--metrics", self.target, sys.executable, script]
        load = self._start(stack, command, env=environment(), text=True, **pipes)
        self.source, self.near = load.stdout.readline().split()

        job = {"job_name": "demo", "static_configs": [{"targets": [self.target]}]}
        settings = {"global": {"scrape_interval": "1s"}, "rule_files": [str(RULES)], "scrape_configs": [job]}
        (folder / "settings.yml").write_text(json.dumps(settings))
        options = ["--config.file=settings.yml", "--storage.tsdb.path=data", "--log.level=warn"]
        self._start(
            stack, [program("prometheus"), *options, f"--web.listen-address={self._address}"], cwd=folder
        )
        wait_until(lambda: self._has("count(towline_uptime_seconds) == 3"), pause=0.1)
        with towline.Node(pool=0) as outsider:
            outsider.push(self.near, "from outside", bytes(MIB), copy=False).result()
        print(file=load.stdin, flush=True)
        assert load.stdout.readline() == "done\n"
        ended = time.time()
        wait_until(lambda: self._has(f"timestamp(towline_pool_waiters > 0) > {ended + 0.5}"), pause=0.1)
        # Prometheus has all samples up to the last one, so queries for this moment are repeatable.
        (last,) = self.ask("query", query="max(timestamp(towline_uptime_seconds))")["result"]
        self._moment = float(last["value"][1]) + 0.001

    def ask(self, route, **parameters):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(
            f"http://{self._address}/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
        ) as answer:
            return json.load(answer)["data"]

    def query(self, expression):
        """Gives labels and values, with Grafana's variables at "All" and a window that spans the load."""
        expression = re.sub(r"\$(job|instance)", ".+", expression).replace("$__rate_interval", "1h")
        found = self.ask("query", query=expression, time=f"{self._moment:.3f}")["result"]
        return [(one["metric"], float(one["value"][1])) for one in found]

    def shown(self, panel):
        """Its values by their names in the legend."""
        return {
            re.sub(r"{{(\w+)}}", lambda match, labels=labels: labels[match[1]], target["legendFormat"]): value
            for target in panel["targets"]
            for labels, value in self.query(target["expr"])
        }

    def _has(self, expression):
        with contextlib.suppress(OSError):  # It is starting.
            return self.ask("query", query=expression)["result"]

    @staticmethod
    def _start(stack, command, **options):
        process = stack.enter_context(subprocess.Popen(command, **options))
        stack.callback(process.kill)
        return process


def test_a_real_prometheus_gives_each_panel_the_values_of_a_known_load(tmp_path):
    with contextlib.ExitStack() as stack:
        scraped = Scraped(stack, tmp_path)
        panels = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
        shown = {panel["title"]: scraped.shown(panel) for panel in panels}
        # All counters start at 0 and share their times, so their rates are their totals times one factor.
        ((_, once),) = scraped.query('sum(rate(towline_errors_total{cause="NotFound"}[1h]))')
        buckets = scraped.query("sum by (le, operation) (towline_operation_seconds_bucket)")
        names = set(scraped.ask("label/__name__/values"))
        (group,) = scraped.ask("rules")["groups"]
        choices = {
            one["name"]: [labels[match[2]] for labels, _ in scraped.query(match[1])][:1]
            for one in DASHBOARD["templating"]["list"]
            if (match := re.fullmatch(r"label_values\((.*), (\w+)\)", one["query"]))
        }

    def rates(metric=None, **totals):
        zeroes = {name.split()[1]: 0 for name in series.NODE if name.split()[0] == metric}
        return zeroes | {name.replace("_", " "): total * once for name, total in totals.items()}

    durations, target = shown.pop("Duration"), scraped.target
    expected = {
        "Received, by route": rates(mapped=MIB, ring=MIB, stream=6 * MIB),
        "Slow paths": rates("fallback_bytes_total") | {"extra_host_copy": MIB * once},
        "Errors": rates("errors_total", NotFound=1),
        "Sent, by transport": rates("sent_bytes_total", shm=MIB, tcp=6 * MIB),
        "Operations": rates("operation_seconds_count", get=3, push=4, take=5),
        "Pool in use": {f"{target} {scraped.source}": 0.25, f"{target} {scraped.near}": 0},
        "Calls that wait for room": {target: 1},
        "Hit ratio": {"cache": 0.75, "store": 0.75},
        "Peers": {"shm": 2, "tcp": 2, "rdma": 0},
        "Under way": rates("open") | {"offers": 1},
        "Processes that do not answer": {target: 0},
        "KV caches at prefill": rates(offered=1, released=2, unclaimed=3, abandoned=4),
        "KV caches at decode": rates(loaded=5, failed=6),
        "KV blocks held": {target: 7},
        "Encoder outputs sent": rates(pushes=1, pushes_failed=3, pushes_cancelled=4, leases_expired=5),
        "Encoder outputs received": rates(received=7, pulled=8, resident_hits=9, fallbacks=12),
        "Shared store": rates(store_hits=13, store_misses=14, store_errors=15),
    }
    assert once > 0
    assert shown == {title: pytest.approx(values) for title, values in expected.items()}
    for operation, count in (("get", 3), ("push", 4)):
        rows = sorted((float(labels["le"]), n) for labels, n in buckets if labels["operation"] == operation)
        for name, share in (("p50", 0.5), ("p99", 0.99)):
            low = max((bound for bound, n in rows if n < share * count), default=0)
            high = min((bound for bound, n in rows if n > share * count), default=math.inf)
            assert low <= durations[f"{operation} {name}"] <= high
    assert choices == {"job": ["demo"], "instance": [target]}

    # A rule that names no real metric would never fire.
    for rule in group["rules"]:
        assert set(re.findall(r"(?:vllm:)?towline_\w+", rule["query"])) <= names
        assert rule["annotations"].keys() == {"summary", "action"}
        assert rule["name"] in (RULES.parent / "alerts.test.yml").read_text()
        assert rule["name"] in (ROOT / "docs/operations/monitoring.md").read_text()
