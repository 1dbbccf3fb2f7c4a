"""Where the heads of busy lanes were last seen.

Claimed jobs leave dead index entries at the front of their lane, which pile up while a long transaction
keeps them from being vacuumed. A search that starts at the head jumps over them. It would miss a job that
a late commit put before the head, so hints are used only while searches are slow, and a plain one still
comes regularly.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from queuety_async.worker.claiming.messages import LaneRange, LaneReport

MOST_HEADS = 64
QUICK_SEARCH = 0.0004
QUICK_LANE = 0.00004


@dataclass
class _Head:
    first_seen: int
    place: int


class HeadHints:
    def __init__(self) -> None:
        self._heads: dict[str, _Head] = {}
        self._use_until = 0.0
        self._is_in_use = self._was_slow = False

    def note_jobs(self, lowest_place: int) -> None:
        for head in self._heads.values():
            head.place = min(head.place, lowest_place)

    def apply(self, ranges: Iterable[tuple[str, str]], now: float) -> Iterator[LaneRange]:
        """The same ranges, divided so that each hinted lane starts one."""
        self._is_in_use = now < self._use_until
        keys = sorted(self._heads) if self._is_in_use else ()
        for start, end in ranges:
            place = 0
            for key in keys:
                if start <= key < end:
                    if start < key:
                        yield LaneRange(start, key, place)
                    start, place = key, self._heads[key].place
            yield LaneRange(start, end, place)

    def learn(self, lanes: list[LaneReport], seconds: float, now: float) -> None:
        if not self._is_in_use:
            # One slow search proves nothing: a connection's first has its statements to plan.
            was_slow, self._was_slow = self._was_slow, seconds > QUICK_SEARCH + QUICK_LANE * len(lanes)
            if not self._was_slow:
                return
            if was_slow:
                self._use_until = now + max(1.0, seconds * 10)
        for lane in lanes[:MOST_HEADS]:
            self._heads.setdefault(lane.key, _Head(lane.head, lane.head)).place = lane.head
        if len(self._heads) > 2 * MOST_HEADS:
            busiest = sorted(self._heads.items(), key=lambda item: item[1].first_seen - item[1].place)
            self._heads = dict(busiest[:MOST_HEADS])
