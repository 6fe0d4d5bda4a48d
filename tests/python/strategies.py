"""The settings of all property tests: the same examples on every run."""

from hypothesis import HealthCheck, settings

examples = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
