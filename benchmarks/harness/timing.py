"""The clock, and what is measured with it."""

import asyncio
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import asyncpg

# One clock for all the processes of a host, so a handler's start compares with its dispatch.
now = time.monotonic


class Sighting(NamedTuple):
    """A query reads the database as of its start, so for a slow one `asked` is the truer time."""

    asked: float
    answered: float


async def seen(watcher: asyncpg.Connection, query: str, *arguments: object, every: float = 0) -> Sighting:
    """Polls until `query` is true.

    That takes CPU from what is measured: call it only once the last handler has started.
    """
    while True:
        asked = now()
        if await watcher.fetchval(query, *arguments):
            return Sighting(asked, now())
        await asyncio.sleep(every)


def percentile(values: Sequence[float], percent: float) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def peak_memory_mb() -> float:
    """This process's highest resident size. `ru_maxrss` would count its parent's too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
