"""Compares a whole page of metrics with what a known load must give."""

import contextlib
import itertools
import math
import re
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

_LABELS = {
    "received_bytes_total": "shm tcp rdma cuda_ipc",
    "sent_bytes_total": "shm tcp rdma",
    "route_received_bytes_total": "inline mapped attach cuda_ipc cuda_staged ring rdma rdma_staged stream",
    "fallback_bytes_total": """tcp_on_one_host tcp_instead_of_rdma extra_host_copy rdma_staged extra_gpu_copy
        gpu_through_host""",
    "errors_total": """Timeout Cancelled Expired NotFound PeerLost PoolFull Refused Unavailable
        InvalidArgument Unfenced Corrupt""",
    "store_reads_total": "found absent",
    "open": "offers leases waiting_readers gets pushes deliveries takes streams",
    "peers": "shm tcp rdma",
    "operation_seconds_count": "get put push take read write",
}
_PLAIN = """relayed_bytes_total bypassed_hops_total cache_hits_total cache_misses_total cache_evictions_total
    rejected_connections_total replaced_connections_total pool_bytes pool_used_bytes pool_largest_gap_bytes
    pool_waiters cache_bytes cache_items registered_bytes staging_bytes
    failed_pushes_total dropped_peers_total"""
# Every series of a node, but for its times. A metric that is missing here fails each comparison.
NODE = dict.fromkeys(
    [*_PLAIN.split(), *(f"{name} {value}" for name, values in _LABELS.items() for value in values.split())], 0
)


def scrape(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics") as page:
        return page.read().decode()


def samples(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def nodes_on(page):
    return {sample.labels["node"] for sample in samples(page) if "node" in sample.labels}


def of_node(page, address):
    """A node's series, by names as in `NODE`. Its times cannot be foretold, but must be consistent."""
    found, buckets = {}, {}
    for name, labels, value, *_ in samples(page):
        if labels.get("node") == address and "le" in labels:
            buckets.setdefault(labels["operation"], []).append((float(labels["le"]), value))
        elif labels.get("node") == address:
            key = " ".join([name.removeprefix("towline_"), *(labels[one] for one in labels if one != "node")])
            assert key not in found
            found[key] = value
    uptime = found.pop("uptime_seconds")
    for operation, rows in buckets.items():
        least = most = 0
        for (low, before), (high, count) in itertools.pairwise([(0, 0), *rows]):
            assert count >= before
            least, most = least + (count - before) * low, most + (count - before) * min(high, uptime)
        assert rows[-1] == (math.inf, found[f"operation_seconds_count {operation}"])
        # No call takes less than 10 ns.
        assert max(least, rows[-1][1] * 1e-8) <= found.pop(f"operation_seconds_sum {operation}") <= most
    return found


def of_connector(page, prefix):
    """The sums over the processes, by the rest of the name."""
    found = {}
    for sample in samples(page):
        if match := re.fullmatch(f"{prefix}(.*?)(_total)?", sample.name):
            found[match[1]] = found.get(match[1], 0) + sample.value
    return found


def with_pool(size, used=0):
    return {"pool_bytes": size, "pool_used_bytes": used, "pool_largest_gap_bytes": size - used}


def received(size, transport, route):
    return {f"received_bytes_total {transport}": size, f"route_received_bytes_total {route}": size}


def calls(**counts):
    return {f"operation_seconds_count {operation}": count for operation, count in counts.items()}


def await_equal(read, expected, patience=10):
    """The other end of a transfer may count it a moment later."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        with contextlib.suppress(KeyError):  # The node is not on the page yet.
            if read() == expected:
                return
        time.sleep(0.02)
    found = read()
    wrong = {
        name: (found.get(name), expected.get(name))
        for name in found.keys() | expected.keys()
        if found.get(name) != expected.get(name)
    }
    assert not wrong, f"(found, expected): {wrong}"
