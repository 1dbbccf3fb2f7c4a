"""A pool's settings, and the decisions on its size."""

import math
from collections import deque
from dataclasses import dataclass

from queuety_async.errors import InvalidDefinition
from queuety_async.values.units import Duration, seconds, whole

MOST_WORKERS = 1024
CHECKS_TO_GROW = 2
"""Work must wait at this many checks in a row, since a brief burst is over before a process starts."""


@dataclass(frozen=True, init=False)
class PoolSettings:
    """`workers` for a fixed size; or `max_workers`, with `min_workers` (default 1), for an adaptive one."""

    min_workers: int
    max_workers: int
    idle_grace: float

    def __init__(
        self,
        workers: int | None = None,
        min_workers: int | None = None,
        max_workers: int | None = None,
        idle_grace: Duration = 15,
    ) -> None:
        given = {"workers": workers, "min_workers": min_workers, "max_workers": max_workers}
        for setting, count in given.items():
            if count is not None:
                whole(count, setting, maximum=MOST_WORKERS)
        if workers and (min_workers or max_workers):
            raise InvalidDefinition(
                "Give either workers, for a fixed pool, or min_workers and max_workers, for an adaptive one."
            )
        if min_workers and not max_workers:
            raise InvalidDefinition("min_workers needs max_workers. For a fixed pool, give workers.")
        fewest, most = workers or min_workers or 1, workers or max_workers or 1
        if fewest > most:
            raise InvalidDefinition(f"min_workers ({fewest}) can't be more than max_workers ({most}).")
        object.__setattr__(self, "min_workers", fewest)
        object.__setattr__(self, "max_workers", most)
        object.__setattr__(self, "idle_grace", seconds(idle_grace, "idle_grace", allow_zero=True))


class Sizing:
    def __init__(self, pool: PoolSettings, concurrency: int) -> None:
        self.size = pool.min_workers
        self._pool = pool
        self._concurrency = concurrency
        self._checks_with_waiting = 0
        self._needs: deque[tuple[float, int]] = deque()

    def update(self, now: float, running: int, has_waiting_work: bool, can_grow: bool) -> None:
        """Grow by one if work waits, or shrink to the most that was needed within the grace."""
        self._checks_with_waiting = self._checks_with_waiting + 1 if has_waiting_work else 0
        if self._checks_with_waiting >= CHECKS_TO_GROW and can_grow and self.size < self._pool.max_workers:
            self.size, self._checks_with_waiting = self.size + 1, 0
        need = self.size if has_waiting_work else math.ceil(running / self._concurrency)
        # Only needs that no later one has matched are kept, so the first is the largest within the grace.
        needs = self._needs
        while needs and needs[-1][1] <= need:
            needs.pop()
        needs.append((now, need))
        while now - needs[0][0] > self._pool.idle_grace:
            needs.popleft()
        self.size = max(self._pool.min_workers, min(self.size, needs[0][1]))


def restart_delay(crashes: int) -> float:
    """The seconds to wait before starting a child, after this many crashes in a row."""
    return 0.0 if crashes <= 1 else min(30.0, 0.25 * 2.0 ** min(crashes - 2, 10))
