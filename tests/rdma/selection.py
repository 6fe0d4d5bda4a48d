"""A pytest plugin that chooses what runs in the guest: by default, what fits in five minutes."""

import re

# Patterns for the tests' ids. Those of the conformance suite name their path after the bracket.
QUICK = [
    r"tests/rdma/",
    r"test_(promises|push_faults|mooncake_faults|data|pages)\.py.*\[rdma",
    r"test_one_address_reaches_every_rank\[rdma-False",
    r"test_damage_in_the_senders_pool\[rdma-3",
    r"test_chunks_of_all_sizes_arrive_in_order\[rdma-False-False",
    r"test_the_bytes_enter_a_host_once\[rdma-cache",
    r"test_a_write_and_a_read_are_exact\[rdma",
    r"(a_cancel_that_the_source_never_hears|withdrawn_and_overwritten|no_byte_lands_after_a_take).*\[staged",
    r"test_bytes_take_the_promised_route\[staged-False-9",
]
# These mostly wait or start processes, or repeat a quicker case.
BUT_NOT = [
    r"test_lost_producers_give_their_space_back",
    r"test_exit_with_a_daemon_thread",
    r"test_a_frozen_peer_and_a_silent_connection",
    r"test_a_pending_write_never_reaches_a_restarted_peer\[rdma-4096",
    r"test_on_a_frozen_peer_that_resumes.*-4096",
    r"test_a_peer_on_another_network",
    r"test_the_other_finishes_and_it_is_used_again\[address",
    r"test_pools_and_scattered_pages\[(True-False|False-True)",
    r"test_no_byte_of_a_cancelled_push_lands\[sender",
    r"test_no_byte_lands_after_a_node_is_gone\[kill",
    r"test_gpu_memory.*(lands_after_a_cancel|without_a_gpu)\[staged",
    r"test_peers_that_are_gone_leave_nothing_in_the_device\[direct",
    r"test_after_a_cancel_that_the_source_never_hears\[staged-pool",
]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run all that concerns RDMA")


def pytest_collection_modifyitems(config, items):
    wanted = concerns_rdma if config.getoption("all") else is_quick
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def concerns_rdma(item):
    return "path" in item.fixturenames


def is_quick(item):
    def matches(patterns):
        return any(re.search(pattern, item.nodeid) for pattern in patterns)

    is_heavy = "torch" in item.fixturenames or hasattr(item.obj, "hypothesis")
    return concerns_rdma(item) and matches(QUICK) and not matches(BUT_NOT) and not is_heavy
