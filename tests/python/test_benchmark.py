"""The benchmark, at a tiny scale and with the real peers. Speed is never asserted."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree
from pathlib import Path
from statistics import median

import numpy as np
import pytest

from benchmarks import manual
from benchmarks.cases import comparison, speed
from benchmarks.engines import lineup
from benchmarks.harness import memory, pages, workloads
from benchmarks.harness.case import Plan
from benchmarks.harness.errors import BenchmarkError
from benchmarks.results import PARTS, show

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
TINY = ["--memory", "40", "--rounds", "1", "--passes", "1", "--idle", "0.3"]
TINY_SCALE = ["--deliveries", "500", "--pages", "1024", "--usual", "0.01", "--calls", "20", "--readers", "24"]
# The bytes of a call. Pages fill half of a small memory.
SPACED = {"4KiB-spaced-reads": {"get", "read"}, "4KiB-spaced-writes": {"write"}}
SIZES = {
    **dict.fromkeys(["4KiB", *SPACED], 4096),
    "18.4MiB": 19_289_088,
    "32KiB-pages": 20 << 20,
    "4KiB-pages": 20 << 20,
}
PEERS = {"mooncake", "nixl-tcp", "nixl-host", "nixl-tuned"}
DROP_INS = {f"{kind}-{path}" for kind in ("drop-in", "for-nixl") for path in ("tcp", "tls", "host")}
OURS = {"towline-tcp", "towline-tls", "towline-host", "towline-pool", "towline-ring", *DROP_INS}

FAULTY_ENGINES = """
import os
from benchmarks.engines.towline import Towline

class FlipsOneBit(Towline):
    def calls(self, moves):
        def flip():
            self.memory[moves[-1].destination + moves[-1].size - 1] ^= 1
        return [*super().calls(moves), flip]

class SwapsItems(Towline):
    def calls(self, moves):
        first, second = moves
        return super().calls([first._replace(source=second.source), second._replace(source=first.source)])

class StopsAfterWarmUp(Towline):
    is_warm = False

    def calls(self, moves):
        was_warm, self.is_warm = self.is_warm, True
        return [] if was_warm else super().calls(moves)

    def settle(self):
        pass

class Crashes(Towline):
    def calls(self, moves):
        os._exit(9)

class SkipsAPage(Towline):
    def call_for_pages(self, pages):
        call = super().call_for_pages(pages)
        def skip():
            call()
            self.memory.reshape(-1, pages.size)[pages.destinations[-1]] = 0
        return skip
"""


def benchmark(*arguments, **variables):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *TINY, *TINY_SCALE, "--workloads", *SIZES, *arguments],
        cwd=ROOT,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=280,
    )


def search_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def cells_of_towline_with(keys, **changes):
    ours = lineup.CONTENDERS[0]
    setup = dataclasses.replace(ours.setups[0], **{"options": {"transport": "tcp", "pool": 0}, **changes})
    chosen = [each for each in workloads.WORKLOADS if each.key in keys]
    plan = Plan(chosen, memory=40 << 20, rounds=1, passes=1)
    return speed.measure([dataclasses.replace(ours, setups=(setup,))], plan)["engines"][ours.key]["workloads"]


def failure_of_towline_with(workload="18.4MiB", **changes):
    cell = cells_of_towline_with([workload], **changes)[workload]
    assert cell.keys() == {"error"}
    return cell["error"]


@pytest.fixture
def faulty_engines(tmp_path, monkeypatch):
    (tmp_path / "faulty_engines.py").write_text(FAULTY_ENGINES)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One run of every engine, with its chart beside it."""
    path = tmp_path_factory.mktemp("benchmark") / "run.json"
    run = benchmark("--only", "speed", "footprint", "--save", path, "--chart", path.with_suffix(".svg"))
    assert run.returncode == 0, run.stderr
    assert "Limit, TCP" in run.stdout
    return path


def test_every_engine_gives_checked_results(saved):
    results = json.loads(saved.read_text())
    engines, limits = results["speed"]["engines"], results["speed"]["limits"]
    assert engines.keys() == PEERS | OURS
    assert limits.keys() == {"tcp", "host", "pool"}
    assert not results["speed"]["is_judged"], "a cache can hold a small run"

    for row, record in (engines | limits).items():
        setups = {"read", "write"} if row in PEERS | DROP_INS else {"get"} if row in OURS else set()
        left_out = {each for each in SPACED if not setups & SPACED[each]}
        assert record["workloads"].keys() == SIZES.keys() - left_out
        for workload, figure in record["workloads"].items():
            if row in engines:
                assert figure["rounds"].keys() == setups & SPACED.get(workload, setups)
            samples = [sample for taken in figure["rounds"].values() for sample in taken]
            assert len(samples) == len(figure["rounds"]) * (1 if row in engines else 2)
            for sample in samples:
                assert sample["checked_bytes"] == sample["calls"] * SIZES[workload] > 0
                assert sum(sample["bytes_by_route"].values()) == sample["checked_bytes"] * (row in OURS)
            rate, cost = (min, max) if row in OURS else (max, min)
            assert figure["gb_per_second"] == pytest.approx(
                rate(each["checked_bytes"] / 1e9 / each["seconds"] for each in samples)
            )
            costs = [
                median(each["cpu_seconds"] * 1e9 / each["checked_bytes"] for each in taken)
                for taken in figure["rounds"].values()
            ]
            assert figure["cpu_seconds_per_gb"] == pytest.approx(cost(costs))

    assert results["speed"]["comparisons"].keys() == OURS
    for row, comparisons in results["speed"]["comparisons"].items():
        rivals = ("mooncake", "nixl-tcp") if row.endswith(("tcp", "tls")) else ("nixl-host", "nixl-tuned")
        for workload, compared in comparisons.items():
            ours, *theirs = (engines[each]["workloads"].get(workload) for each in (row, *rivals))
            if not ours:
                continue
            if row in ("towline-tcp", "towline-host"):
                (read,) = engines[row.replace("towline", "drop-in")]["workloads"][workload]["rounds"]["read"]
                times = ours["microseconds_per_call"] / (read["seconds"] * 1e6 / read["calls"])
                assert compared["over_drop_in"] == pytest.approx(times)
            for ratio, name, best in (
                ("ratio", "gb_per_second", max),
                ("cpu_ratio", "cpu_seconds_per_gb", min),
            ):
                assert compared[ratio] == pytest.approx(ours[name] / best(each[name] for each in theirs))

    assert results["footprint"].keys() == {"tcp", "host", "ring"}
    for record in results["footprint"].values():
        assert 0 < record["added_bytes"] < 1 << 30, "a pool of 1 GiB must not be counted"


def test_the_chart_shows_the_figures(saved):
    texts = set(xml.etree.ElementTree.parse(saved.with_suffix(".svg")).getroot().itertext())
    for engine in "towline-tcp", "towline-tls", "towline-host", "mooncake":
        figure = json.loads(saved.read_text())["speed"]["engines"][engine]["workloads"]["4KiB-pages"]
        assert workloads.PAGE_LISTS[1].format(figure["gb_per_second"]) in texts


@pytest.fixture
def checkout(tmp_path):
    """A copy of the manual."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    return tmp_path


def blocks_of(root):
    text = "".join(page.read_text() for page in root.glob("docs/**/*.md"))
    return dict(re.findall(r"^<!-- benchmark: (\S+) -->$(.*?)^<!-- end -->$", text, re.M | re.S))


def as_if_full(run):
    """A tiny run that passes for one of the full size."""
    run = json.loads(json.dumps(run).replace('"is_judged": false', '"is_judged": true'))
    run["plan"]["memory in MiB"] = 1024
    return run


def rewrite_manual(checkout, run):
    """The blocks that have changed."""
    (checkout / "run.json").write_text(json.dumps(run))
    shown = benchmark("--from", checkout / "run.json", "--docs", checkout)
    assert "Traceback" not in shown.stderr
    return dict(blocks_of(checkout).items() - blocks_of(ROOT).items())


@pytest.fixture
def full_run(saved):
    """A small memory cannot hold 256 MiB, so that workload gets the figures of 18.4 MiB."""
    run = as_if_full(json.loads(saved.read_text()))
    found = run["speed"]
    rows = (row["workloads"] for row in (found["engines"] | found["limits"]).values())
    for cells in found["workloads"], *rows, *found["comparisons"].values():
        cells["256MiB"] = cells["18.4MiB"]
    return run


def test_the_manual_has_a_place_for_each_table():
    assert blocks_of(ROOT).keys() >= manual.TABLES.keys() | {"targets", "posting", "launching"}
    assert re.findall(r"^\| `(\w+)` \|", blocks_of(ROOT)["targets"], re.M) == list(PARTS)


def test_the_manual_gets_the_figures_of_the_parts_that_ran(full_run, checkout):
    full_run["speed"]["engines"]["nixl-tuned"]["workloads"]["4KiB-pages"]["gb_per_second"] = 77.7
    full_run["footprint"]["host"]["idle_share"] = 1
    full_run["footprint"]["tcp"]["idle_share"] = full_run["footprint"]["ring"]["idle_share"] = 0
    full_run["footprint"]["tcp"]["added_bytes"] = full_run["footprint"]["ring"]["added_bytes"] = 0
    changed = rewrite_manual(checkout, full_run)
    assert changed.keys() == {"speed", "cpu", "spaced", "drop-in-mooncake", "drop-in-nixl", "targets"}
    assert re.search(r"^\| One host: NIXL \|.* 77.7 GB/s \|$", changed["speed"], re.M)
    assert "77.7 GB/s" in (checkout / "docs/speed.svg").read_text()
    assert re.search(r"^\| `footprint` \|.*\| Missed in 1 of 3 cases \|$", changed["targets"], re.M)
    assert len(set(changed["targets"].splitlines()) - set(blocks_of(ROOT)["targets"].splitlines())) <= 2


def test_an_empty_block_ends_at_its_own_end(tmp_path):
    text = "<!-- benchmark: one -->\n{}<!-- end -->\nProse\n<!-- benchmark: other -->\n<!-- end -->\n"
    page = tmp_path / "docs/page.md"
    page.parent.mkdir()
    page.write_text(text.format(""))
    pages.edit(tmp_path, "one", lambda _: "new\n")
    assert page.read_text() == text.format("new\n")


def test_the_manual_takes_nothing_from_a_small_run(saved, checkout):
    assert rewrite_manual(checkout, json.loads(saved.read_text())) == {}


def test_a_table_with_an_engine_that_failed_stays_as_it_is(full_run, checkout):
    full_run["speed"]["engines"]["towline-tls"] = {"label": "Towline, TLS", "error": "it crashed"}
    full_run["speed"]["comparisons"] = comparison.records(full_run["speed"])
    assert rewrite_manual(checkout, full_run).keys() - {"targets"} == {
        "spaced",
        "drop-in-mooncake",
        "drop-in-nixl",
    }
    assert (checkout / "docs/speed.svg").read_text() == (ROOT / "docs/speed.svg").read_text()


@pytest.mark.parametrize(
    ("ratios", "cell"),
    [((9, 1, 2.4), "2.40 x mooncake (2.5: MISSED)"), ((2.6, 1, 3), "2.60 x mooncake (2.5: met)")],
)
def test_saved_runs_are_judged_by_their_median(saved, tmp_path, ratios, cell):
    run = json.loads(saved.read_text())
    run["speed"]["is_judged"] = True
    paths = [tmp_path / f"{ratio}.json" for ratio in ratios]
    for path, ratio in zip(paths, ratios, strict=True):
        run["speed"]["comparisons"]["towline-tcp"]["18.4MiB"].update(ratio=ratio, fastest_peer="mooncake")
        path.write_text(json.dumps(run))
    shown = benchmark("--markdown", "--from", *paths, PATH=str(tmp_path))
    assert shown.returncode == 0, shown.stderr
    assert f"| {cell} |" in shown.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "cannot read"), ("[]", "not a saved run"), ('{"machine": {}, "plan": {}}', "the runs differ")],
)
def test_runs_that_do_not_belong_together_are_refused(saved, tmp_path, text, message):
    (tmp_path / "other.json").write_text(text)
    shown = benchmark("--from", saved, tmp_path / "other.json")
    assert shown.returncode == 2
    assert message in shown.stderr


def test_the_parts_without_peers_give_results(capsys, checkout):
    parts = "strided", "fanout", "link", "beside", "first", "reread"
    run = benchmark("--json", "--workloads", "18.4MiB", "--only", *parts)
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)

    for path in "tcp", "host":
        strided, fanout, beside = (results[part][path] for part in ("strided", "fanout", "beside"))
        for case in strided["gather"], strided["scatter"]:
            assert case["ratio"] == pytest.approx(case["gb_per_second"] / strided["contiguous_gb_per_second"])
        assert fanout["ratio"] == pytest.approx(fanout["many_gb_per_second"] / fanout["one_gb_per_second"])
        assert beside["p99_microseconds"] >= beside["median_microseconds"]
        assert beside["bulk_gb_per_second"] > 0
        for pool in "small", "large":
            assert results["first"][f"{path}-{pool}"]["cases"].keys() == {"18.4MiB-own", "18.4MiB-pool"}
    for record in results["reread"].values():
        assert record["ratio"] == pytest.approx(record["gb_per_second"] / record["memcpy_gb_per_second"])
    shares = results["link"]["1Gbit"]["workloads"]["18.4MiB"]
    assert max(shares["share"], shares["plain_share"]) < 1.01, "the link must be limited"

    show(results, markdown=True)
    assert capsys.readouterr().out.count("| not judged |") == 4 + 2 + 2 + 2 + 8 + 2
    assert rewrite_manual(checkout, as_if_full(results)).keys() - {"targets"} == {"sharding", "link"}


def test_relays_and_streams_are_measured_with_and_without_tls(checkout):
    run = benchmark("--json", "--only", "relay", "streams")
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)
    for traffic in "tcp", "tls":
        relay, streams = results["relay"][traffic], results["streams"][traffic]
        assert relay["ratio"] == pytest.approx(relay["many_seconds"] / relay["one_seconds"])
        assert 0.9 < relay["copies_entered"] < 4
        assert streams["small_ratio"] == pytest.approx(
            streams["small_chunks_per_second"] / streams["small_keys_per_second"]
        )
    assert rewrite_manual(checkout, as_if_full(results)).keys() - {"targets"} == {"relay", "streams"}


def test_the_scale_part_gives_checked_results(capsys):
    run = benchmark("--json", "--only", "scale")
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)
    assert results.keys() == {"machine", "plan", "backlog", "scatter"}

    assert results["backlog"].keys() == {"tcp", "host"}
    for record in results["backlog"].values():
        few, many = record["few"], record["many"]
        assert (few["deliveries"], many["deliveries"]) == (100, 500)
        assert few["checked_bytes"] > 100 * 4096
        assert many["checked_bytes"] - few["checked_bytes"] == 400 * 4096
        assert record["ratio"] == pytest.approx(many["push_microseconds"] / few["push_microseconds"])
        assert not record["is_judged"], "a small run says nothing about the target"

    assert results["scatter"].keys() == {"tcp-1", "tcp-64", "host-1", "host-64"}
    for record in results["scatter"].values():
        assert record["checked_bytes"] == record["layers"] * record["pages_per_layer"] * 2048 == 1024 * 2048
        assert (
            record["extra_bytes"] == max(record["source_extra_bytes"], record["destination_extra_bytes"]) > 0
        )
        assert not record["is_judged"]

    show(results, markdown=True)
    markdown = capsys.readouterr().out
    assert markdown.count(" us with 500 |") == markdown.count("| 64 x 16 |") == 2


def test_the_frozen_and_growth_parts_give_checked_results(capsys):
    run = benchmark("--json", "--only", "frozen", "growth")
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)

    assert results["frozen"].keys() == {"tcp", "host", "ring"}
    for record in results["frozen"].values():
        healthy, frozen = record["healthy"], record["frozen"]
        assert healthy["calls"] == frozen["calls"] == 20
        assert record["checked_bytes"] > 2 * (128 << 20) + 2 * 20 * 2 * (256 << 10)
        for call, ratio in record["ratios"].items():
            assert ratio == pytest.approx(
                frozen["p99_microseconds"][call] / healthy["p99_microseconds"][call]
            )
        assert not record["is_judged"], "a small run says nothing about the target"

    unit_bytes = {"items": 2 * 4096, "pages": 2048, "peers": 2 << 20}
    assert results["growth"].keys() == {f"{path}-{load}" for path in ("tcp", "host") for load in unit_bytes}
    for record in results["growth"].values():
        few, many = record["few"], record["many"]
        assert many["checked_bytes"] == 10 * few["count"] * unit_bytes[record["load"]]
        assert record["ratios"]["cpu_seconds"] == pytest.approx(many["cpu_seconds"] / few["cpu_seconds"])
        assert not record["is_judged"]

    show(results, markdown=True)
    markdown = capsys.readouterr().out
    assert (markdown.count("| push, 256 KiB |"), markdown.count("| 50 / 500 items |")) == (3, 2)


def test_many_readers_and_the_instructions_of_a_get_are_counted(tmp_path):
    run = benchmark("--json", "--only", "readers", "instructions", "--profiles", tmp_path)
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)

    assert results["readers"].keys() == {"tcp", "host", "ring"}
    for record in results["readers"].values():
        assert (record["few"]["checked_bytes"], record["many"]["checked_bytes"]) == (8 << 20, 24 << 20)
        assert record["many"]["descriptors"] >= record["few"]["descriptors"] + 16
        assert record["few"]["threads"] > 1

    for role in "reader", "source":
        record = results["instructions"][f"host-{role}"]
        assert "PROGRAM TOTALS" in (tmp_path / f"host-{role}.txt").read_text()
        # That figure comes from the dump's `summary`, which can differ from the sum of its lines.
        total = int(re.search(r"(?m)^totals: (\d+)", (tmp_path / f"host-{role}.callgrind").read_text())[1])
        assert record["instructions"] + record["python_instructions"] == pytest.approx(total / 200)
        assert record["instructions"] > 100
    assert results["instructions"]["host-reader"]["python_instructions"] > 100


@pytest.mark.parametrize(
    ("page", "message"), [(3, "wrong bytes arrived in page 3"), (1, "outside the pages")]
)
def test_the_check_of_pages_sees_one_bit(page, message):
    source, destination = memory.ordinary(4 * 2048), memory.ordinary(4 * 2048)
    memory.fill(source)
    sources, destinations = np.array([2, 1]), np.array([0, 3])
    destination.reshape(4, -1)[destinations] = source.reshape(4, -1)[sources]
    assert memory.check_pages(destination, 2048, sources, destinations) == 2 * 2048
    destination.reshape(4, -1)[page, -1] ^= 1
    with pytest.raises(BenchmarkError, match=message):
        memory.check_pages(destination, 2048, sources, destinations)


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        # The timed pass is shifted by a page.
        ("FlipsOneBit", f"wrong bytes arrived, the first at offset {4096 + SIZES['18.4MiB'] - 1}"),
        ("SwapsItems", "wrong bytes arrived"),
        ("StopsAfterWarmUp", "wrong bytes arrived"),
        ("Crashes", "ended with status 9"),
    ],
)
def test_a_faulty_engine_gets_no_figure(engine, message, faulty_engines):
    assert message in failure_of_towline_with(adapter=f"faulty_engines:{engine}")


def test_a_missing_page_gets_no_figure(faulty_engines):
    failure = failure_of_towline_with("4KiB-pages", adapter="faulty_engines:SkipsAPage")
    assert "wrong bytes arrived in page" in failure


def test_a_failure_costs_only_its_own_cell(faulty_engines):
    cells = cells_of_towline_with(["18.4MiB", "4KiB-pages"], adapter="faulty_engines:Crashes")
    assert "ended with status 9" in cells["18.4MiB"]["error"]
    assert cells["4KiB-pages"]["gb_per_second"] > 0


def test_another_route_gets_no_figure():
    assert "bytes moved by {'stream'" in failure_of_towline_with(route="attach or ring")


def test_a_row_for_tls_that_is_plain_gets_no_figure():
    options = {"transport": "tcp", "pool": 0, "token": "secret", "encrypt": False}
    assert "the connection is plain" in failure_of_towline_with(options=options)


def test_a_missing_peer_is_shown_and_fails_the_run(tmp_path):
    (tmp_path / "mooncake.py").touch()  # Hides the real package.
    arguments = [
        "--markdown",
        "--only",
        "speed",
        "--engines",
        "towline-tcp",
        "mooncake",
        "--workloads",
        "18.4MiB",
    ]
    run = benchmark(*arguments, PYTHONPATH=search_path(tmp_path))
    assert run.returncode == 1
    assert "FAILED speed engines mooncake: read: not installed" in run.stderr
    assert "| Mooncake, TCP, tuned | failed |" in run.stdout
    assert "over the best peer" not in run.stdout


def test_nothing_runs_without_a_namespace(tmp_path):
    run = benchmark("--engines", "towline-tcp", PATH=str(tmp_path))
    assert run.returncode == 2
    assert "cannot create a network namespace" in run.stderr
    assert "Round" not in run.stderr


def test_posting_turns_each_page_into_one_read_in_chains():
    build = ROOT / os.environ.get("TOWLINE_BUILD_DIR", "build/dev")
    provider = build / "benchmarks/idle_verbs/libibverbs.so.1"
    command = [sys.executable, "-m", "benchmarks.cases.posting", provider, "--rounds", "1"]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = [line.split(" | ")[3:] for line in printed.splitlines() if line.startswith("| ")][1:]
    assert rows == [["32", "32 |"]] * 2 + [["8", "8 |"]]
