"""Measures Towline beside Mooncake and NIXL. docs/internals/benchmark.md gives the method."""

import sys
from pathlib import Path

# The processes and the CUDA calls are those of the tests.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
