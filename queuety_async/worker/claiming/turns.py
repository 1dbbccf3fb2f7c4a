"""Whose turn it is, among a worker's queues and among the groups of each queue and priority.

The database serves the lanes that one claim sees in the order in which they were last served. Where there
are more than one claim sees, a cursor says where the next claim starts to look.
"""

from collections.abc import Container, Iterator, Sequence

from queuety_async.worker.claiming.keys import (
    FIRST_KEY,
    LAST_KEY,
    KeyRanges,
    end_of,
    end_of_level,
    group_of,
    level_of,
    queue_of,
)
from queuety_async.worker.claiming.messages import LanesByGroup

MOST_REMEMBERED = 64
MOST_CURSORS = 512
NEEDS_NO_CURSOR = 8
"""Every claim sees at least this many lanes."""


class Turns:
    def __init__(self, queues: Sequence[str] | None) -> None:
        self._queues = queues
        self.left_out = KeyRanges()
        self._served: dict[str, None] = {}
        self._queue_cursor = FIRST_KEY
        self._group_cursors: dict[str, str] = {}
        """By level: a queue's lanes of one priority."""

    @property
    def recently_served(self) -> list[str]:
        return list(self._served)

    @property
    def most_ranges(self) -> int:
        return len(self._queues or ()) + 3 + 3 * len(self._group_cursors)

    def ranges(self) -> Iterator[tuple[str, str]]:
        """All the keys that the worker serves, in the order in which to search them."""
        if self._queues is None:
            gaps = self.left_out.gaps
            spans = [*gaps(self._queue_cursor, LAST_KEY), *gaps(FIRST_KEY, self._queue_cursor)]
        else:
            spans = [(queue + "\x01", end_of(queue)) for queue in self._queues]
        cursors = sorted(self._group_cursors.items())
        for start, end in spans:
            for level, cursor in cursors:
                if start <= level < end:
                    yield from ((start, level), (cursor, end_of_level(level)), (level, cursor))
                    start = end_of_level(level)
            yield start, end

    def start_at(self, key: str) -> None:
        """Have the next claim reach this lane as early as its priority and the queues' order allow."""
        self._queue_cursor = queue_of(key) + "\x01"
        self._group_cursors[level_of(key)] = group_of(key) + "\x01"

    def learn(self, groups: LanesByGroup, saw_all: bool, skipped: KeyRanges) -> None:
        """`groups` are those that a claim saw, in the order in which it found them."""
        ranks: dict[str, int] = {}
        for group, lanes in groups.items():
            for lane in lanes:
                if lane.last_served is not None and lane.last_served > ranks.get(group, 0):
                    ranks[group] = lane.last_served
        for group in sorted(ranks, key=ranks.__getitem__):
            for name in (group, queue_of(group)):
                self._served.pop(name, None)
                self._served[name] = None
        if len(self._served) > MOST_REMEMBERED:
            self._served = dict.fromkeys(list(self._served)[-MOST_REMEMBERED:])

        if saw_all and not skipped and sum(map(len, groups.values())) <= NEEDS_NO_CURSOR:
            self._queue_cursor, self._group_cursors = FIRST_KEY, {}
        elif ranks:
            self._queue_cursor = end_of(queue_of(next(reversed(ranks))))
            self._move_group_cursors(groups, ranks, saw_all, skipped)

    def _move_group_cursors(
        self, groups: LanesByGroup, served: Container[str], saw_all: bool, skipped: KeyRanges
    ) -> None:
        counts: dict[str, int] = {}
        last_served: dict[str, str] = {}
        for group, lanes in groups.items():
            level = level_of(group)
            counts[level] = counts.get(level, 0) + len(lanes)
            if group in served:
                last_served[level] = group
        unfinished = None if saw_all else next(reversed(counts))
        for level, group in last_served.items():
            self._group_cursors.pop(level, None)
            if (
                counts[level] > NEEDS_NO_CURSOR
                or level == unfinished
                or (skipped and skipped.overlaps(level, end_of_level(level)))
            ):
                self._group_cursors[level] = end_of(group)
        while len(self._group_cursors) > MOST_CURSORS:
            del self._group_cursors[next(iter(self._group_cursors))]
