"""The command line of a check that serves a model."""

import argparse
import http.client
import pathlib
import sys

from serving.server import Fleet


def judge(check, description):
    """Runs `check(fleet, model, source)`, which tells whether all is well, and exits."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("source", type=pathlib.Path, help="vLLM's unpacked source distribution")
    parser.add_argument("logs", type=pathlib.Path)
    arguments = parser.parse_args()

    print(f"Starting instances of {arguments.model}, which log to {arguments.logs}...", flush=True)
    try:
        with Fleet(arguments.logs) as fleet:
            passed = check(fleet, arguments.model, arguments.source)
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"FAIL: {error}")
    print("PASS" if passed else "FAIL")
    sys.exit(not passed)
