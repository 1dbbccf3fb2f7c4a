"""The lanes that a worker leaves out of its claims, so that thousands of blocked ones cost the rest nothing.

A skipped lane waits in a line for its cause, which is usually the scope that refused it. When the cause
may have passed, the line wakes, and its lanes go back into the claims a few at a time until one is
refused again. All of this only decides where to look. The database decides what starts, and every skipped
lane is looked at again now and then, in case a wake-up was lost.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from queuety_async.worker.claiming.keys import (
    FIRST_KEY,
    LAST_KEY,
    KeyRanges,
    end_of,
    group_of,
    level_of,
    queue_of,
)
from queuety_async.worker.claiming.messages import LaneReport
from queuety_async.worker.claiming.sharing import digest

WORTH_SKIPPING = 8
"""Fewer blocked lanes in a row than this are quicker to look at than to remember."""
CROWDED = 32
"""Of a group with more lanes than this, a claim looks only at those that have the oldest jobs."""
RECHECKED_EACH_POLL = 1000


class Cause(NamedTuple):
    kind: str
    """scope, worker (its own room), other_code, batch (it waits for more items),
    or crowd (older jobs of the lane's group go first)."""
    name: str


class PlaceInLine(NamedTuple):
    """A lane's place in the line for its cause."""

    queue_rank: int
    priority: str
    number: int
    key: str


def _cause_of(lane: LaneReport, reason: str) -> Cause:
    if lane.scope is not None:
        return Cause("scope", digest(lane.scope))
    return Cause(reason, lane.key if reason == "batch" else lane.handler)


class SkippedLanes:
    def __init__(self, queues: Sequence[str] | None) -> None:
        self.ranges = KeyRanges()
        self._queue_ranks = {queue: rank for rank, queue in enumerate(queues or ())}
        self._tickets: dict[str, tuple[Cause, PlaceInLine]] = {}
        """A lane keeps its ticket while it is back in the claims, until it is served."""
        self._keys: list[str] = []
        """Those of `_tickets`, sorted."""
        self._lines: dict[Cause, list[PlaceInLine]] = {}
        self._awake: set[Cause] = set()
        self._lasting_causes: set[Cause] = set()
        """The lines that are woken for every new search: those of the kinds worker and crowd."""
        self._wake_times: dict[Cause, float] = {}
        self._timers: list[tuple[float, Cause]] = []
        self._numbers = count(1)
        self._recheck_from = FIRST_KEY

    @property
    def is_empty(self) -> bool:
        return not (self._tickets or self.ranges or self._timers)

    @property
    def polls_to_recheck_all(self) -> int:
        return len(self._keys) // RECHECKED_EACH_POLL

    @property
    def next_wake(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def waits_for(self, digests: Iterable[str]) -> bool:
        return any(Cause("scope", name) in self._lines for name in digests)

    def wake_scopes(self, digests: Iterable[str]) -> None:
        self._awake.update(Cause("scope", name) for name in digests)

    def wake_lasting_causes(self) -> None:
        self._awake |= self._lasting_causes

    def note_arrivals(self, keys: Iterable[str]) -> None:
        """A new lane must be looked at. A further job in a skipped lane matters only to a batch."""
        for key in keys:
            if key not in self._tickets:
                self.ranges.remove(key, end_of(key))
            elif (cause := self._tickets[key][0]).kind == "batch":
                self._awake.add(cause)

    def recheck_some(self) -> None:
        """Look again at the next stretch of keys, going round all of them in time."""
        first = bisect_left(self._keys, self._recheck_from)
        last = first + RECHECKED_EACH_POLL
        end = self._keys[last] if last < len(self._keys) else LAST_KEY
        self.ranges.remove(self._recheck_from, end)
        for key in self._keys[first:last]:
            self._leave_line(key)
        self._recheck_from = FIRST_KEY if end == LAST_KEY else end

    def release(self, most: int, slots: int, now: float) -> list[str]:
        """Bring back the first lanes of each line that is awake. Returns the next of each that has more."""
        # A rate can make room for many at once. If too few lanes came back, each would get several turns.
        timed = {cause for cause in self._awake if cause in self._wake_times}
        while self._timers and self._timers[0][0] <= now:
            at, cause = heapq.heappop(self._timers)
            if self._wake_times.get(cause) == at:
                del self._wake_times[cause]
                self._awake.add(cause)
                timed.add(cause)
        for cause in self._awake:
            wanted = slots if cause.kind == "crowd" else max(most, slots) if cause in timed else most
            for ticket in self._lines.get(cause, [])[:wanted]:
                self._leave_line(ticket.key)
                self.ranges.remove(ticket.key, end_of(ticket.key))
        self._awake &= self._lines.keys()
        return [self._lines[cause][0].key for cause in self._awake]

    def learn(self, seen: list[tuple[str, str, list[LaneReport]]], is_stuck: bool, now: float) -> None:
        """`seen` has each range that a claim searched, and its lanes in the order of their keys.

        If the claim `is_stuck` among blocked lanes, even a single one is worth skipping.
        """
        causes = self._find_causes([lane for _, _, lanes in seen for lane in lanes], now)
        for start, end, lanes in seen:
            gone = set(self._keys[bisect_left(self._keys, start) : bisect_left(self._keys, end)])
            blocked: list[str] = []
            for lane in lanes:
                if (cause := causes.get(lane.key)) is not None:
                    gone.discard(lane.key)
                    self._give_ticket(lane, cause)
                    blocked.append(lane.key)
                    continue
                if lane.last_served is None:
                    gone.discard(lane.key)
                self._skip(start, lane.key, blocked, is_stuck)
                start, blocked = end_of(lane.key), []
            self._skip(start, end, blocked, is_stuck)
            for key in gone:
                self._drop_ticket(key)

    def _find_causes(self, lanes: list[LaneReport], now: float) -> dict[str, Cause]:
        """Why each lane that got nothing must wait. It also puts the lines of those causes to sleep."""
        causes: dict[str, Cause] = {}
        by_group: defaultdict[str, list[LaneReport]] = defaultdict(list)
        for lane in lanes:
            by_group[group_of(lane.key)].append(lane)
            if lane.reason is None or lane.reason.startswith("oversized"):
                continue
            cause = _cause_of(lane, lane.reason)
            self._awake.discard(cause)
            if lane.last_served is None:
                causes[lane.key] = cause
            if (
                lane.frees_in is not None
                and (at := now + lane.frees_in) < self._wake_times.get(cause, math.inf) - 0.001
            ):
                self._wake_times[cause] = at
                heapq.heappush(self._timers, (at, cause))
        for group, members in by_group.items():
            crowd = Cause("crowd", group)
            if len(members) > CROWDED or crowd in self._lines:
                causes.update(
                    (lane.key, crowd) for lane in members if lane.reason is None and lane.last_served is None
                )
        return causes

    def _give_ticket(self, lane: LaneReport, cause: Cause) -> None:
        key = lane.key
        old_cause, old = self._tickets.get(key, (None, None))
        if old is None:
            insort(self._keys, key)
        if lane.has_reservation:
            number = 0  # The others can't start before it has.
        elif cause.kind == "crowd" or lane.scope == "group:" + group_of(key)[len(level_of(key)) :]:
            number = lane.head  # Within a group, the oldest goes first.
        else:
            number = old.number if old is not None and old_cause == cause else next(self._numbers)
        rank = self._queue_ranks.get(queue_of(key), 0)
        self._tickets[key] = cause, PlaceInLine(rank, level_of(key)[-1], number, key)

    def _drop_ticket(self, key: str) -> None:
        cause, ticket = self._tickets.pop(key)
        del self._keys[bisect_left(self._keys, key)]
        if ticket.number == 0:
            self._awake.add(cause)  # Its reservation has ended.

    def _skip(self, start: str, end: str, blocked: list[str], is_stuck: bool) -> None:
        """Skip a stretch that has no open lane, if that is worth it, and join it to its neighbors."""
        joins_before, joins_after = self.ranges.ends_at(start), end in self.ranges
        if not blocked:
            if joins_before and joins_after:
                self.ranges.add(start, end)
            return
        is_crowd = self._tickets[blocked[0]][0].kind == "crowd"
        if not (joins_before or joins_after or is_stuck or is_crowd or len(blocked) >= WORTH_SKIPPING):
            return
        self.ranges.add(start if joins_before else blocked[0], end if joins_after else end_of(blocked[-1]))
        for key in blocked:
            cause, ticket = self._tickets[key]
            insort(self._lines.setdefault(cause, []), ticket)
            if cause.kind in ("worker", "crowd"):
                self._lasting_causes.add(cause)
            if cause.kind == "crowd":
                self._awake.add(cause)

    def _leave_line(self, key: str) -> None:
        cause, ticket = self._tickets[key]
        line = self._lines.get(cause, [])
        position = bisect_left(line, ticket)
        if position < len(line) and line[position] == ticket:
            del line[position]
            if not line:
                del self._lines[cause]
                self._lasting_causes.discard(cause)
