"""A worker's part of the memory that is free in its container, or on its host."""

import math
from collections.abc import Collection
from typing import NamedTuple

from queuety_async.memory.gauge import MB, Gauge
from queuety_async.memory.neighbors import Demand, Neighbors
from queuety_async.memory.readings import SystemMemory

WORTH_RESERVING = 16 * MB
"""A claim whose jobs can't take more than this in all relies on the headroom instead."""


class MemoryShare(NamedTuple):
    left: float
    """What is free beside all that this worker and its neighbors are about to take."""
    for_claim: float
    """The most that the jobs of one claim may need in all."""
    is_contended: bool = False
    """Whether it would have been more but for a neighbor's claim, which will be over in a moment."""


class Container:
    def __init__(self, gauge: Gauge, headroom_bytes: int) -> None:
        self.read_at = -math.inf
        self._gauge = gauge
        self._headroom = headroom_bytes
        self._system = SystemMemory()
        self._neighbors = Neighbors(self._system.identity())
        self._demands: list[Demand] = []
        self._ceiling = math.inf
        """How large this process could grow if it were alone."""
        self._reserved = 0

    @property
    def workers(self) -> int:
        return 1 + len(self._demands)

    def read(self, now: float) -> None:
        self._demands = self._neighbors.demands()
        self._read_system(now)
        self.publish()

    def _read_system(self, now: float) -> None:
        # The neighbors' demands are read first. What they allocate in between is then counted twice,
        # where the other order would miss it.
        self._gauge.sample(now)
        self.read_at, available = now, self._system.available()
        self._ceiling = math.inf if available is None else self._gauge.rss + available - self._headroom

    def left(self) -> float:
        alone = self._ceiling - self._gauge.projected()
        # A neighbor's demand never holds back a job that needs no memory.
        return min(alone, max(0, alone - sum(map(sum, self._demands))))

    def reserve(self, needs: Collection[int], room: int, now: float) -> MemoryShare:
        """Set memory aside for a claim of `room` jobs, each of which may have any of these needs."""
        if max(needs, default=0) * room <= WORTH_RESERVING:
            return MemoryShare(self.left(), math.inf)
        alone = self._ceiling - self._gauge.projected()
        largest = max((need for need in needs if need <= alone), default=0)
        wanted = largest * room
        # Each worker publishes before it reads, so of two that claim together at least one sees the other.
        self._reserved = int(min(wanted, max(largest, alone / self.workers)))
        self.publish()
        had_neighbors, self._demands = bool(self._demands), self._neighbors.demands()
        if had_neighbors or self._demands:
            self._read_system(now)
        left = min(alone, self.left())
        is_contended = left < self._reserved and any(demand.reserved for demand in self._demands)
        self._reserved = int(max(0, min(self._reserved, left)))
        self.publish()
        return MemoryShare(left, math.inf if self._reserved == wanted else self._reserved, is_contended)

    def end_reservation(self) -> None:
        if self._reserved:
            self._reserved = 0
            self.publish()

    def publish(self) -> None:
        self._neighbors.publish(Demand(self._gauge.projected() - self._gauge.rss, self._reserved))

    def close(self) -> None:
        self._neighbors.close()
