"""What the handlers of one worker process did, and the check that each piece of work ran once.

Pieces of work are keyed 0, 1, 2 and so on. Arrays keep the ledger out of the memory figures.
"""

import asyncio
from array import array
from collections import Counter
from collections.abc import Iterable

from benchmarks.harness.timing import now


class WrongResult(Exception):
    """The system lost work, repeated it or broke a limit, so its figure is void."""


class Ledger:
    def __init__(self) -> None:
        self.keys = array("q")
        self.starts = array("d")
        self.spans: list[tuple[float, float]] = []
        self._awaited = 0
        self._reached = asyncio.Event()

    def record(self, key: int) -> None:
        """The whole body of an empty handler. Call it on the event loop."""
        self.starts.append(now())
        self.keys.append(key)
        if len(self.keys) == self._awaited:
            self._reached.set()

    async def hold(self, key: int, seconds: float) -> None:
        """The whole body of a handler that takes time."""
        self.record(key)
        start = now()
        await asyncio.sleep(seconds)
        self.spans.append((start, now()))

    async def reach(self, count: int) -> None:
        if len(self.keys) < count:
            self._awaited = count
            self._reached.clear()
            await self._reached.wait()


ledger = Ledger()


def check_ran_once(keys: Iterable[int], count: int) -> None:
    ran, expected = Counter(keys), Counter(range(count))
    if ran != expected:
        missing, extra = (expected - ran).total(), (ran - expected).total()
        raise WrongResult(f"Of {count} handler calls, {missing} are missing and {extra} are extra.")


def most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    running = most = 0
    for _, change in sorted(edge for start, end in spans for edge in ((start, 1), (end, -1))):
        running += change
        most = max(most, running)
    return most
