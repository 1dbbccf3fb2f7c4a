"""The clock, and what is measured with it."""

import asyncio
import math
import time
from collections.abc import Sequence
from pathlib import Path

import asyncpg

# One clock for all the processes of a host, so a handler's start compares with its dispatch.
now = time.monotonic


async def seen(watcher: asyncpg.Connection, query: str, *arguments: object, every: float = 0) -> float:
    """The time at which `query` is first seen to be true.

    Polling takes CPU from what is measured: call this only once the last handler has started.
    """
    while not await watcher.fetchval(query, *arguments):  # noqa: ASYNC110
        await asyncio.sleep(every)
    return now()


def percentile(values: Sequence[float], percent: float) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def peak_memory_mb() -> float:
    """This process's highest resident size. `ru_maxrss` would count its parent's too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
