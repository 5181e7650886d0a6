"""Measures what an idle supervisor costs with its defaults, beside AWS's, on real vLLM."""

import argparse
import time
from contextlib import closing

from bench.contenders import OURS, STANDARD, SUPERVISOR
from bench.report import cost_table
from bench.server import Cost, Server

SETTLE = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="how long to measure each")
    parser.add_argument("--supervisor", default=SUPERVISOR, help="which installation of ours")
    options = parser.parse_args()

    costs: dict[str, Cost] = {}
    for contender in (OURS._replace(command=(options.supervisor, "serve")), STANDARD):
        with closing(Server(contender)) as server:
            server.await_ready()
            time.sleep(SETTLE)
            costs |= server.idle_costs(options.seconds)
    print(cost_table(costs))


if __name__ == "__main__":
    main()
