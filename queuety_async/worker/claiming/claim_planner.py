"""Decide when the next claim is due and where it looks, for a worker and for a holder of permits alike."""

import math
import time
from collections.abc import Sequence
from itertools import islice, starmap
from typing import Any, NamedTuple

from queuety_async.store.listener import POLL
from queuety_async.store.packed_lists import pack_list
from queuety_async.worker.alarm import Alarm
from queuety_async.worker.claiming.keys import FIRST_KEY, LAST_KEY, end_of
from queuety_async.worker.claiming.lane_search import MOST_LANES, RESERVE_FOR, LaneSearch
from queuety_async.worker.claiming.messages import ClaimReply, ClaimRequest, LaneRange, LaneReport, WorkerRoom
from queuety_async.worker.claiming.pacing import Pacing
from queuety_async.worker.claiming.sharing import Sharing, digest
from queuety_async.worker.running.attempt import ClaimedJob


class Claimed(NamedTuple):
    token: int
    database_time: float
    jobs: list[ClaimedJob]
    batches: list[list[ClaimedJob]]
    slots: int
    """Those that it fills: one for each job, and one for each batch."""
    has_more: bool
    """Whether it left lanes unseen."""


class ClaimPlanner:
    def __init__(self, queues: Sequence[str] | None, sharing: Sharing, alarm: Alarm) -> None:
        self.due_at = 0.0
        self.pacing = Pacing()
        self._queues = queues
        self._sharing = sharing
        self._alarm = alarm
        self._search = LaneSearch(queues)
        self._handler_count = 0
        self._was_refused = False
        self._poll_at = self._recheck_at = 0.0
        self._in_flight: ClaimRequest | None = None
        self._hinted_in = math.inf
        """When hints that came during the claim under way want the next. Its reply may add a rest."""

    def hurry(self, within: float = 0) -> None:
        self.due_at = min(self.due_at, time.monotonic() + within if within else 0)
        self._alarm.ring()

    def expects_nothing(self, now: float) -> bool:
        """Whether no claim is wanted before the next poll, and no job is known to wait for room."""
        is_polling = now < self._poll_at == self.due_at
        return is_polling and not self._was_refused and not self._search.skips_lanes

    def hear_of_jobs(self, lowest_place: int) -> None:
        self._search.note_jobs(lowest_place)
        self._claim_after_rest(0)

    def hear_of_own_jobs(self, lowest_place: int) -> None:
        """The claim that came with them has seen them, unless it skipped their lanes."""
        if self._search.skips_lanes:
            self.hear_of_jobs(lowest_place)

    def hear_of_freed_units(self, digests: list[str]) -> None:
        # A claim that is under way may yet turn out to be blocked.
        is_under_way = self._in_flight is not None
        if self._search.note_freed(digests, is_under_way) or self._sharing.is_blocked or is_under_way:
            self._claim_after_rest(self.pacing.delay_in_line(digests))

    def announce_freed_units(self, worker_id: int) -> None:
        if self._search.skips_lanes and self._search.note_freed(self._sharing.freed_scopes(), False):
            self.hurry()
        self._sharing.announce(worker_id)

    def request(self, room: WorkerRoom, handlers: list[str], now: float) -> ClaimRequest:
        """`handlers` are sorted. `receive` or `undo` must follow."""
        self.due_at = self._poll_at = now + POLL
        if len(handlers) != self._handler_count:
            self._handler_count = len(handlers)
            self._search.note_jobs(0)
        if now >= self._recheck_at:
            self._recheck_at = now + POLL * 0.9
            self._search.recheck()
        self._in_flight = self._search.plan(room, pack_list(handlers), self._sharing.waits_for_locks, now)
        return self._in_flight

    def request_awaited(
        self, room: WorkerRoom, handlers: list[str], job_ids: list[int], run_ids: list[int], now: float
    ) -> ClaimRequest:
        """A claim that takes only these jobs and the jobs of these runs. The database finds their lanes."""
        self.due_at = now + POLL
        own_queues = [LaneRange(queue + "\x01", end_of(queue)) for queue in self._queues or ()]
        self._in_flight = ClaimRequest(
            room=room,
            handlers=pack_list(handlers),
            ranges=own_queues or [LaneRange(FIRST_KEY, LAST_KEY)],
            most_lanes=MOST_LANES,
            is_in_order=False,
            recently_served=[],
            arrivals_from=None,
            stops_for_arrivals=False,
            wants_next_heads=False,
            reserve_for=RESERVE_FOR,
            waits_for_locks=True,
            awaited_jobs=job_ids,
            awaited_runs=run_ids,
        )
        return self._in_flight

    def receive(self, reply: Any, job_rows: list[Any], now: float) -> Claimed | None:
        """`job_rows` are those of `queuety.read_taken_jobs`. Gives `None` if no claim was made."""
        claimed = self._take_reply(reply, job_rows, now)
        hinted_in, self._hinted_in = self._hinted_in, math.inf
        if hinted_in < math.inf:
            self._claim_after_rest(hinted_in)
        return claimed

    def undo(self) -> None:
        self.due_at, self._in_flight = 0.0, None

    def _take_reply(self, reply: Any, job_rows: list[Any], now: float) -> Claimed | None:
        request, self._in_flight = self._in_flight, None
        if reply is None or request is None:
            return None  # The database holds that the lease has ended, or doubts its clock.
        answer, is_ordinary = ClaimReply(*reply), request.awaited_jobs is None
        if is_ordinary:
            self._search.learn_arrivals(answer)
        if answer.lanes is None:
            if answer.arrivals:
                self.hurry()
            else:
                self._give_way(now)
            return None
        taken, sizes = starmap(ClaimedJob, job_rows), answer.batch_sizes or ()
        jobs = list(islice(taken, len(job_rows) - sum(sizes)))
        batches = [list(islice(taken, size)) for size in sizes]
        # A batch's first item holds the units for all.
        holders = jobs + [batch[0] for batch in batches]
        self._sharing.claimed(holders)

        lanes = [LaneReport(*row) for row in answer.lanes]
        refused = [lane for lane in lanes if lane.reason is not None]
        self._was_refused = bool(refused)
        is_blocked = any(lane.scope is not None for lane in refused)
        self._sharing.is_blocked = is_blocked or (not is_ordinary and self._sharing.is_blocked)
        is_full = len(holders) == request.room.slots
        left_lanes_unseen = is_ordinary and self._search.learn(answer, lanes, bool(holders), is_full, now)
        has_more = left_lanes_unseen or bool(answer.has_more)
        if is_full or has_more or (holders and any(lane.reason == "worker" for lane in refused)):
            self.hurry()
        if is_ordinary:
            self.pacing.learn(refused, bool(holders), now)
        if answer.given_up:
            digests = [digest(scope) for scope in answer.given_up]
            self._sharing.unreserve(digests)
            self.hear_of_freed_units(digests)
        waits = [
            lane.frees_in + self.pacing.delay_in_line([digest(lane.scope)] if lane.scope else [])
            for lane in refused
            if lane.frees_in is not None
        ]
        if (frees_in := min([self._search.next_wake - now if is_ordinary else math.inf, *waits])) < math.inf:
            self._claim_after_rest(max(frees_in, 0.001))
        return Claimed(answer.token, answer.database_time, jobs, batches, len(holders), has_more)

    def _give_way(self, now: float) -> None:
        """Another claim holds a lock that this one needed."""
        self.pacing.rest(now)
        self.hurry(self._sharing.give_way(max(self.pacing.rest_left(now), self.pacing.delay_in_line())))

    def _claim_after_rest(self, within: float) -> None:
        if self._in_flight is None:
            self.hurry(max(within, self.pacing.rest_left(time.monotonic())))
        else:
            self._hinted_in = min(self._hinted_in, within)
