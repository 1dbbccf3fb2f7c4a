"""What a worker remembers between claims about where to look. All of it is only a hint."""

import math
from dataclasses import dataclass

from queuety_async.values import codec
from queuety_async.worker.claiming.messages import ClaimReply

MOST_CURSORS = 512
MOST_HEADS = 64
QUICK_WALK = 0.0004
QUICK_LANE = 0.00004


@dataclass
class _Head:
    first: int
    place: int


class Walk:
    def __init__(self) -> None:
        self._cursors: dict[str, str] = {}
        self._laps: dict[str, str | None] = {}
        """Where each band too wide for one claim was first entered; `None` once all of it was seen."""
        self._served: dict[str, str] = {}
        """Where each such band was last served, and so whose turn it is after a lap in vain."""
        self._heads: dict[str, _Head] = {}
        self._hint_until = 0.0
        self._is_hinted = self._was_slow = self._has_news = False
        self._lowest = math.inf

    def news(self, place: int | None = None) -> None:
        """There may be work anywhere again; with `place`, at that place in line or later."""
        self._has_news = True
        if place is not None:
            self._lowest = min(self._lowest, place)

    def arguments(self, now: float) -> tuple[str, list[str] | None, list[int] | None]:
        """`cursors`, `hint_keys` and `hint_heads` of `queuety.claim_request`.

        Heads are hinted only while a walk without them is slow, as it is when dead index entries pile
        up. Such a walk still comes regularly, and finds what a late commit put behind a head.
        """
        if self._has_news:  # not when it arrives: a claim that is under way has not seen it
            self._has_news = False
            self._laps.clear()
        self._is_hinted = now < self._hint_until
        if self._lowest < math.inf:
            for head in self._heads.values():
                head.place = int(min(head.place, self._lowest))
            self._lowest = math.inf
        cursors = codec.dump(self._cursors)
        if not self._is_hinted:
            return cursors, None, None
        keys = sorted(self._heads)
        return cursors, keys, [self._heads[key].place for key in keys]

    def learn(self, report: ClaimReply, now: float) -> bool:
        """True if the claim left lanes that have not been seen since the last news."""
        cursors = codec.decode(report.cursors or "{}")
        if not self._is_hinted:
            # One slow walk proves nothing: a connection's first has its statements to plan.
            was_slow, self._was_slow = (
                self._was_slow,
                report.walk_seconds > QUICK_WALK + QUICK_LANE * report.lanes,
            )
            if was_slow and self._was_slow:
                self._hint_until = now + max(1.0, report.walk_seconds * 10)
        for key, place in codec.decode(report.heads or "{}").items():
            head = self._heads.get(key)
            if head is None:
                self._heads[key] = _Head(place, place)
            else:
                head.place = place
        if len(self._heads) > 2 * MOST_HEADS:
            travelled = sorted(self._heads.items(), key=lambda item: item[1].first - item[1].place)
            self._heads = dict(travelled[:MOST_HEADS])

        has_more = False
        for band in report.cut or ():
            before, after = self._cursors.get(band, band), cursors.get(band, band)
            start = self._laps.setdefault(band, before if band in self._cursors else after)
            if (
                start is not None
                and band in self._cursors
                and start != before
                and _passes(before, after, start)
            ):
                start = self._laps[band] = None
            has_more = has_more or (start is not None and before != after)
        if report.lanes <= 1 or len(self._cursors) > MOST_CURSORS:
            self._cursors.clear()
            self._served.clear()
        self._cursors.update(cursors)
        self._served.update(codec.decode(report.served or "{}"))
        for band in report.cut or ():
            if self._laps[band] is None and band in self._served:
                self._cursors[band] = self._served[band]
        return has_more


def _passes(before: str, after: str, mark: str) -> bool:
    """Whether going round from `before` to `after` reaches `mark`."""
    return before < mark <= after if before < after else mark > before or mark <= after
