"""The core's limits that Python must know too, to refuse data before it has unfolded. See docs/limits.md."""

ADDRESSES = 1024
DEPTH = 64
DIMENSIONS = 64
PAGES = 1 << 22
PLAIN_BYTES = 16 << 20
TENSORS = 65536
