"""The lanes that a worker leaves out of its claims, so that thousands of blocked ones cost the rest nothing.

A skipped lane waits in a line for its cause, which is usually the scope that refused it. When the cause
may have passed, the line wakes, and its lanes go back into the claims a few at a time until one is
refused again. All of this only decides where to look. The database decides what starts, and every skipped
lane is looked at again now and then, in case a wake-up was lost.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

import msgspec

from queuety_async.worker.claiming.keys import (
    FIRST_KEY,
    LAST_KEY,
    KeyRanges,
    end_of,
    group_of,
    level_of,
    queue_of,
)
from queuety_async.worker.claiming.messages import LaneReport, LanesByGroup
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


class Entry(msgspec.Struct, order=True, gc=False):
    """A lane in the line for its cause. Entries sort by their fields, in this order."""

    level_rank: tuple[int, str]
    """Its queue's rank, and its priority."""
    number: int
    key: str
    cause: Cause


def _cause_of(lane: LaneReport, reason: str) -> Cause:
    if lane.scope is not None:
        return Cause("scope", digest(lane.scope))
    return Cause(reason, lane.key if reason == "batch" else lane.handler)


class SkippedLanes:
    def __init__(self, queues: Sequence[str] | None) -> None:
        self.ranges = KeyRanges()
        self._queue_ranks = {queue: rank for rank, queue in enumerate(queues or ())}
        self._entries: dict[str, Entry] = {}
        """A lane keeps its entry while it is back in the claims, until it is served."""
        self._keys: list[str] = []
        """Those of `_entries`, sorted."""
        self._lines: dict[Cause, list[Entry]] = {}
        self._awake: set[Cause] = set()
        self._lasting_causes: set[Cause] = set()
        """The lines that are woken for every new search: those of the kinds worker and crowd."""
        self._wake_times: dict[Cause, float] = {}
        self._timers: list[tuple[float, Cause]] = []
        self._numbers = count(1)
        self._recheck_from = FIRST_KEY

    @property
    def is_empty(self) -> bool:
        return not (self._entries or self.ranges or self._timers)

    @property
    def has_crowds(self) -> bool:
        return any(cause.kind == "crowd" for cause in self._lasting_causes)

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
            if key not in self._entries:
                self.ranges.remove(key, end_of(key))
            elif (cause := self._entries[key].cause).kind == "batch":
                self._awake.add(cause)

    def recheck_some(self) -> None:
        """Look again at the next stretch of keys, going round all of them in time."""
        first = bisect_left(self._keys, self._recheck_from)
        last = first + RECHECKED_EACH_POLL
        end = self._keys[last] if last < len(self._keys) else LAST_KEY
        self.ranges.remove(self._recheck_from, end)
        for key in self._keys[first:last]:
            entry = self._entries[key]
            line = self._lines.get(entry.cause, [])
            position = bisect_left(line, entry)
            if position < len(line) and line[position].key == key:
                self._take_from_line(entry.cause, position, 1)
        self._recheck_from = FIRST_KEY if end == LAST_KEY else end

    def release(self, most: int, slots: int, now: float) -> list[str]:
        """Bring back the first lanes of each line that is awake. Returns the next of each that has more."""
        timed = {cause for cause in self._awake if cause in self._wake_times}
        while self._timers and self._timers[0][0] <= now:
            at, cause = heapq.heappop(self._timers)
            if self._wake_times.get(cause) == at:
                del self._wake_times[cause]
                self._awake.add(cause)
                timed.add(cause)
        for cause in self._awake & self._lines.keys():
            wanted = most
            if cause.kind == "crowd":
                wanted = slots
            elif cause in timed:
                # A rate can make room for many at once. If too few came back, each would get several turns.
                wanted = max(most, slots)
            for entry in self._take_from_line(cause, 0, wanted):
                self.ranges.remove(entry.key, end_of(entry.key))
        self._awake &= self._lines.keys()
        if not self._lines and self.ranges:
            self.ranges = KeyRanges()  # Only the empty stretches between lanes are left.
        return [self._lines[cause][0].key for cause in self._awake]

    def learn(
        self,
        seen: list[tuple[str, str, list[LaneReport]]],
        groups: LanesByGroup,
        next_heads: dict[str, int | None],
        is_stuck: bool,
        now: float,
    ) -> None:
        """`seen` has each range that a claim searched, and its lanes in the order of their keys.

        If the claim `is_stuck` among blocked lanes, even a single one is worth skipping.
        """
        all_lanes = [lane for members in groups.values() for lane in members]
        crowds = self._find_crowds(groups)
        waiting = self._enter_refused(all_lanes, now) | self._enter_crowds(crowds, next_heads)
        kept = waiting | {lane.key for lane in all_lanes if lane.last_served is None}
        keys = self._keys
        for start, end, lanes in seen:
            if start in waiting and end == end_of(start):
                self.ranges.add(start, end)  # It came back by itself, and goes the same way.
                self._join_line(self._entries[start])
                continue
            for key in keys[bisect_left(keys, start) : bisect_left(keys, end)]:
                if key not in kept:
                    self._drop_entry(key)
            blocked: list[str] = []
            for lane in lanes:
                if lane.key in waiting:
                    blocked.append(lane.key)
                else:
                    self._skip(start, lane.key, blocked, is_stuck)
                    start, blocked = end_of(lane.key), []
            self._skip(start, end, blocked, is_stuck)
        self._awake.update(crowds)

    def _enter_refused(self, lanes: list[LaneReport], now: float) -> set[str]:
        """Put the lines of the refusals' causes to sleep. Returns the refused lanes that got nothing."""
        waiting = set()
        for lane in lanes:
            if lane.reason is None or lane.reason.startswith("oversized"):
                continue
            cause = _cause_of(lane, lane.reason)
            self._awake.discard(cause)
            if lane.last_served is None:
                waiting.add(lane.key)
                self._enter(lane.key, cause, self._number_in_line(lane, cause))
            if (
                lane.frees_in is not None
                and (at := now + lane.frees_in) < self._wake_times.get(cause, math.inf) - 0.001
            ):
                self._wake_times[cause] = at
                heapq.heappush(self._timers, (at, cause))
        return waiting

    def _find_crowds(self, groups: LanesByGroup) -> dict[Cause, list[LaneReport]]:
        known = {cause.name for cause in self._lasting_causes if cause.kind == "crowd"}
        return {
            Cause("crowd", group): members
            for group, members in groups.items()
            if len(members) > CROWDED or group in known
        }

    def _enter_crowds(
        self, crowds: dict[Cause, list[LaneReport]], next_heads: dict[str, int | None]
    ) -> set[str]:
        """Returns the lanes that wait only for older jobs of their groups, and whose heads are known."""
        waiting = set()
        for crowd, members in crowds.items():
            for lane in members:
                head = lane.head if lane.last_served is None else next_heads.get(lane.key)
                if lane.reason is None and head is not None:
                    waiting.add(lane.key)
                    self._enter(lane.key, crowd, head)
        return waiting

    def _number_in_line(self, lane: LaneReport, cause: Cause) -> int:
        if lane.has_reservation:
            return 0  # Others wait for it, in this line or in that of a scope where it has reserved units.
        if lane.scope == "group:" + group_of(lane.key)[len(level_of(lane.key)) :]:
            return lane.head  # Within a group, the oldest goes first.
        old = self._entries.get(lane.key)
        return old.number if old is not None and old.cause == cause else next(self._numbers)

    def _enter(self, key: str, cause: Cause, number: int) -> None:
        if (old := self._entries.get(key)) is not None:
            level_rank = old.level_rank
        else:
            level_rank = self._queue_ranks.get(queue_of(key), 0), level_of(key)[-1]
            insort(self._keys, key)
        self._entries[key] = Entry(level_rank, number, key, cause)

    def _drop_entry(self, key: str) -> None:
        entry = self._entries.pop(key)
        del self._keys[bisect_left(self._keys, key)]
        if entry.number == 0:
            self._awake.add(entry.cause)  # Its reservation has ended.

    def _skip(self, start: str, end: str, blocked: list[str], is_stuck: bool) -> None:
        """Skip a stretch that has no open lane, if that is worth it, and join it to its neighbors."""
        joins_before, joins_after = self.ranges.ends_at(start), end in self.ranges
        if not blocked:
            if joins_before and joins_after:
                self.ranges.add(start, end)
            return
        is_crowd = self._entries[blocked[0]].cause.kind == "crowd"
        if not (joins_before or joins_after or is_stuck or is_crowd or len(blocked) >= WORTH_SKIPPING):
            return
        self.ranges.add(start if joins_before else blocked[0], end if joins_after else end_of(blocked[-1]))
        for key in blocked:
            self._join_line(self._entries[key])

    def _join_line(self, entry: Entry) -> None:
        cause = entry.cause
        if (line := self._lines.get(cause)) is None:
            line = self._lines[cause] = []
            if cause.kind in ("worker", "crowd"):
                self._lasting_causes.add(cause)
        insort(line, entry)

    def _take_from_line(self, cause: Cause, first: int, most: int) -> list[Entry]:
        line = self._lines[cause]
        taken = line[first : first + most]
        del line[first : first + most]
        if not line:
            del self._lines[cause]
            self._lasting_causes.discard(cause)
        return taken
