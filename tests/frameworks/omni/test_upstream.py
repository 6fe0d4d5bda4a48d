"""vllm-omni's own tests of its connector over a real engine, from its source distribution."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from harness import HOST, PATIENCE

FILE = "tests/distributed/omni_connectors/test_mooncake_transfer_engine_rdma.py"
# The four that assert that the pool is pinned, or is on a GPU.
NEED_A_GPU = "test_initialization or TestGPUPool"
EXPECTED = {
    "TestBasicConnector": "put_tensor_bytes_object cleanup_releases_buffer pool_exhaustion_and_recovery",
    "TestEndToEnd": "tensor_e2e bytes_e2e object_e2e zero_copy_e2e large_tensor_100mb mixed_types_sequential "
    "concurrent_put auto_cleanup",
    "TestLifecycle": "close_releases_resources context_manager double_close_safe",
    "TestStressCorrectness": "concurrent_put_get_integrity concurrent_put_get_threaded_both_sides "
    "small_tensor_1_element empty_bytes_rejected large_tensor_500mb rapid_alloc_free_cycle",
}


@pytest.mark.slow
def test_the_twenty_engine_tests_pass(tmp_path):
    report = tmp_path / "report.xml"
    # Its own configuration needs plug-ins and models that this file does not.
    options = ["--noconftest", "--override-ini=addopts=", "-p", "omni.unpinned", "-k", f"not ({NEED_A_GPU})"]
    subprocess.run(
        [sys.executable, "-m", "pytest", *options, f"--junit-xml={report}", FILE],
        cwd=os.environ["OMNI_SOURCE"],
        env={**os.environ, "RDMA_TEST_HOST": HOST},
        timeout=PATIENCE,
        check=True,
    )

    # A case that passed has no child, whereas a skipped one has.
    cases = [
        (case.get("classname").rpartition(".")[2], case.get("name"), [child.tag for child in case])
        for case in ElementTree.parse(report).iter("testcase")
    ]
    passed = [(group, f"test_{name}", []) for group, names in EXPECTED.items() for name in names.split()]
    assert len(passed) == 20
    assert sorted(cases) == sorted(passed)
