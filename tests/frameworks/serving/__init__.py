"""Real `vllm serve` processes on the CPU, for the scripts that serve a model."""
