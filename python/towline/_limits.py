"""The limits by which Python refuses data before it has unfolded. See docs/reference/limits.md."""

from towline import _core

ADDRESSES = _core.MAX_ADDRESSES
DEPTH = 64
DIMENSIONS = _core.MAX_DIMENSIONS
PAGES = _core.MAX_PAGES
PLAIN_BYTES = 16 << 20
TENSORS = _core.MAX_TENSORS
