"""Removes each safeguard in turn from a copy of the project, and sees that its tests then fail.

The copy is built once, with a switch in front of each safeguard. scripts/test-safeguards runs this.
"""

import os
import pathlib
import subprocess
import sys
from dataclasses import dataclass

ROOT = pathlib.Path(__file__).parents[2]
SWITCH = """
#include <cstdlib>
#include <string_view>
inline bool is_removed(std::string_view safeguard) {
  static const char* const removed = std::getenv("REMOVED_SAFEGUARD");
  return removed != nullptr && safeguard == removed;
}
"""
SIMULATOR = ("build/tests/sim/towline_sim", "20000")


def cpp(pattern):
    return ("build/tests/cpp/towline_tests", f"--gtest_filter={pattern}")


def python(file, selection):
    return ("python", "-m", "pytest", "-xq", "--timeout=90", f"tests/python/{file}.py", "-k", selection)


@dataclass(frozen=True)
class Safeguard:
    """`bypass` takes the place of `code` in `file`. In it, @ is the switch and $ is `code`."""

    name: str
    file: str
    code: str
    bypass: str
    tests: tuple

    def switched(self, source):
        assert source.count(self.code) == 1, f"{self.file} must have {self.code!r} once"
        bypass = self.bypass.replace("@", f'is_removed("{self.name}")').replace("$", self.code)
        return source.replace(self.code, bypass)


SAFEGUARDS = [
    Safeguard(
        "fence: a closed gate admits no thread",
        "transport/gate.h",
        "return (state_.fetch_or(kClosed) & ~kClosed) == 0;",
        "if (@ && state_ == 0) return true; $",
        (SIMULATOR, cpp("Fence.*"), python("test_promises", "AFinalStatus")),
    ),
    Safeguard(
        "fence: the gate waits for the threads inside",
        "transport/transfer.h",
        "return gate_.close();",
        "if (gate_.close() || @) return true; return false;",
        (SIMULATOR, cpp("Fence.*")),
    ),
    Safeguard(
        "fence: a failed get waits for its copy",
        "protocol/pulls.cpp",
        "pull.stage != Stage::kCopying",
        "$ || @",
        (SIMULATOR, cpp("EngineTest.*"), python("test_promises", "AFinalStatus")),
    ),
    Safeguard(
        "fence: a put waits for its recalls",
        "protocol/offers.cpp",
        "context_.emit(Recall{claim, was_consumed});",
        "if (@) { erase(claim); --item.recalls; return; } $",
        (SIMULATOR, cpp("EngineTest.*")),
    ),
    Safeguard(
        "fence: unregistering waits for the region's users",
        "protocol/regions.cpp",
        "if (gap(user, range) != nullptr)",
        "$ if (!@)",
        (SIMULATOR, cpp("RawTest.*"), python("test_mooncake_faults", "UnregisteringFences")),
    ),
    Safeguard(
        "lease confirmation: of lent pages",
        "transport/shm/neighbour.cpp",
        "!still_holds(board, lease)",
        "$ && !@",
        (cpp("*Lending.*"),),
    ),
    Safeguard(
        "lease confirmation: of each chunk on a lane",
        "transport/lane.h",
        "inline bool accept(Transfer& transfer, wire::Answer answer) {",
        "$ if (@) answer = wire::Answer::kHeld;",
        (cpp("*Lending.*"),),
    ),
    Safeguard(
        "lease confirmation: of pages lent to a socket",
        "transport/transfer.h",
        "return has_lent_pages_;",
        "if (@) return false; $",
        (cpp("LentToASocket.*Recalled*"),),
    ),
    Safeguard(
        "lease confirmation: an empty fetch asks the gate",
        "transport/tcp/stream_carrier.cpp",
        "source.gate.is_closed()",
        "($ && !@)",
        (cpp("LentToASocket.*Recalled*"), python("test_strangers", "lends_pages")),
    ),
    Safeguard(
        "lease confirmation: not needed for packed bytes, which keep their slot",
        "transport/tcp/stream_carrier.cpp",
        "fetch.slot * kChunkBytes",
        "(@ ? 0 : $)",
        (python("test_strangers", "packed_slices"),),
    ),
    Safeguard(
        "incarnations: attach reads only the process that granted",
        "transport/shm/neighbour.cpp",
        "found != incarnation",
        "$ && !@",
        (cpp("Lending.*"),),
    ),
    Safeguard(
        "incarnations: a lane needs its own session's ticket",
        "node/network_setup.cpp",
        "session.ticket == guest.hello.ticket",
        "($ || @)",
        (python("test_strangers", "ticket or lane_reaches"),),
    ),
    Safeguard(
        "incarnations: a lost session ends its gets",
        "protocol/engine_network.cpp",
        "if (pulls_.contains(op)) pulls_.fail(op, why);",
        "if (!@) $",
        (SIMULATOR, python("test_promises", "dies_while_the_key")),
    ),
    Safeguard(
        "incarnations: all senders ask ranks in one order",
        "protocol/pushes.cpp",
        "std::ranges::sort(push.ranks,",
        "if (!@) $",
        (SIMULATOR, cpp("EngineTest.*")),
    ),
    Safeguard(
        "tombstones",
        "protocol/deliveries.cpp",
        "tombstones_.put(",
        "if (!@) $",
        (SIMULATOR, cpp("Deliveries.*"), python("test_push", "before_or_after")),
    ),
    Safeguard(
        "a repeated push is compared",
        "protocol/repeats.h",
        "return content.empty() &&",
        "if (@) return false; $",
        (cpp("Deliveries.*"), python("test_repeats", "ready_delivery")),
    ),
    Safeguard(
        "an item that its caller gave up is kept",
        "node/operation.cpp",
        "!result_.receipt",
        "$ || @",
        (python("test_giving_up", "cancelled_task"),),
    ),
    Safeguard(
        "a delivery outlasts the take that was copying it",
        "node/actions.cpp",
        "action.outcome && entry.handed",
        "$ && !@",
        (python("test_giving_up", "copies_from_the_pool"),),
    ),
    Safeguard(
        "overlaps: between the tensors of one out",
        "memory/destination.cpp",
        "out.size() > 1",
        "$ && !@",
        (python("test_overlaps", "one_out"),),
    ),
    Safeguard(
        "overlaps: between operations",
        "memory/occupancy.cpp",
        "access.layout.size() == 0",
        "$ || @",
        (cpp("Occupancy.*"), python("test_overlaps", "on_offer")),
    ),
    Safeguard(
        "overlaps: what is tied in out is tied at the source",
        "memory/manifest.cpp",
        "out.ties.empty()",
        "$ || @",
        (python("test_overlaps", "source_is_not"),),
    ),
    Safeguard(
        "write permits: the target checks before each chunk",
        "transport/permit.h",
        "Clock::now() < until_.load()",
        "$ || @",
        (cpp("Fence.*"), python("test_mooncake_faults", "delivers_late")),
    ),
    Safeguard(
        "write permits: the writer waits for the lapse",
        "protocol/writes.cpp",
        "targets_.at(write.session).lapses + kGrace",
        "@ ? context_.now : $",
        (SIMULATOR, cpp("RawTest.*")),
    ),
    Safeguard(
        "write permits: they run on the target's clock",
        "protocol/writes.cpp",
        "target.clock.at_least(target.lapses)",
        "@ ? to_wire(target.lapses) : $",
        (SIMULATOR, cpp("RawTest.*")),
    ),
    Safeguard(
        "bounds checks: pieces lie in exposed memory",
        "protocol/regions.cpp",
        "if (const Range* outside = ",
        "if (!@) $",
        (SIMULATOR, cpp("RawTest.*")),
    ),
    Safeguard(
        "bounds checks: a fetch lies in its lease",
        "transport/lane_server.cpp",
        "Range{0, found->second->source->size()}.contains(chunk)",
        "($ || @)",
        (python("test_strangers", "lane_reaches"),),
    ),
    Safeguard(
        "bounds checks: a grant lies in the pool",
        "transport/shm/neighbour.cpp",
        "source.lies_within({0, pool_->size()})",
        "($ || @)",
        (cpp("*Lending.AGrantIsChecked*"),),
    ),
    Safeguard(
        "bounds checks: an inline payload fits its destination",
        "node/actions.cpp",
        "grant.payload.size() != entry.bytes",
        "($ && !@)",
        (python("test_strangers", "outside_the_destination"),),
    ),
    Safeguard(
        "the proof of the token",
        "base/crypto.cpp",
        "return left.size() == right.size()",
        "if (@) return true; $",
        (SIMULATOR, python("test_strangers", "token")),
    ),
    Safeguard(
        "the acceptor's check of a peer's user and host",
        "node/doorman.cpp",
        "if (!why.empty()) protocol::refuse_stranger(why);",
        "if (!@) { $ }",
        (
            python("test_who_gets_in", "refused_every_call and anonymous"),
            python("test_who_gets_in", "drop_in"),
        ),
    ),
    Safeguard(
        "the dialer's check of a peer's user and host",
        "node/greeting.cpp",
        "if (!why.empty() && !hello_.inspects) protocol::refuse_stranger(why);",
        "if (!@) { $ }",
        (python("test_who_gets_in", "does_not_call_a_stranger"),),
    ),
    Safeguard(
        "the check that the kernel has found a connection, and no listener",
        "base/credentials.cpp",
        "if (is_here && is_held)",
        "if (@ ? answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY : is_here && is_held)",
        (python("test_who_gets_in", "does_not_vouch"),),
    ),
    Safeguard(
        "the heartbeats' verdict on a silent peer",
        "protocol/sessions.cpp",
        "if (context_.now - session.heard >= timeout_)",
        "if (@) session.heard = context_.now; $",
        (SIMULATOR, python("test_promises", "falls_silent")),
    ),
    Safeguard(
        "the heartbeats' allowance for a node's own stall",
        "protocol/sessions.cpp",
        "&& !session.excused",
        "$ && !@",
        (SIMULATOR, cpp("EngineTest.*")),
    ),
    Safeguard(
        "write permits: they allow for drift",
        "protocol/peer_clock.h",
        "passed - passed / kDrift",
        "@ ? passed : $",
        (cpp("RawTest.*"),),
    ),
    Safeguard(
        "fence: a transfer reports once",
        "transport/transfer.cpp",
        "std::exchange(reported_, true)",
        "$ && !@",
        (cpp("Fence.*"),),
    ),
    Safeguard(
        "checksums: damaged content is evicted",
        "protocol/shelf.cpp",
        "void Shelf::distrust(OpId op) {",
        "$ if (@) return;",
        (python("test_checksum", "is_evicted and take"),),
    ),
    Safeguard(
        "checksums",
        "memory/checksum.cpp",
        "at_source == at_destination",
        "$ || @",
        (python("test_checksum", "flips"), python("test_checksum", "damage")),
    ),
    Safeguard(
        "checksums: a recall waits for the sum",
        "node/runtime.h",
        "return !transfer || transfer->stop();",
        "if (@) return true; $",
        (python("test_checksum", "mid_sum"),),
    ),
    Safeguard(
        "kept content does not rest on a push that may fail",
        "protocol/shelf.cpp",
        "// A push of it may yet fail.",
        "if (@ && by_content_.contains(content)) return; $",
        (python("test_strangers", "keep_does_not_depend"),),
    ),
    Safeguard(
        "an interrupt that throws ends its operation",
        "node/staging.cpp",
        "op.cancel();  // The interrupt has thrown",
        "if (!@) $",
        (cpp("Interrupts.*"),),
    ),
    Safeguard(
        "a stranger's words stay out of the log",
        "node/doorman.cpp",
        "wire::Message message = wire::decode(frame);",
        "if (@) return expect<Expected>(frame); $",
        (python("test_monitoring", "strangers_words"),),
    ),
]


def build(copy):
    """Changes only what differs, so that a second run builds little."""
    listed = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True)
    texts = {name: (ROOT / name).read_bytes() for name in listed.split("\0") if (ROOT / name).is_file()}
    texts["switch.h"] = SWITCH.encode()
    for safeguard in SAFEGUARDS:
        name = f"src/{safeguard.file}"
        texts[name] = safeguard.switched(texts[name].decode()).encode()
    for name, text in texts.items():
        (file := copy / name).parent.mkdir(parents=True, exist_ok=True)
        if not file.exists() or file.read_bytes() != text:
            file.write_bytes(text)
    options = ["-DTOWLINE_TESTS=ON", "-DTOWLINE_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    options += ["-DCMAKE_BUILD_TYPE=None", f"-DCMAKE_CXX_FLAGS=-O1 -w -include {copy}/switch.h"]
    for command in (
        ["-B", "build", "-G", "Ninja", "--log-level=WARNING", *options],
        ["--build", "build", "--target", "_core", "towline_tests", "towline_sim", "--", "--quiet"],
        ["--install", "build", "--component", "python", "--prefix", "python"],
    ):
        subprocess.run(["cmake", *command], cwd=copy, check=True)


def run(test, copy, removed=""):
    variables = {**os.environ, "PYTHONPATH": str(copy / "python"), "REMOVED_SAFEGUARD": removed}
    return subprocess.run(
        test, cwd=copy, env=variables, capture_output=True, text=True, errors="replace", timeout=600
    )


def describe(test):
    return "the simulator" if test == SIMULATOR else " ".join(test[-3:]).removeprefix("build/tests/cpp/")


def main(copy, *words):
    copy = pathlib.Path(copy).resolve()
    chosen = [one for one in SAFEGUARDS if all(word in one.name for word in words)]
    if not chosen:
        sys.exit(f"no safeguard's name has {' '.join(words)!r}")
    build(copy)
    for test in dict.fromkeys(test for safeguard in chosen for test in safeguard.tests):
        if (whole := run(test, copy)).returncode != 0:
            sys.exit(f"{whole.stdout}{whole.stderr}{describe(test)} fails even with all safeguards")
    missed = 0
    for safeguard in chosen:
        print(safeguard.name)
        for test in safeguard.tests:
            is_missed = run(test, copy, safeguard.name).returncode == 0
            missed += is_missed
            print("  MISSED by" if is_missed else "  caught by", describe(test), flush=True)
    sys.exit(f"{missed} tests passed without their safeguard" if missed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
