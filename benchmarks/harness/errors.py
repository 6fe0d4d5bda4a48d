"""The one error that the benchmark expects."""


class BenchmarkError(Exception):
    """Something could not be measured. The message is written for the report."""
