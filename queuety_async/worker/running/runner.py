"""Start claimed jobs, keep track of them, and stop them."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator

from queuety_async.jobs.outcome import Outcome
from queuety_async.memory.headroom import Headroom
from queuety_async.values import codec
from queuety_async.worker.children.processes import Children
from queuety_async.worker.collector import Collector
from queuety_async.worker.running.attempt import Attempt, Claim, ClaimedJob, ClaimedStep, StopReason
from queuety_async.worker.running.batches import BatchAttempt, BatchExecutor
from queuety_async.worker.running.services import Services

log = logging.getLogger("queuety")

SLOW_TO_STOP = 1.0
GLANCE_EVERY = 0.002
GLANCE_FOR = 0.1
OBJECTS_OF_A_JOB = 30


class Runner:
    def __init__(self, services: Services, headroom: Headroom, on_end: Callable[[Attempt], None]) -> None:
        self.running: set[Attempt] = set()
        self.started = 0
        self.starting = 0
        """The jobs that `start_soon` has been given and has not started yet."""
        self.suspects = 0
        self._services = services
        self._headroom = headroom
        self._on_end = on_end
        self.children = Children()
        headroom.count_children(self.children)
        self._executor = BatchExecutor(services, self.children, self._ended)
        self._not_started: list[tuple[list[ClaimedJob], Claim]] = []
        self._collector = Collector(OBJECTS_OF_A_JOB)
        self._next_timeout = math.inf
        self._database_time = 0.0
        self._glance_until: float | None = None

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.starting

    def start(self, jobs: list[ClaimedJob], claim: Claim) -> None:
        handlers, profiles = self._services.registry.handlers, self._headroom.profiles
        execute, create_task = self._executor.execute, asyncio.get_running_loop().create_task
        self._collector.fit(len(self.running) + len(jobs))
        shortest, has_unknown = math.inf, False
        for job in jobs:
            profile = profiles[job.handler]
            attempt = Attempt(job, claim, handlers[job.handler], profile)
            if job.step is not None:
                self._join_run(attempt, ClaimedStep(*job.step))
            profile.running += 1
            self.suspects += job.is_suspect
            if not profile.is_known:
                has_unknown = True
            if job.timeout < shortest:
                shortest = job.timeout
            # These are plain tasks, since a task group's task and cancel scope cost ten times as much.
            # `execute` lets no error out, and `end_abandoned` finds a task that never ran it.
            attempt.task = create_task(execute(attempt), name=job.handler)
            self.running.add(attempt)
        self.started += len(jobs)
        self._next_timeout = min(self._next_timeout, claim.started_at + shortest)
        if has_unknown:
            self._watch_memory_closely()

    def start_batch(self, jobs: list[ClaimedJob], claim: Claim) -> None:
        name = jobs[0].handler
        handler, profile = self._services.registry.handlers[name], self._headroom.profiles[name]
        batch = BatchAttempt([Attempt(job, claim, handler, profile) for job in jobs])
        for item in batch.items:
            if item.job.step is not None:
                self._join_run(item, ClaimedStep(*item.job.step))
        batch.step = batch.items[0].step
        profile.running += 1
        self.suspects += batch.job.is_suspect
        batch.task = asyncio.create_task(self._executor.execute_batch(batch), name=name)
        self.running.add(batch)
        self.started += len(jobs)
        self._next_timeout = min(self._next_timeout, batch.deadline)
        if not profile.is_known:
            self._watch_memory_closely()

    def start_soon(self, jobs: list[ClaimedJob], claim: Claim) -> None:
        """Start them once the caller has sent its next exchange, so that the database works meanwhile."""
        self.starting += len(jobs)
        self._not_started.append((jobs, claim))
        asyncio.get_running_loop().call_soon(self._start_waiting)

    def stop(self, reason: StopReason, job_ids: Collection[int] | None = None) -> None:
        """Ask these jobs to stop, or else all."""
        self._start_waiting()
        now = time.monotonic()
        for attempt in self.running:
            if attempt.stop_reason is None and (job_ids is None or attempt.is_named_by(job_ids, reason)):
                attempt.stop(reason, now)
                self._next_timeout = min(self._next_timeout, now + SLOW_TO_STOP)

    def maintain(self, database_time: float) -> None:
        """Timeouts follow the database's clock too, which a test can move."""
        self._collector.fit(len(self.running))
        last, self._database_time = self._database_time, database_time
        overdue = {attempt.job.id for attempt in self.running if attempt.is_overdue(database_time, last)}
        if overdue:
            self.stop("timeout", overdue)

    def enforce_timeouts(self, now: float) -> None:
        """Stop the jobs that have run out of time, and name those that don't stop."""
        if now < self._next_timeout:
            return
        self._next_timeout = math.inf
        for attempt in self.running:
            if now >= attempt.deadline and not attempt.pauses:
                attempt.stop("timeout", now)
            if attempt.stop_reason is not None and now >= attempt.stopped_at + SLOW_TO_STOP:
                log.warning(
                    "Job %d (%r) was told to stop, but goes on. It keeps its slot and units until it ends.",
                    attempt.job.id,
                    attempt.job.handler,
                    extra=attempt.log_fields,
                )
                attempt.stopped_at = math.inf  # One warning is enough.
            due = attempt.deadline if attempt.stop_reason is None else attempt.stopped_at + SLOW_TO_STOP
            self._next_timeout = min(self._next_timeout, due)

    async def close(self) -> None:
        self._collector.fit(0)
        self._headroom.close()
        await self.children.close()

    def last_deadline(self) -> float:
        """Safe to call from another thread."""
        return max((attempt.deadline for attempt in self.running.copy()), default=math.inf)

    def held_jobs(self) -> Iterator[tuple[int, int]]:
        """The id and the claim's token of each job that is running or about to."""
        for attempt in self.running:
            yield from ((each.job.id, each.claim.token) for each in attempt.items or [attempt])
        for jobs, claim in self._not_started:
            yield from ((job.id, claim.token) for job in jobs)

    def end_abandoned(self) -> None:
        """A task that is cancelled from outside before its first line never reaches its `finally`."""
        for attempt in [each for each in self.running if each.task is None or each.task.done()]:
            for each in attempt.items or [attempt]:
                each.end_with(Outcome(each.job.id, each.claim.token, "release"))
            self._ended(attempt)

    def _start_waiting(self) -> None:
        waiting, self._not_started, self.starting = self._not_started, [], 0
        for jobs, claim in waiting:
            self.start(jobs, claim)

    def _join_run(self, attempt: Attempt, step: ClaimedStep) -> None:
        attempt.step = step
        if step.index is None:
            attempt.run = step.run
            return
        attempt.fan_out = self._services.fan_outs.join(step.run_id, step.epoch)
        if step.state is not None:
            job = attempt.job
            account, tags = (None, None) if job.owner is None else (job.owner["account"], job.owner["tags"])
            attempt.fan_out.take(step.run, job.trace, account, tags and codec.decode(tags))

    def _watch_memory_closely(self) -> None:
        """A handler's first jobs may take their memory and end between two of the usual samples."""
        if self._glance_until is None:
            asyncio.get_running_loop().call_later(GLANCE_EVERY, self._glance)
        self._glance_until = time.monotonic() + GLANCE_FOR

    def _glance(self) -> None:
        now = time.monotonic()
        self._headroom.glance(now)
        if self._headroom.is_learning and now < (self._glance_until or 0):
            asyncio.get_running_loop().call_later(GLANCE_EVERY, self._glance)
        else:
            self._glance_until = None

    def _ended(self, attempt: Attempt) -> None:
        self.running.discard(attempt)
        self.suspects -= attempt.job.is_suspect
        attempt.task = None
        try:
            self._measure(attempt)
        finally:
            attempt.profile.running -= 1
            for each in attempt.items or (attempt,):
                self._on_end(each)

    def _measure(self, attempt: Attempt) -> None:
        """Add an attempt that has just ended to its handler's profile."""
        now, started_at = time.monotonic(), attempt.claim.started_at
        profile, seconds = attempt.profile, now - started_at
        has_completed = False
        for each in attempt.items or (attempt,):
            if each.outcome is None:
                has_completed = True
                # A thread runs on to its end when its job is cancelled, but its result is thrown away.
                profile.completed += each.stop_reason != "cancelled"
            elif each.outcome.status in ("retry", "buried"):
                profile.failed += 1
            profile.total += seconds
            profile.waited += each.job.waited
        if seconds > profile.longest:
            profile.longest = seconds
        if seconds > 0.01 or not profile.is_known or profile.suspected_bytes:
            self._headroom.ended(profile, started_at, has_completed, not attempt.handler.is_async, now)
