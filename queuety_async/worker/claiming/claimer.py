"""Ask for as many jobs as the worker has room for, and hand them to the runner."""

import logging
import math
import random
import time
from typing import Any

from queuety_async.memory.headroom import Headroom
from queuety_async.store.listener import POLL
from queuety_async.worker.alarm import Alarm
from queuety_async.worker.claiming.lane_search import LaneSearch
from queuety_async.worker.claiming.messages import ClaimReply, ClaimRequest, LaneReport, WorkerRoom
from queuety_async.worker.claiming.sharing import Sharing
from queuety_async.worker.lease import Lease
from queuety_async.worker.maintenance.status import StatusReporter
from queuety_async.worker.running.attempt import Claim, ClaimedJob
from queuety_async.worker.running.runner import Runner
from queuety_async.worker.settings import WorkerSettings
from queuety_async.worker.settling.settler import Settler

log = logging.getLogger("queuety")

WORTH_OVERLAPPING = 32
MOST_AT_ONCE = 1000


class Claimer:
    activity = "Claiming jobs"
    reply_column = "claimed"

    def __init__(
        self,
        settings: WorkerSettings,
        status: StatusReporter,
        lease: Lease,
        headroom: Headroom,
        runner: Runner,
        settler: Settler,
        sharing: Sharing,
        alarm: Alarm,
    ) -> None:
        self.found_nothing = False
        """Whether the last claim took no job, and left no lane unseen."""
        self.drains_when_out_of_memory = False
        self.jobs_must_end_by: float | None = None
        """In `once()`: only jobs that are expected to end by this time are claimed."""
        self._settings = settings
        self._status = status
        self._lease = lease
        self._headroom = headroom
        self._runner = runner
        self._settler = settler
        self._sharing = sharing
        self._alarm = alarm
        self._search = LaneSearch(settings.queues)
        self._handler_count = 0
        self._runs_large_values = False
        self._due_at = self._recheck_at = 0.0
        self._in_flight: ClaimRequest | None = None
        self._is_contended = False

    def hurry(self, within: float = 0) -> None:
        self._due_at = min(self._due_at, time.monotonic() + within if within else 0)
        self._alarm.ring()

    def hear_of_jobs(self, lowest_place: int) -> None:
        self._search.note_jobs(lowest_place)
        self.hurry()

    def hear_of_own_jobs(self, lowest_place: int) -> None:
        """The claim that came with them has seen them, unless it skipped their lanes."""
        if self._search.skips_lanes:
            self.hear_of_jobs(lowest_place)

    def hear_of_freed_units(self, digests: list[str]) -> None:
        # A claim that is under way may yet turn out to be blocked.
        is_under_way = self._in_flight is not None
        if self._search.note_freed(digests, is_under_way) or self._sharing.is_blocked or is_under_way:
            self.hurry()

    def announce_freed_units(self) -> None:
        assert self._lease.worker_id is not None
        if self._search.skips_lanes and self._search.note_freed(self._sharing.freed_scopes(), False):
            self.hurry()
        self._sharing.announce(self._lease.worker_id)

    def due_at(self, now: float) -> float:
        return self._due_at if self._count_room(now) else math.inf

    async def prepare(self, now: float) -> ClaimRequest | None:
        """Any exchange takes a claim along if there is room, whether or not one is due."""
        self._drain_if_out_of_memory()
        if not (room := self._count_room(now)):
            self._due_at = 0.0
            return None
        self._due_at = now + POLL
        handlers = self._status.handlers.names
        if len(handlers) != self._handler_count:
            self._handler_count = len(handlers)
            self._search.note_jobs(0)
        if now >= self._recheck_at:
            self._recheck_at = now + POLL * 0.9
            self._search.recheck()
        seconds_left = None if self.jobs_must_end_by is None else self.jobs_must_end_by - now
        offer = self._headroom.offer(room, self._runner.is_idle, seconds_left, now)
        self._drain_if_out_of_memory()  # The offer has read the memory afresh.
        if self._status.is_draining:
            self._headroom.end_claim()
            return None
        self._is_contended = offer.is_contended
        runner = self._runner
        own_room = WorkerRoom(
            slots=offer.room,
            caps=offer.caps,
            needs=offer.needs,
            memory=offer.memory and offer.memory - self._memory_of_large_values(),
            takes_suspect=not runner.suspects and not runner.starting,
            takes_any_size=runner.is_idle,
        )
        plan = self._search.plan(offer.room, now)
        self._in_flight = ClaimRequest(own_room, handlers, *plan, self._sharing.waits_for_locks)
        return self._in_flight

    def receive(self, reply: Any, now: float) -> None:
        try:
            self._take_reply(reply, now)
        finally:
            self._headroom.end_claim()
        if self._is_contended:
            # The pause is random, so that two workers which stood in each other's way don't do so again.
            self.found_nothing = False
            self.hurry(random.uniform(0.005, 0.03))

    def _take_reply(self, reply: Any, now: float) -> None:
        request, self._in_flight, self.found_nothing = self._in_flight, None, False
        if reply is None or request is None:
            return  # The database holds that this worker's lease has ended, and made no claim.
        answer = ClaimReply(*reply)
        self._search.learn_arrivals(answer)
        if answer.lanes is None:
            self.hurry(0 if answer.arrivals else self._sharing.give_way())
            return
        jobs = [ClaimedJob(*row) for row in answer.jobs or ()]
        self._sharing.claimed(jobs)
        if jobs:
            self._start(jobs, answer, request, now)

        lanes = [LaneReport(*row) for row in answer.lanes]
        refused = [lane for lane in lanes if lane.reason is not None]
        self._sharing.is_blocked = any(lane.scope is not None for lane in refused)
        is_full = len(jobs) == request.room.slots
        has_more = self._search.learn(answer, lanes, is_full, now) or answer.has_more
        if is_full or has_more or (jobs and any(lane.reason == "worker" for lane in refused)):
            self.hurry()
        waits = [lane.frees_in for lane in refused if lane.frees_in is not None]
        if (frees_in := min([self._search.next_wake - now, *waits])) < math.inf:
            self.hurry(max(frees_in, 0.001))
        self.found_nothing = not jobs and not has_more
        if self._runner.started + self._runner.starting >= (self._settings.max_jobs or math.inf):
            self._status.is_draining = True

    def undo(self, own_error: Exception | None) -> None:
        self._due_at, self._in_flight = 0.0, None
        self._headroom.end_claim()

    def _count_room(self, now: float) -> int:
        settings, runner = self._settings, self._runner
        if self._status.is_draining or not self._status.has_profiles or not self._lease.holds(now):
            return 0
        unsettled = self._settler.count_slots_held(most_postponed=max(1000, settings.concurrency))
        room = settings.concurrency - len(runner.running) - runner.starting - unsettled
        if settings.max_jobs is not None:
            room = min(room, settings.max_jobs - runner.started - runner.starting)
        # It claims half of its slots at a time, so that handlers run while the database works on the rest.
        return max(0, min(room, max(WORTH_OVERLAPPING, (settings.concurrency + 1) // 2), MOST_AT_ONCE))

    def _memory_of_large_values(self) -> int:
        """What the running jobs' large payloads and states take. They may not have been fetched yet."""
        if not self._runs_large_values:
            return 0
        total = sum(attempt.job.large_value_memory or 0 for attempt in self._runner.running)
        self._runs_large_values = total > 0
        return total

    def _drain_if_out_of_memory(self) -> None:
        if (
            self.drains_when_out_of_memory
            and not self._status.is_draining
            and self._runner.started
            and self._headroom.is_exhausted(self._runner.is_idle)
        ):
            log.info("The worker has reached max_memory_mb, so it drains.")
            self._status.is_draining = True

    def _start(self, jobs: list[ClaimedJob], answer: ClaimReply, request: ClaimRequest, now: float) -> None:
        assert self._lease.worker_id is not None
        claim = Claim(answer.token, self._lease.worker_id, now, answer.database_time)
        self._runs_large_values |= any(job.large_value_memory for job in jobs)
        if len(jobs) >= WORTH_OVERLAPPING and not self._runs_large_values and self._are_light(jobs, request):
            self._runner.start_soon(jobs, claim)
        else:
            self._runner.start(jobs, claim)
        if self._status.is_draining or not self._lease.holds(now):
            self._runner.stop("release", {job.id for job in jobs})

    def _are_light(self, jobs: list[ClaimedJob], request: ClaimRequest) -> bool:
        """Whether the next claim can do without counting the memory of these jobs."""
        profiles = self._headroom.profiles
        return request.room.needs is None and all(
            profiles[name].is_known for name in {job.handler for job in jobs}
        )
