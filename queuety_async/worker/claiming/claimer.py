"""Ask for as many jobs as the worker has room for, and hand them to the runner."""

import logging
import math
import random
from itertools import chain
from typing import Any, TypeVar

from queuety_async.memory.headroom import Headroom
from queuety_async.worker.claiming.claim_planner import Claimed, ClaimPlanner
from queuety_async.worker.claiming.messages import ClaimRequest, WorkerRoom
from queuety_async.worker.lease import Lease
from queuety_async.worker.maintenance.status import StatusReporter
from queuety_async.worker.running.attempt import Claim, ClaimedJob
from queuety_async.worker.running.runner import Runner
from queuety_async.worker.settings import WorkerSettings
from queuety_async.worker.settling.settler import Settler
from queuety_async.worker.waiting.waits import Waits

log = logging.getLogger("queuety")

WORTH_OVERLAPPING = 32
MOST_AT_ONCE = 1000

T = TypeVar("T")


def _beside(names: list[str], by_name: dict[str, T]) -> list[T | None] | None:
    return [by_name.get(name) for name in names] if by_name else None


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
        planner: ClaimPlanner,
        waits: Waits,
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
        self._planner = planner
        self._waits = waits
        self._runs_large_values = False
        self._in_flight: ClaimRequest | None = None
        self._is_contended = self._was_full = False

    def announce_freed_units(self) -> None:
        assert self._lease.worker_id is not None
        self._planner.announce_freed_units(self._lease.worker_id)

    def note_lent_slot(self) -> None:
        """While there is other room, an ordinary claim finds the awaited work as soon as any."""
        if self._was_full or self._count_free_slots() <= 0 or self._status.is_draining:
            self._planner.hurry()

    def due_at(self, now: float) -> float:
        return self._planner.due_at if self._count_room(now) or self._count_lent_room(now) else math.inf

    async def prepare(self, now: float) -> ClaimRequest | None:
        """Any exchange takes a claim along if there is room, unless the claim could only be empty."""
        self._drain_if_out_of_memory()
        if self._settler.leaves_nothing_to_claim and self._planner.expects_nothing(now):
            return None
        room = self._count_room(now)
        # While other work fills the ordinary slots, every second claim is for those that are lent.
        lent_room = self._count_lent_room(now) if self._was_full or not room else 0
        if not (room := lent_room or room):
            self._planner.due_at = 0.0
            return None
        runner, lenders = self._runner, self._waits.active_lenders() if lent_room else []
        # Handlers that wait take no more memory, and won't give any back before their work has run.
        is_idle = len(runner.running) + runner.starting == len(lenders)
        seconds_left = None if self.jobs_must_end_by is None else self.jobs_must_end_by - now
        offer = self._headroom.offer(room, is_idle, seconds_left, now)
        self._drain_if_out_of_memory()  # The offer has read the memory afresh.
        if self._status.is_draining and not lenders:
            self._headroom.end_claim()
            return None
        self._is_contended = offer.is_contended
        handlers = self._status.handlers
        limited = list({*offer.caps, *offer.needs, *handlers.batch_sizes})
        own_room = WorkerRoom(
            slots=offer.room,
            caps=_beside(limited, offer.caps),
            needs=_beside(limited, offer.needs),
            memory=offer.memory and offer.memory - self._memory_of_large_values(),
            takes_suspect=runner.suspects == sum(each.job.is_suspect for each in lenders)
            and not runner.starting,
            takes_any_size=is_idle,
            batch_sizes=_beside(limited, handlers.batch_sizes),
            batch_waits=_beside(limited, handlers.batch_waits),
            handlers=limited or None,
        )
        if lenders:
            jobs, runs = self._waits.awaited_ids(lenders, "job"), self._waits.awaited_ids(lenders, "run")
            self._in_flight = self._planner.request_awaited(own_room, handlers.names, jobs, runs, now)
        else:
            self._in_flight = self._planner.request(own_room, handlers.names, now)
        return self._in_flight

    def receive(self, reply: Any, now: float) -> None:
        try:
            self._take_reply(reply, now)
        finally:
            self._headroom.end_claim()
        if self._is_contended:
            # The pause is random, so that two workers which stood in each other's way don't do so again.
            self.found_nothing = False
            self._planner.hurry(random.uniform(0.005, 0.03))

    def _take_reply(self, reply: Any, now: float) -> None:
        request, self._in_flight, self.found_nothing = self._in_flight, None, False
        answer, job_rows = reply or (None, [])
        claimed = self._planner.receive(answer, job_rows, now)
        if claimed is None or request is None:
            return
        if claimed.slots:
            self._start(claimed, request, now)
        if request.awaited_jobs is None:
            self._was_full = claimed.slots == request.room.slots
            self.found_nothing = not claimed.slots and not claimed.has_more
        else:
            self._was_full = False
            if self._count_room(now):
                self._planner.hurry()
        if self._runner.started + self._runner.starting >= (self._settings.max_jobs or math.inf):
            self._status.is_draining = True

    def undo(self, own_error: Exception | None) -> None:
        self._in_flight = None
        self._planner.undo()
        self._headroom.end_claim()

    def _count_room(self, now: float) -> int:
        settings, runner = self._settings, self._runner
        if self._status.is_draining or not self._status.has_profiles or not self._lease.holds(now):
            return 0
        room = self._count_free_slots()
        if settings.max_jobs is not None:
            room = min(room, settings.max_jobs - runner.started - runner.starting)
        # It claims half of its slots at a time, so that handlers run while the database works on the rest.
        return max(0, min(room, max(WORTH_OVERLAPPING, (settings.concurrency + 1) // 2), MOST_AT_ONCE))

    def _count_lent_room(self, now: float) -> int:
        """The slots that waiting handlers lend. A draining worker fills these too, or it could never end."""
        if not self._waits.lenders or not self._lease.holds(now):
            return 0
        lent = len(self._waits.active_lenders())
        return max(0, min(lent, lent + self._count_free_slots(), MOST_AT_ONCE))

    def _count_free_slots(self) -> int:
        """Below zero while awaited work runs in slots that were lent to it."""
        concurrency = self._settings.concurrency
        unsettled = self._settler.count_slots_held(most_postponed=max(1000, concurrency))
        return concurrency - len(self._runner.running) - self._runner.starting - unsettled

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

    def _start(self, claimed: Claimed, request: ClaimRequest, now: float) -> None:
        assert self._lease.worker_id is not None
        jobs, claim = claimed.jobs, Claim(claimed.token, self._lease.worker_id, now, claimed.database_time)
        self._runs_large_values |= any(job.large_value_memory for job in chain(jobs, *claimed.batches))
        for batch in claimed.batches:
            self._runner.start_batch(batch, claim)
        if len(jobs) >= WORTH_OVERLAPPING and not self._runs_large_values and self._are_light(jobs, request):
            self._runner.start_soon(jobs, claim)
        else:
            self._runner.start(jobs, claim)
        if (self._status.is_draining and request.awaited_jobs is None) or not self._lease.holds(now):
            self._runner.stop("release", {job.id for job in chain(jobs, *claimed.batches)})

    def _are_light(self, jobs: list[ClaimedJob], request: ClaimRequest) -> bool:
        """Whether the next claim can do without counting the memory of these jobs."""
        profiles = self._headroom.profiles
        return request.room.needs is None and all(
            profiles[name].is_known for name in {job.handler for job in jobs}
        )
