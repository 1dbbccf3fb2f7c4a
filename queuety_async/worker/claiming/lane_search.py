"""Choose where each claim looks for lanes.

A claim sees the first few lanes of its ranges, which are in serving order. So it reaches a lower
priority, or a later queue of the worker's list, only if it has seen every lane before that. Blocked lanes
are left out of the ranges, which is what lets the claims get past any number of them.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter

from queuety_async.jobs.options import PERMIT_HANDLER
from queuety_async.worker.claiming.head_hints import HeadHints
from queuety_async.worker.claiming.keys import PERMIT_KEYS, end_of, end_of_level, level_of, queue_of
from queuety_async.worker.claiming.messages import (
    ClaimReply,
    ClaimRequest,
    LaneRange,
    LaneReport,
    WorkerRoom,
    by_group,
)
from queuety_async.worker.claiming.skipped_lanes import WORTH_SKIPPING, SkippedLanes
from queuety_async.worker.claiming.turns import Turns

FEWEST_LANES = 16
MOST_LANES = 256
MOST_BLOCKED_LANES = 64
"""The most while claims find only blocked lanes, since a new job waits for the claim under way."""
MOST_LANES_FOR_TURNS = 64
"""Each lane takes time to look at, so a claim for more slots than this gives each group several jobs."""
MOST_NEWCOMERS = 16
RESERVE_FOR = 3.0
"""Three polls."""
MOST_ARRIVALS = 200_000
"""With more new jobs than this, it is quicker to look at every lane again."""


class LaneSearch:
    def __init__(self, queues: Sequence[str] | None) -> None:
        self._queues = queues
        self._turns = Turns(queues)
        self._skipped = SkippedLanes(queues)
        self._hints = HeadHints()
        self._most_lanes = FEWEST_LANES
        self._arrivals_from = 0
        self._ranges: list[LaneRange] = []
        self._newcomers: deque[str] = deque(maxlen=MOST_NEWCOMERS)
        self._left_ranges_out = self._is_continuing = self._stopped_for_arrivals = False
        # News waits for the next plan, because the claim that is under way may not have seen it.
        self._lowest_new_place: int | None = None
        self._freed: set[str] = set()

    @property
    def next_wake(self) -> float:
        return self._skipped.next_wake

    @property
    def skips_lanes(self) -> bool:
        return bool(self._skipped.ranges)

    def note_jobs(self, lowest_place: int) -> None:
        """Jobs have become pending, at this place in line or later. With 0, anything may have changed."""
        if self._lowest_new_place is None or lowest_place < self._lowest_new_place:
            self._lowest_new_place = lowest_place

    def note_freed(self, digests: list[str], is_claim_under_way: bool) -> bool:
        """Units of these scopes were freed. True if a skipped lane waits for any."""
        is_awaited = self._skipped.waits_for(digests)
        if is_awaited or is_claim_under_way:
            self._freed.update(digests)
        return is_awaited

    def recheck(self) -> None:
        """Call it at each poll."""
        self._skipped.recheck_some()

    def plan(self, room: WorkerRoom, handlers: str, waits_for_locks: bool, now: float) -> ClaimRequest:
        self._apply_news()
        slots = room.slots
        # With fewer lanes than slots, a group would get a second job before an unseen one got its first.
        self._most_lanes = max(self._most_lanes, min(slots, MOST_LANES_FOR_TURNS))
        skipped = self._skipped
        if not self._is_continuing:
            skipped.wake_lasting_causes()
        still_waiting = skipped.release(FEWEST_LANES, slots, now)
        # Sending every gap between skipped lanes could take longer than the claim.
        most_ranges = self._turns.most_ranges + 2 * (slots + self._most_lanes)
        gaps = list(islice(self._gaps(still_waiting), most_ranges))
        self._ranges = list(self._hints.apply(gaps, now))
        self._left_ranges_out = bool(still_waiting) or len(gaps) == most_ranges
        return ClaimRequest(
            room=room,
            handlers=handlers,
            ranges=self._ranges,
            most_lanes=self._most_lanes,
            is_in_order=self._queues is not None,
            recently_served=self._turns.recently_served,
            arrivals_from=self._arrivals_from if skipped.ranges else None,
            stops_for_arrivals=not self._stopped_for_arrivals,
            wants_next_heads=skipped.has_crowds,
            reserve_for=RESERVE_FOR + skipped.polls_to_recheck_all,
            waits_for_locks=waits_for_locks,
        )

    def learn_arrivals(self, reply: ClaimReply) -> None:
        self._arrivals_from = reply.arrivals_until
        if reply.next_place > reply.arrivals_until + MOST_ARRIVALS:
            self.note_jobs(0)
        self._stopped_for_arrivals = reply.lanes is None and reply.arrivals is not None
        self._skipped.note_arrivals(reply.arrivals or ())

    def learn(
        self, reply: ClaimReply, lanes: list[LaneReport], took_jobs: bool, is_full: bool, now: float
    ) -> bool:
        """True if the claim left lanes unseen. It `is_full` if it took all the jobs that it had room for."""
        self._hints.learn(lanes, reply.search_seconds, now)
        self._leave_out_permits(lanes)
        is_cut_short = reply.stop_key is not None
        saw_all = not is_cut_short and not self._left_ranges_out
        is_stuck = not saw_all and not took_jobs
        next_heads = (
            dict(zip([lane.key for lane in lanes], reply.next_heads, strict=True)) if reply.next_heads else {}
        )
        if len(lanes) > 1:
            lanes.sort(key=attrgetter("range_number", "key"))
        groups = by_group(lanes)
        if len(lanes) >= WORTH_SKIPPING or not saw_all or not self._skipped.is_empty:
            self._skipped.learn(self._searched(reply, lanes), groups, next_heads, is_stuck, now)
        self._turns.learn(groups, saw_all, self._skipped.ranges)

        self._is_continuing = not saw_all and not is_full
        self._turn_to_newcomers(reply, lanes)
        if is_cut_short and not is_full:
            self._most_lanes = min(MOST_BLOCKED_LANES if is_stuck else MOST_LANES, 2 * self._most_lanes)
        else:
            self._most_lanes = max(FEWEST_LANES, self._most_lanes * 3 // 4)
        return not saw_all or reply.arrivals is not None

    def _turn_to_newcomers(self, reply: ClaimReply, lanes: list[LaneReport]) -> None:
        """A new job need not wait while claims with free slots work their way through blocked lanes."""
        if not self._is_continuing:
            self._newcomers.clear()
            return
        self._newcomers += reply.newcomers or ()
        seen = {lane.key for lane in lanes} if self._newcomers else ()
        while self._newcomers:
            if (key := self._newcomers.popleft()) not in seen and key not in self._skipped.ranges:
                self._turns.start_at(key)
                return

    def _leave_out_permits(self, lanes: list[LaneReport]) -> None:
        """A claim locks the scopes of every lane that it sees, even of a permit, which no worker can take.

        One range is quicker to search than two, so the permits are left out only once some have been met.
        """
        if self._queues is not None or self._turns.left_out:
            return
        if any(lane.handler == PERMIT_HANDLER for lane in lanes):
            self._turns.left_out.add(*PERMIT_KEYS)
            self.note_jobs(0)

    def _apply_news(self) -> None:
        if (place := self._lowest_new_place) is not None:
            self._lowest_new_place = None
            self._hints.note_jobs(place)
            if not self._skipped.is_empty and place == 0:
                self._skipped = SkippedLanes(self._queues)
            self._arrivals_from = min(self._arrivals_from, place)
        if self._freed:
            self._skipped.wake_scopes(self._freed)
            self._freed = set()

    def _gaps(self, still_waiting: Iterable[str]) -> Iterator[tuple[str, str]]:
        """The ranges to search. They stop before anything that would overtake `still_waiting`."""
        left_out = self._skipped.ranges
        if still_waiting:
            left_out = left_out.copy()
            for key in still_waiting:
                queue = queue_of(key)
                left_out.add(end_of_level(level_of(key)), end_of(queue))
                for later in self._queues[self._queues.index(queue) + 1 :] if self._queues else ():
                    left_out.add(later + "\x01", end_of(later))
        for start, end in self._turns.ranges():
            yield from left_out.gaps(start, end)

    def _searched(
        self, reply: ClaimReply, lanes: list[LaneReport]
    ) -> list[tuple[str, str, list[LaneReport]]]:
        """Each range that the claim searched, as far as it got, with the lanes that it found there."""
        found: list[list[LaneReport]] = [[] for _ in self._ranges[: reply.stop_range]]
        for lane in lanes:
            found[lane.range_number - 1].append(lane)
        searched = [(start, end, own) for (start, end, _), own in zip(self._ranges, found, strict=False)]
        if reply.stop_key is not None:
            start, end, own = searched[-1]
            searched[-1] = start, min(end, reply.stop_key), own
        return searched
