"""Runs models on the CPU with vLLM's official wheel, for greedy sampling on one rank.

It leans on the insides of vLLM 0.36.0. `VLLM_TARGET_DEVICE` overrides it, and so must be unset.
"""


def activate():
    return "vllm_plain_cpu.platform.PlainCpu"
