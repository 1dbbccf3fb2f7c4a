"""The demo's app: what a user of Queuety would write. The calls to a model are make-believe."""

import asyncio
import os
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from queuety_async import Allowance, Durable, Queuety, current
from queuety_async.cli.commands.demo.files import Counts, Unreadable, count, list_files
from queuety_async.cli.commands.demo.meter import Meter

CALLS_QUEUE = "calls"
FUNCTIONS_QUEUE = "functions"
GROUP = "readers"
BUDGET = 12
DEAREST = 5
BYTES_PER_UNIT = 12 * 1024
PRICE_PER_UNIT = 100
# Counting words takes no time, so each file is also held for a while, as a call to a model would be.
LONGEST_HOLD = 0.45
ALL_HOLDS = 3.0

ALLOWANCE = 5_000
WORST_REWRITE = 500
USUAL_REWRITE = 320


class File(msgspec.Struct):
    name: str
    cost: int


class Plan(msgspec.Struct):
    files: list[File]
    too_large: list[str]
    is_cut_short: bool

    @property
    def units(self) -> int:
        return sum(file.cost for file in self.files)

    @property
    def hold(self) -> float:
        return min(LONGEST_HOLD, ALL_HOLDS * BUDGET / max(self.units, len(self.files) * 1.5, 1))

    @property
    def calls_at_once(self) -> int:
        """Enough to keep the budget full, but not all of them, so that the function has work left to do."""
        return max(BUDGET, len(self.files) // 10)


class Reading(msgspec.Struct):
    """What is in a file, or else why it can't be read."""

    file: File
    counts: Counts | None = None
    problem: str | None = None


class Functions(msgspec.Struct):
    app: Queuety
    digest: Durable[[str], list[Reading]]
    polish: Durable[[str], str]


def packed(path: Path) -> str:
    """A path as JSON can hold it, even one that is not UTF-8."""
    return quote(os.fsencode(path))


def unpacked(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def build(dsn: str, schema: str, meter: Meter, worker: str) -> Functions:
    app = Queuety(
        dsn,
        schema=schema,
        pool_size=4,
        group_cost_budgets={GROUP: BUDGET},
        allowances={"trial:*": Allowance(ALLOWANCE)},
    )

    @app.job(name="plan", queue=CALLS_QUEUE)
    def make_plan(folder: str) -> Plan:
        listing = list_files(Path(unpacked(folder)))
        files = [
            File(packed(path), min(DEAREST, 1 + size // BYTES_PER_UNIT))
            for path, size in listing.sizes.items()
        ]
        return Plan(files, [packed(path) for path in listing.too_large], listing.is_cut_short)

    @app.job(queue=CALLS_QUEUE, concurrency_group=GROUP, cost_units="{file.cost}")
    async def read(folder: str, file: File, hold: float) -> Reading:
        charge = await current().charge(DEAREST * PRICE_PER_UNIT, labels={"model": "reader"})
        with meter.holding(worker, file.name, file.cost):
            await asyncio.sleep(hold)
            try:
                reading = Reading(
                    file, await asyncio.to_thread(count, Path(unpacked(folder), unpacked(file.name)))
                )
            except Unreadable as error:
                reading = Reading(file, problem=str(error))
        await charge.settle(meter.bill(file.name, file.cost * PRICE_PER_UNIT))
        return reading

    @app.durable(queue=FUNCTIONS_QUEUE)
    async def digest(folder: str) -> list[Reading]:
        plan = await make_plan.options()(folder)
        await current().emit(plan)
        room = asyncio.Semaphore(plan.calls_at_once)

        async def read_in_turn(file: File) -> Reading:
            async with room:
                return await read(folder, file, plan.hold)

        readings = await asyncio.gather(*map(read_in_turn, plan.files))
        await current().wait_for_signal("approval")
        return readings

    @app.job(queue=CALLS_QUEUE)
    async def rewrite(draft: str) -> str:
        charge = await current().charge(WORST_REWRITE, labels={"model": "writer"})
        await asyncio.sleep(0.05)
        await charge.settle(USUAL_REWRITE)
        return draft

    @app.durable(queue=FUNCTIONS_QUEUE)
    async def polish(draft: str) -> str:
        while draft != "perfect":
            draft = await rewrite(draft)
        return draft

    return Functions(app, digest, polish)
