"""The command line of a check that serves a model."""

import argparse
import collections
import http.client
import pathlib
import sys

from prometheus_client.parser import text_string_to_metric_families

from harness import scrape
from serving.server import Fleet

_INPUTS = {"model": {}, "source": {"type": pathlib.Path, "help": "vLLM's unpacked source distribution"}}


def took_route(metrics_port, expected):
    """Prints how the bytes came to a process, and tells whether all came by the `expected` routes."""
    routes = collections.Counter()
    for family in text_string_to_metric_families(scrape(metrics_port)):
        for sample in family.samples:
            if sample.name == "towline_route_received_bytes_total" and sample.value:
                routes[sample.labels["route"]] += int(sample.value)
    print(f"Bytes received, by route: {dict(routes)}; expected only {' or '.join(sorted(expected))}")
    return bool(routes) and routes.keys() <= expected


def judge(check, description, names, inputs=tuple(_INPUTS)):
    """Runs `check(fleet, *inputs, chosen_names)`, which tells whether all is well, and exits."""
    parser = argparse.ArgumentParser(description=description)
    for name in inputs:
        parser.add_argument(name, **_INPUTS[name])
    parser.add_argument("logs", type=pathlib.Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(names)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"{', '.join(sorted(unknown))} is not among {', '.join(names)}")

    print(f"Starting instances, which log to {arguments.logs}...", flush=True)
    try:
        with Fleet(arguments.logs) as fleet:
            passed = check(fleet, *map(vars(arguments).get, inputs), arguments.names or list(names))
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"FAIL: {error}")
    print("PASS" if passed else "FAIL")
    sys.exit(not passed)
