"""The GPU benchmark at a tiny scale, and the script that runs it. Speed is never asserted."""

import os
import pathlib
import subprocess
import sys

import pytest

from benchmarks.cases import gpu
from benchmarks.harness.errors import BenchmarkError
from support import MIB, PATIENCE

ROOT = pathlib.Path(__file__).resolve().parents[2]


def run(*command):
    return subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=4 * PATIENCE, check=False
    )


def test_every_row_has_every_figure():
    done = run(sys.executable, "-m", "benchmarks.cases.gpu", "--memory", "19", "--rounds", "1")
    assert done.returncode == 0, done.stderr
    header, _, *rows = (line for line in done.stdout.splitlines() if line.startswith("|"))
    assert header == "| GPU to GPU | 4 KiB | 18.4 MiB | 486 x 32 KiB | 3,891 x 4 KiB |"
    assert [(row.count(" us |"), row.count(" GB/s |")) for row in rows] == [(1, 3)] * 4


def test_the_full_size_has_the_stated_loads():
    labels = [load.label for load in gpu.loads(640 * MIB)]
    assert labels == ["4 KiB", "18.4 MiB", "256 MiB", "16,384 x 32 KiB", "40,960 x 4 KiB"]


def test_missing_bytes_and_another_route_get_no_figure():
    source, reader = (side({"transport": "tcp"}, MIB, 0) for side in (gpu.Source, gpu.Destination))
    pages = gpu.loads(MIB)[-1]
    source.offer(pages)
    with pytest.raises(BenchmarkError, match="bytes moved by"):
        reader.fetch(source.address, pages, "cuda_ipc")
    assert reader.check(pages) == pages.moves[0].size
    with pytest.raises(BenchmarkError, match="wrong bytes"):
        reader.check(gpu.loads(MIB)[0])


def test_without_a_gpu_the_script_says_why(monkeypatch, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # Hides the real one.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    done = run("scripts/test", "gpu", "--no-install", "--version")
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.startswith("Skipped, as there is no CUDA driver")
