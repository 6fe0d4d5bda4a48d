import os
import pathlib
import subprocess
import sys

import pytest

from support import in_namespace

HERE = pathlib.Path(__file__).parent


@pytest.mark.slow
def test_the_suite_and_its_own_tests_pass_on_mooncake():
    files = HERE / "test_suite.py", HERE / "test_mooncake.py"
    done = subprocess.run(
        [*in_namespace(), sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *files],
        cwd=HERE.parents[2],
        env={**os.environ, "STORE_TESTS_IN_NAMESPACE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
