"""A worker process of any system, as the trial calls it."""

from typing import Any

from benchmarks.harness.child import in_background
from benchmarks.harness.ledger import ledger
from benchmarks.harness.timing import now, peak_memory_mb
from benchmarks.peers.interface import Settings, load


async def start(system: str, dsn: str, settings: Settings) -> float:
    """Returns when it began: after Python's start and the imports, and before the first connection."""
    in_background(load(system).work(dsn, settings))
    return now()


async def reach(count: int) -> float:
    """Waits until `count` handlers have started, and returns when the last of those did."""
    await ledger.reach(count)
    return ledger.starts[count - 1]


async def report() -> dict[str, Any]:
    return {"memory_mb": peak_memory_mb(), "keys": ledger.keys.tolist(), "spans": ledger.spans}
