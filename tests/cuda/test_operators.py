"""The commands and the manual, on a machine with a GPU."""

import json
import pathlib
import re

import pytest

import towline
from commands import command


def test_the_doctor_tries_cuda_ipc():
    result = command("doctor", "--json", TOWLINE_DEVICE="cuda")
    (check,) = (check for check in json.loads(result.stdout)["checks"] if check["name"] == "cuda")
    assert (result.returncode, check["state"]) == (0, "ok")
    assert "cuda:0 through CUDA IPC" in check["detail"]


@pytest.mark.parametrize("options", [[], ["--push", "--parallel", "3"]], ids=["get", "push"])
def test_the_bench_moves_gpu_memory(options):
    result = command("bench", "--json", "--device", " CUDA:0", "--size", "5,3MiB", "--time", "50ms", *options)
    found = json.loads(result.stdout)
    assert (result.returncode, found["memory"]) == (0, "gpu"), result.stderr
    assert [(one["route"], one["intact"]) for one in found["results"]] == [("cuda_ipc", True)] * 2


def test_the_bench_names_a_gpu_that_is_not_there():
    result = command("bench", "--device", "cuda:77")
    assert result.returncode == 1
    assert "there is no cuda:77" in result.stderr


def test_the_example_of_the_manual(make_node):
    (code,) = re.findall(
        r"```python\n(.*?)```",
        (pathlib.Path(__file__).parents[2] / "docs/operations/cuda.md").read_text(),
        re.S,
    )
    encoder = make_node()
    encoder.put("image-1", b"embedding")
    names = {"towline": towline, "encoder": encoder.address, "kv_cache": bytearray(4096)}
    # torch cannot use the test driver, and the pool need not be that large.
    exec(code.replace(".torch()", "").replace("2GiB", "2MiB"), names)
    with names.pop("node"):
        embedding = names.pop("embedding")
        assert (embedding.device, bytes(embedding)) == ("cuda:0", b"embedding")
