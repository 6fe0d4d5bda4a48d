"""Removes each safeguard in turn from a copy of the project, and sees that its tests then fail.

The copy is built once, with the hooks of src/base/safeguard.h turned on. scripts/stress safeguards runs this.
"""

import os
import pathlib
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[2]
DOUBLES = "test_cuda_driver", "idle_verbs"
SIMULATOR = ("build/tests/sim/towline_sim", "20000")


def cpp(pattern):
    return ("build/tests/cpp/towline_tests", f"--gtest_filter={pattern}")


def python(file, selection):
    return ("python", "-m", "pytest", "-xq", "--timeout=90", f"tests/python/{file}.py", "-k", selection)


def cuda(file, selection):
    return ("python", "-m", "pytest", "-xq", "--timeout=20", f"tests/cuda/{file}.py", "-k", selection)


# By the name in its TOWLINE_WITHOUT, the tests that must fail without a safeguard.
SAFEGUARDS = {
    "closing_gate": (SIMULATOR, cpp("Fence.*"), python("test_promises", "AFinalStatus")),
    "waiting_for_writers": (SIMULATOR, cpp("Fence.*")),
    "waiting_for_copy": (SIMULATOR, cpp("EngineTest.*"), python("test_promises", "AFinalStatus")),
    "waiting_for_revocation": (SIMULATOR, cpp("EngineTest.*")),
    "waiting_for_region_users": (
        SIMULATOR,
        cpp("RawTest.*"),
        python("test_mooncake_faults", "UnregisteringFences"),
    ),
    "lease_word_check": (cpp("*Lending.*"),),
    "chunk_answer_check": (cpp("*Lending.*"),),
    "lent_pages_confirmation": (cpp("LentToASocket.*Recalled*"),),
    "empty_fetch_check": (cpp("LentToASocket.*Recalled*"), python("test_strangers", "lends_pages")),
    "slot_of_packed_bytes": (python("test_strangers", "packed_slices"),),
    "padding_with_zeros": (python("test_workers", "padded"),),
    "staging_limit": (cpp("StagingPool.*"), python("test_workers", "staging")),
    "spare_threads": (cpp("Pools.AStuck*"),),
    "probing_on_the_pool": (python("test_workers", "cannot_be_read"),),
    "handing_on_work": (cpp("OneWorker.*Confirmation*"),),
    "keeping_the_route": (cpp("Lending.*KeepsItsRoute*"),),
    "asking_again": (cpp("Chunks.*Dropped*"),),
    "replacing_connections": (python("test_data_connections", "mid_chunk"),),
    "noticing_silent_connections": (python("test_data_connections", "silent"),),
    "passing_late_transfers": (cpp("Chunks.*Deadline*"),),
    "right_of_way": (cpp("Chunks.*Yield*"),),
    "pass_while_reads_fly": (cpp("Verbs.ReportsNothing*"),),
    "waiting_for_queue_pair": (cpp("Verbs.ReportsNothing*"),),
    "lease_word_over_rdma": (cpp("Verbs.ConfirmsTheLease*"),),
    "process_identity_check": (cpp("Lending.*"),),
    "ticket_check": (python("test_strangers", "ticket or connection_reaches"),),
    "ending_gets_with_session": (SIMULATOR, python("test_promises", "dies_while_the_key")),
    "one_order_of_ranks": (SIMULATOR, cpp("EngineTest.*")),
    "dial_pause_for_polls": (cpp("PollingTest.*AbsentPeer*"),),
    "waiting_between_polls": (SIMULATOR, cpp("PollingTest.*NextPoll"), cpp("Paths/Nodes.AReaderThatPolls*")),
    "passing_a_squatter": (python("test_deployments", "takes_the_name"),),
    "retrying_connections": (python("test_data_connections", "for_a_moment"),),
    "window_of_chunks": (python("test_overload", "slow_link"),),
    "heap_reserve": (cpp("*Starved*"), cpp("NoMemory.*Exhausted*"), python("test_guest", "exhausted_heap")),
    "bounded_turns": (cpp("TurnsTest.*"),),
    "region_epoch_check": (python("test_direct_reads", "unregistered"),),
    "direct_read_bounds_check": (python("test_direct_reads", "past_the_end"),),
    "host_binding": (python("test_strangers", "another_host"),),
    "tombstones": (SIMULATOR, cpp("Deliveries.*"), python("test_push", "before_or_after")),
    "comparing_repeats": (cpp("Deliveries.*"), python("test_repeats", "ready_delivery")),
    "keeping_given_up_items": (python("test_giving_up", "cancelled_task"),),
    "keeping_delivery_of_failed_take": (python("test_giving_up", "copies_from_the_pool"),),
    "overlap_check_within_out": (python("test_overlaps", "one_out"),),
    "overlap_check_between_operations": (cpp("Occupancy.*"), python("test_overlaps", "on_offer")),
    "scattered_slots": (cpp("Admission.*"), python("test_pool", "never_full")),
    "ageing_of_slots": (cpp("Admission.*Lapses"), cpp("EngineTest.*InVain*")),
    "holding_room_for_a_large_request": (cpp("Admission.*Starve*"), python("test_pool", "starve")),
    "ties_check": (python("test_overlaps", "source_is_not"),),
    "permit_check": (cpp("Fence.*"), python("test_mooncake_faults", "delivers_late")),
    "permit_alarm": (
        cpp("CopyGuardAlarm.*"),
        python("test_late_bytes", "freezes"),
        python("test_late_bytes", "page_fault"),
    ),
    "permit_keeps_kernel_out": (python("test_late_bytes", "page_fault"),),
    "fault_handlers": (cpp("CopyGuard.*"), python("test_gone_memory", "only_the_transfer")),
    "handlers_stay_first": (python("test_gone_memory", "whenever"),),
    "signal_chain": (python("test_gone_memory", "whenever"),),
    "checksum_of_a_copy": (cpp("CopyGuard.*"), python("test_gone_memory", "only_the_transfer")),
    "connection_outlives_memory": (python("test_gone_memory", "only_the_transfer and tcp"),),
    "waiting_for_lapse": (SIMULATOR, cpp("RawTest.*")),
    "silence_after_a_lost_frame": (cpp("RawTest.NoRenewal*"),),
    "no_renewal_after_revoke": (cpp("RawTest.*"),),
    "targets_clock": (SIMULATOR, cpp("RawTest.*")),
    "exposure_check": (SIMULATOR, cpp("RawTest.*")),
    "fetch_bounds_check": (python("test_strangers", "connection_reaches"),),
    "grant_bounds_check": (cpp("*Lending.AGrantIsChecked*"),),
    "inline_size_check": (python("test_strangers", "outside_the_destination"),),
    "token_proof": (SIMULATOR, python("test_strangers", "token")),
    "encryption": (python("test_encryption", "reads_nothing"), python("test_encryption", "never_lands")),
    "transcript_binding": (python("test_encryption", "turn_it_off"), cpp("Handshake.AProof*")),
    "pre_shared_key_check": (cpp("Tls.ACertificate*"),),
    "closing_after_a_failed_send": (cpp("Connection.NoFrameFollows*"),),
    "acceptors_stranger_check": (
        python("test_who_gets_in", "refused_every_call and anonymous"),
        python("test_who_gets_in", "drop_in"),
    ),
    "dialers_stranger_check": (python("test_who_gets_in", "does_not_call_a_stranger"),),
    "connection_not_listener_check": (python("test_who_gets_in", "does_not_vouch"),),
    "silence_verdict": (SIMULATOR, python("test_promises", "falls_silent")),
    "own_stall_allowance": (SIMULATOR, cpp("EngineTest.*")),
    "drift_allowance": (cpp("RawTest.*"),),
    "single_report": (cpp("Fence.*"),),
    "evicting_damaged_content": (python("test_checksum", "is_evicted and take"),),
    "checksum_comparison": (python("test_checksum", "flips"), python("test_checksum", "damage")),
    "waiting_for_sum": (python("test_checksum", "mid_sum"),),
    "keeping_over_filling_content": (python("test_strangers", "keep_does_not_depend"),),
    "cancel_on_throwing_interrupt": (cpp("Interrupts.*"),),
    "strangers_words_filter": (python("test_monitoring", "strangers_words"),),
    "incarnation_of_a_call": (python("test_nixl_faults", "successor"),),
    "order_of_puts": (python("test_async_sends", "later_one"),),
    "ties_of_a_part": (python("test_parts", "sliced_differently"),),
    "window_of_a_stream": (python("test_streams", "waits_while"),),
    "order_of_writes": (SIMULATOR, python("test_streams", "does_not_pass")),
    "aborting_at_a_gap": (SIMULATOR, python("test_streams", "no_gap")),
    "remembering_aborts": (python("test_streams", "hears_why and after"),),
    "keeping_chunks_for_late_readers": (SIMULATOR, python("test_streams", "however_late")),
    "keeping_chunk_of_failed_read": (SIMULATOR, python("test_streams", "keeps_its_chunk")),
    "weight_of_a_batch": (cpp("Streams.*"),),
    "relaying_up_to_a_gap": (SIMULATOR, cpp("Relay.*")),
    "rewinding_a_relay": (cpp("Relay.*"),),
    "waiting_for_relay_readers": (SIMULATOR, python("test_relays", "frozen_rank")),
    "watching_a_hop": (python("test_relays", "slow_link"),),
    "ring_after_a_fault": (python("test_gone_memory", "only_its_own_process"),),
    "recalling_a_launch": (cuda("test_busy", "recalled"), cuda("test_busy", "behind_the_model")),
    "changing_streams": (cuda("test_busy", "passes_a_hardware_queue"),),
    "staying_in_a_queue": (cuda("test_busy", "keeps_moving"),),
    "waiting_for_a_started_launch": (cuda("test_promises", "follows_every_copy"),),
    "relaxed_capture_mode": (cuda("test_order", "captur"),),
    "no_stray_context": (cuda("test_process", "unused_gpu"),),
    "pinning_aside": (cuda("test_process", "must_not_block"),),
    "mapping_bounds_check": (cpp("CopyPlan.*"),),
    "mapping_read_only": (cuda("test_ipc", "read_only"),),
    "lease_word_of_a_gpu": (cuda("test_promises", "confirmed_after"),),
    "retiring_mappings": (cuda("test_remapping", "unmapped_by_the_reader"),),
    "waiting_for_mappers": (cuda("test_ipc", "unregister_returns"),),
    "buffer_id_check": (cuda("test_remapping", "new_pages"),),
    "watching_buffers": (cuda("test_remapping", "go_back"),),
    "noting_offered_buffers": (cuda("test_remapping", "outlive"),),
    "granting_one_generation": (cuda("test_remapping", "one_buffer_of_several"),),
    "mirroring_own_memory": (cuda("test_remapping", "UnderACopy"),),
    "check_before_a_launch": (cuda("test_remapping", "freed_between"),),
    "check_after_a_write": (cuda("test_remapping", "UnderACopy"),),
    "same_pages_check": (cuda("test_gpudirect", "old_keys"),),
    "renewing_exports": (cuda("test_gpudirect", "new_keys"),),
    "check_after_a_read": (cuda("test_gpudirect", "under_a_read"),),
    "proving_gpudirect": (cuda("test_gpudirect", "proof"),),
    "proving_again": (cuda("test_gpudirect", "had_failed"),),
    "keys_of_one_fabric": (cuda("test_gpudirect", "reset"),),
    "staying_off_the_cpu": (cpp("Topology.*"),),
    "taking_back_a_nic": (cuda("test_gpudirect", "reset"),),
    "closing_verbs_in_a_child": (cuda("test_gpudirect", "forked"),),
    "bytes_of_a_nic": (cpp("Verbs.ANicThatHasItsFill*"),),
    "remembering_a_refused_ring": (cpp("Verbs.NamesTheEnd*"),),
    "remembering_unreachable_memory": (cpp("Verbs.StagesMemory*"),),
}


def build(copy):
    """Changes only what differs, so that a second run builds little."""
    listed = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True)
    texts = {name: (ROOT / name).read_bytes() for name in listed.split("\0") if (ROOT / name).is_file()}
    for file in [*copy.glob("src/**/*.cpp"), *copy.glob("tests/**/*.cpp")]:
        if str(file.relative_to(copy)) not in texts:
            file.unlink()
    for name, text in texts.items():
        (file := copy / name).parent.mkdir(parents=True, exist_ok=True)
        if not file.exists() or file.read_bytes() != text:
            file.write_bytes(text)
    options = ["-DTOWLINE_TESTS=ON", "-DTOWLINE_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    options += ["-DCMAKE_BUILD_TYPE=None", "-DCMAKE_CXX_FLAGS=-O1 -DTOWLINE_REMOVABLE_SAFEGUARDS"]
    for command in (
        ["-B", "build", "-G", "Ninja", "--log-level=WARNING", *options],
        ["--build", "build", "--target", "_core", "towline_tests", "towline_sim", *DOUBLES, "--", "--quiet"],
        ["--install", "build", "--component", "python", "--prefix", "python"],
    ):
        subprocess.run(["cmake", *command], cwd=copy, check=True)


def run(test, copy, removed=""):
    variables = {
        **os.environ,
        "PYTHONPATH": str(copy / "python"),
        "REMOVED_SAFEGUARD": removed,
        "TOWLINE_BUILD_DIR": "build",
    }
    return subprocess.run(
        test, cwd=copy, env=variables, capture_output=True, text=True, errors="replace", timeout=600
    )


def describe(test):
    return "the simulator" if test == SIMULATOR else " ".join(test[-3:]).removeprefix("build/tests/cpp/")


def main(copy, *words):
    copy = pathlib.Path(copy).resolve()
    chosen = [one for one in SAFEGUARDS if not words or any(word in one for word in words)]
    if not chosen:
        sys.exit(f"no safeguard's name has {' or '.join(words)}")
    build(copy)
    for test in dict.fromkeys(test for safeguard in chosen for test in SAFEGUARDS[safeguard]):
        if (whole := run(test, copy)).returncode != 0:
            sys.exit(f"{whole.stdout}{whole.stderr}{describe(test)} fails even with all safeguards")
    missed = 0
    for safeguard in chosen:
        print(safeguard)
        for test in SAFEGUARDS[safeguard]:
            is_missed = run(test, copy, safeguard).returncode == 0
            missed += is_missed
            print("  MISSED by" if is_missed else "  caught by", describe(test), flush=True)
    sys.exit(f"{missed} tests passed without their safeguard" if missed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
