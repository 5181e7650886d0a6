"""Runs many scenarios, on every core."""

import argparse
import multiprocessing
import sys
import time

from tests.simulation import check as single
from tests.simulation import scenario as single_scenario
from tests.simulation.group import check as group
from tests.simulation.group import scenario as group_scenario

_MOST_REPORTS = 3


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="Begin with this seed.")
    parser.add_argument("--count", type=int, default=10_000, help="Run this many scenarios.")
    parser.add_argument("--seed", type=int, help="Run this one, and print all of a failure.")
    parser.add_argument("--groups", action="store_true", help="Simulate groups of nodes.")
    options = parser.parse_args()
    check = group.check if options.groups else single.check
    draw = group_scenario.draw if options.groups else single_scenario.draw
    if options.seed is not None:
        report = check(draw(options.seed), lines=sys.maxsize)
        print(report or f"Seed {options.seed} passes.")
        return report is not None

    began, seeds = time.monotonic(), range(options.first, options.first + options.count)
    with multiprocessing.Pool() as pool:
        reports = list(filter(None, pool.imap(check, map(draw, seeds), chunksize=20)))
    for number, report in enumerate(reports):
        print(report if number < _MOST_REPORTS else report.partition("\n")[0])
    seconds = time.monotonic() - began
    print(f"{len(seeds) - len(reports)} of {len(seeds)} scenarios passed in {seconds:.0f} s.")
    return bool(reports)


if __name__ == "__main__":
    sys.exit(main())
