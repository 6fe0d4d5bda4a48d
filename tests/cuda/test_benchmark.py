"""The GPU benchmark at a tiny scale, and the script that runs it. Speed is never asserted."""

import dataclasses
import os
import pathlib
import subprocess
import sys

import pytest

from benchmarks.cases import gpu
from benchmarks.engines.lineup import GPU_ROWS
from benchmarks.harness.errors import BenchmarkError
from gpu import needs_knobs
from support import MIB, PATIENCE

ROOT = pathlib.Path(__file__).resolve().parents[2]


def run(*command):
    return subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=4 * PATIENCE, check=False
    )


def test_each_of_towlines_rows_has_every_figure():
    done = run(sys.executable, "-m", "benchmarks.cases.gpu", "--memory", "2", "--rounds", "1", "--no-peers")
    assert done.returncode == 0, done.stderr
    header, _, *rows = (line for line in done.stdout.splitlines() if line.startswith("|"))
    assert header == "| An idle GPU | 4 KiB | 51 x 32 KiB | 409 x 4 KiB |"
    assert [(row.count(" us |"), row.count(" GB/s |")) for row in rows] == [(1, 2)] * 7
    assert "times the limit" in done.stdout


@needs_knobs
def test_the_cost_of_a_page_is_measured():
    done = run(sys.executable, "-m", "benchmarks.cases.launching", "--rounds", "1")
    assert (done.returncode, done.stdout.count(" + ")) == (0, 6), done.stderr


def test_the_full_size_has_the_stated_loads():
    labels = [load.label for load in gpu.loads(640 * MIB)]
    assert labels == ["4 KiB", "18.4 MiB", "256 MiB", "16,384 x 32 KiB", "40,960 x 4 KiB"]


def test_another_route_gets_no_figure():
    (setup,) = GPU_ROWS["Towline, TCP"]
    with pytest.raises(BenchmarkError, match="bytes moved by"):
        gpu.measure(dataclasses.replace(setup, route="cuda_ipc"), gpu.Plan(MIB, [0, 0], 1))


def test_without_a_gpu_the_script_says_why(monkeypatch, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # Hides the real one.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    done = run("scripts/test", "gpu", "--no-install", "--version")
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.startswith("Skipped, as there is no CUDA driver")
