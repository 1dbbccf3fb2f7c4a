"""Times Queuety's features against each other, on a throwaway PostgreSQL with durability on."""

import argparse
import sys

import uvloop

from benchmarks.features import budgets, cliffs, durable, fairness, growth, keys, metered, scaling, width  # noqa: F401
from benchmarks.features.rig import CASES
from benchmarks.harness.output import table
from benchmarks.harness.server import SET_UPS, add_server_options, postgres

VERDICTS = {None: "", True: "met", False: "**missed**"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all, or some of: {', '.join(CASES)}")
    add_server_options(parser)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}; choose from {', '.join(CASES)}")
    return options


async def run_cases(dsn: str, names: list[str]) -> None:
    rows = []
    for name in names:
        async for row in CASES[name](dsn):
            rows.append([row.what, row.measured, row.target, VERDICTS[row.is_met]])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print(table(["Case", "Measured", "Target", "Verdict"], rows))


def main() -> None:
    options = parse_options()
    print(f"Set-up: {options.set_up}, which is {SET_UPS[options.set_up]}\n", flush=True)
    with postgres({"max_connections": "600"} | dict(options.postgres), options.set_up) as dsn:
        uvloop.run(run_cases(dsn, options.cases or list(CASES)))


if __name__ == "__main__":
    main()
