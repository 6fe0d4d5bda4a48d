"""Kills, freezes, partitions, resets, loss and delay under mixed load, in network namespaces.

Every byte is checked, memory is reused right after each final status, and the nodes that are never killed
must stay flat. A seed repeats the choices, but not the timing.
"""

import argparse
import math
import os
import pathlib
import random
import sys
import tempfile
import threading
import time
import traceback

from audit import Auditor
from cluster import PLAYERS, Cluster
from faults import NETWORK_FAULTS, PROCESS_FAULTS, Saboteur
from hosts import Site
from ledger import Ledger
from load import Player
from worker import ENVIRONMENT

_LONGEST_ROUND = 180
# On a busy machine less happens in the same time, so the run may take this many more rounds.
_SPARE_ROUNDS = 8


def play_round(actors, ledger, seconds):
    stop = threading.Event()

    def play(actor):
        try:
            actor.play(stop)
        except Exception:
            ledger.violate(traceback.format_exc())

    threads = [threading.Thread(target=play, args=(actor,), daemon=True) for actor in actors]
    for thread in threads:
        thread.start()
    try:
        ledger.failed.wait(seconds)
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def run(cluster, ledger, minutes, seed):
    players = [Player(number, cluster, ledger, seed) for number in range(PLAYERS)]
    saboteurs = [
        Saboteur(kinds, cluster, players, ledger, seed) for kinds in (PROCESS_FAULTS, NETWORK_FAULTS)
    ]
    auditor = Auditor(cluster, players, ledger)
    rounds = max(math.ceil(60 * minutes / _LONGEST_ROUND), 2)
    began = time.monotonic()
    for number in range(1, rounds + _SPARE_ROUNDS + 1):
        play_round(players + saboteurs, ledger, 60 * minutes / rounds)
        if ledger.violations:
            return
        lines = auditor.audit()
        print(f"Round {number}, at {time.monotonic() - began:.0f} s", *lines, sep="\n  ", flush=True)
        if ledger.violations or (number >= rounds and not ledger.lacks(minutes)):
            return
        auditor.resume()
    ledger.violate(f"too little happened: {', '.join(ledger.lacks(minutes))}")


def main():
    parser = argparse.ArgumentParser(prog="scripts/stress chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="how long the load runs (default: 30)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="(default: a random one)")
    parser.add_argument("--plain", action="store_true", help="set encrypt=False (default: TLS between hosts)")
    options = parser.parse_args()
    if not 0 < options.minutes < math.inf:
        parser.error("--minutes must be more than 0")
    traffic = "plain TCP" if options.plain else "TLS"
    print(f"{options.minutes:g} minutes of {traffic} with seed {options.seed}", flush=True)

    os.environ.update(ENVIRONMENT)
    ledger = Ledger()
    with tempfile.TemporaryDirectory() as folder, Site() as site:
        run(Cluster(site, pathlib.Path(folder), options.plain), ledger, options.minutes, options.seed)
    print()
    ledger.report()
    print("", *(f"FAILED: {violation}" for violation in ledger.violations), sep="\n")
    if ledger.violations:
        sys.exit(1)
    print("The promise held.")


if __name__ == "__main__":
    main()
