"""What all cases share: processes, memory, workloads and records."""
