"""Runs vllm-omni's own model runners on the CPU, for dense models on one rank, with nothing compiled.

It leans on the insides of vllm-omni 0.30.0 and vLLM 0.30.0, and needs `VLLM_TARGET_DEVICE=cpu`.
"""


def activate():
    return "omni_plain_cpu.platform.PlainCpu"
