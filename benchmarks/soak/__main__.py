"""python -m benchmarks.soak --minutes 15 --seed 1"""

import argparse
import asyncio

from benchmarks.harness.server import SETTINGS
from benchmarks.soak.chaos import Chaos
from benchmarks.soak.load import Load
from benchmarks.soak.trial import fleet_on, run_trial
from queuety_async.localdb import throwaway


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="of load and faults")
    parser.add_argument("--seed", type=int, default=1, help="fixes the load and the faults' timetable")
    parser.add_argument("--workers", type=int, default=4, choices=range(2, 17), metavar="2..16")
    parser.add_argument("--rate", type=int, default=1200, help="empty jobs a second, beside the mixed load")
    options = parser.parse_args()
    if options.minutes < 0.25:
        parser.error("--minutes must be at least 0.25, for each fault to happen")
    with throwaway(settings=SETTINGS) as server, fleet_on(server.dsn) as fleet:
        load, chaos = Load(options.seed, options.rate), Chaos(options.seed, server, fleet)
        asyncio.run(
            run_trial(server.dsn, fleet, [()] * options.workers, load, chaos.run, options.minutes * 60)
        )


main()
