"""python -m benchmarks.soak --minutes 15 --seed 1"""

import argparse
import asyncio

from benchmarks.soak.chaos import Chaos
from benchmarks.soak.cluster import cluster
from benchmarks.soak.load import Load
from benchmarks.soak.trial import fleet_on, run_trial


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="of load and faults")
    parser.add_argument("--seed", type=int, default=1, help="fixes the load and the faults' timetable")
    parser.add_argument("--workers", type=int, default=4, choices=range(2, 17), metavar="2..16")
    parser.add_argument("--rate", type=int, default=1200, help="empty jobs a second, beside the mixed load")
    parser.add_argument("--load", type=float, default=1, help="scales all of the load: 0.2 is a fifth")
    options = parser.parse_args()
    if options.minutes < 0.5:
        parser.error("--minutes must be at least 0.5, for each fault to happen")
    if not options.load > 0:
        parser.error("--load must be more than 0")
    with cluster() as servers, fleet_on(servers.dsn) as fleet:
        asyncio.run(servers.set_up(processes=options.workers + 1))
        load = Load(options.seed, options.rate, options.load, servers.timeline)
        faults, prefixes = Chaos(options.seed, servers, fleet).run, [()] * options.workers
        asyncio.run(
            run_trial(servers.dsn, servers.admin_dsn, fleet, prefixes, load, faults, options.minutes * 60)
        )


main()
