"""`python -m benchmarks.features [CASE ...] [POSTGRES_SETTING=VALUE ...]` times the cases, or all."""

import sys

import uvloop

from benchmarks.features import budgets, durable, growth, width, writes  # noqa: F401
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
    chosen = [argument for argument in sys.argv[1:] if "=" not in argument]
    if unknown := set(chosen) - CASES.keys():
        sys.exit(f"There is no case {min(unknown)!r}. The cases are: {', '.join(CASES)}.")
    with postgres(dict(argument.split("=", 1) for argument in sys.argv[1:] if "=" in argument)) as server_dsn:
        uvloop.run(main(server_dsn, chosen or list(CASES)))
