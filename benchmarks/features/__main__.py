"""`python -m benchmarks.features [CASE ...]` runs the cases named, or all, and prints a table."""

import sys

import uvloop

from benchmarks.features import budgets, growth, width  # noqa: F401
from benchmarks.features.rig import CASES
from benchmarks.harness.output import table
from benchmarks.harness.server import postgres

VERDICTS = {None: "", True: "met", False: "**missed**"}


async def main(dsn: str, names: list[str]) -> None:
    rows = []
    for name in names:
        async for row in CASES[name](dsn):
            rows.append([row.what, row.measured, row.target, VERDICTS[row.is_met]])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print(table(["Case", "Measured", "Target", "Verdict"], rows))


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"There is no case {min(unknown)!r}. The cases are: {', '.join(CASES)}.")
    with postgres({}) as server_dsn:
        uvloop.run(main(server_dsn, sys.argv[1:] or list(CASES)))
