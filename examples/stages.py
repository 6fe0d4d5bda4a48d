"""What the Python examples share: starting the other stages, and checking what they produced."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def new_process() -> ProcessPoolExecutor:
    """One fresh interpreter that runs the calls submitted to it, and ends if this process dies."""
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, mp_context=spawn, initializer=_end_with_parent)


def in_new_process(stage: Callable[..., _Result], *arguments: object) -> _Result:
    """Runs `stage` in a fresh interpreter, which knows only `arguments`. Raises if it fails or dies."""
    with new_process() as executor:
        return executor.submit(stage, *arguments).result()


def _end_with_parent() -> None:
    """An executor's worker would otherwise wait for ever for work from a parent that was killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def print_transfer(stats: dict[str, Any]) -> None:
    for address, peer in stats["peers"].items():
        print(f"path: {peer['transport']} from {address} ({peer['reason']})")
    print(f"bytes moved: {sum(stats['bytes_received'].values())}", flush=True)


def compare(text: str, tokens: list[int], expected: list[int]) -> None:
    """Ends the program with an error unless two processes gave the tokens that one gives."""
    print(f"\ntext: {text!r}\ntwo processes: {tokens}\none process:   {expected}")
    if tokens != expected:
        sys.exit("The tokens differ.")
