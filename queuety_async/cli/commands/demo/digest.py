"""The demo's app: what a user of Queuety would write."""

import asyncio
import os
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from queuety_async import Queuety, State, Workflow
from queuety_async.cli.commands.demo.files import MOST_FILES, count, list_files
from queuety_async.cli.commands.demo.meter import Meter

GROUP = "readers"
BUDGET = 12
DEAREST = 5
BYTES_PER_UNIT = 12 * 1024
# Counting words takes no time, so each file is also held for a while, as a call to a model would be.
LONGEST_HOLD = 0.45
ALL_HOLDS = 3.0


class File(msgspec.Struct):
    name: str
    cost: int


def packed(path: Path) -> str:
    """A path as JSON can hold it, even one that is not UTF-8."""
    return quote(os.fsencode(path))


def unpacked(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def build(dsn: str, schema: str, meter: Meter, worker: str) -> tuple[Queuety, Workflow]:
    app = Queuety(dsn, schema=schema, pool_size=4, group_cost_budgets={GROUP: BUDGET})

    @app.step
    def plan(state: State) -> State:
        listing = list_files(Path(unpacked(state["folder"])))
        files = [
            File(packed(path), min(DEAREST, 1 + size // BYTES_PER_UNIT))
            for path, size in listing.sizes.items()
        ]
        units = sum(file.cost for file in files)
        return {
            "files": files,
            "units": units,
            "hold": min(LONGEST_HOLD, ALL_HOLDS * BUDGET / max(units, len(files) * 1.5, 1)),
            "too_large": [packed(path) for path in listing.too_large],
            "is_cut_short": listing.is_cut_short,
        }

    @app.step(concurrency_group=GROUP, cost_units="{item.cost}")
    async def read(state: State, item: File) -> State:
        with meter.holding(worker, item.name, item.cost):
            counts = await asyncio.to_thread(count, Path(unpacked(state["folder"]), unpacked(item.name)))
            await asyncio.sleep(state["hold"])
        return msgspec.structs.asdict(counts)

    @app.step
    async def gather(state: State, aggregate: State) -> State:
        return {
            "digests": [branch["item"] | branch["output"] for branch in aggregate["results"]],
            "unreadable": {branch["item"]["name"]: branch["error"] for branch in aggregate["failures"]},
        }

    @app.step
    async def publish(state: State) -> State:
        digests = state["digests"]
        return {
            "lines": sum(digest["lines"] for digest in digests),
            "words": sum(digest["words"] for digest in digests),
            "longest": sorted(digests, key=lambda digest: -digest["words"])[:8],
        }

    digest = (
        app.workflow("digest")
        .version("digest.v1")
        .max_transitions(10)
        .max_for_each_items(MOST_FILES)
        .max_cost_units(20_000)
        .then(plan)
        .for_each("files", read, mode="settled", reducer=gather)
        .wait_for_signal("approval", "approval")
        .then(publish)
    )
    return app, digest
