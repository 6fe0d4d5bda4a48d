"""One adapter for each engine. Only the process that runs an engine imports its adapter."""
