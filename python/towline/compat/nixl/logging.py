"""The names of `nixl.logging`."""

import logging

__all__ = ["get_logger"]


def get_logger(name: str = "nixl") -> logging.Logger:
    """A logger under "nixl", which shows INFO on the standard error unless the program has set it up."""
    root = logging.getLogger("nixl")
    if not root.hasHandlers():
        root.addHandler(logging.StreamHandler())
        root.setLevel(root.level or logging.INFO)
    return root if name == "nixl" else root.getChild(name.removeprefix("nixl."))
