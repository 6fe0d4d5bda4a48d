"""Measures Towline beside Mooncake and NIXL. docs/performance.md gives the method."""
