"""Start claimed jobs, keep track of them, and stop them."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection
from typing import Any

import anyio

from queuety_async.memory.headroom import Headroom
from queuety_async.worker.context import StopReason
from queuety_async.worker.execution import Batch, Execution
from queuety_async.worker.services import Services

log = logging.getLogger("queuety")

SLOW_TO_STOP = 1.0
GLANCE_EVERY = 0.002
GLANCE_FOR = 0.1


class Runner:
    def __init__(
        self, services: Services, headroom: Headroom, concurrency: int, on_end: Callable[[Execution], None]
    ) -> None:
        self.running: set[Execution] = set()
        self.started = 0
        self.suspects = 0
        self._services = services
        self._headroom = headroom
        self._on_end = on_end
        self._threads = anyio.CapacityLimiter(concurrency)
        self._next_look = math.inf
        self._glance_until: float | None = None

    def start(self, rows: list[Any], claim: int, worker_id: int, database_time: float) -> None:
        now = time.monotonic()
        batch = Batch(claim, worker_id, now, database_time, self._threads, self._ended)
        services, profiles = self._services, self._headroom.profiles
        handlers, add, create_task = (
            services.registry.handlers,
            self.running.add,
            asyncio.get_running_loop().create_task,
        )
        shortest, has_unknown = math.inf, False
        for row in rows:
            name = row[1]
            job = Execution(row, handlers[name], profiles[name], batch, services)
            job.profile.running += 1
            self.suspects += job.is_suspect
            if not job.profile.is_known:
                has_unknown = True
            if job.timeout < shortest:
                shortest = job.timeout
            # Plain tasks: a task group's task and cancel scope cost ten times as much.
            job.task = create_task(job.attempt_it(), name=name)
            add(job)
        self.started += len(rows)
        self._next_look = min(self._next_look, now + shortest)
        if has_unknown:
            if self._glance_until is None:
                asyncio.get_running_loop().call_later(GLANCE_EVERY, self._glance)
            self._glance_until = now + GLANCE_FOR

    def _glance(self) -> None:
        """A handler's first jobs may take their memory and end between two of the usual samples."""
        now = time.monotonic()
        self._headroom.glance(now)
        if self._headroom.is_learning and now < (self._glance_until or 0):
            asyncio.get_running_loop().call_later(GLANCE_EVERY, self._glance)
        else:
            self._glance_until = None

    def last_deadline(self) -> float:
        """Safe to call from another thread."""
        return max((job.batch.started + job.timeout for job in self.running.copy()), default=math.inf)

    def stop(self, reason: StopReason, job_ids: Collection[int] | None = None) -> None:
        now = time.monotonic()
        for job in self.running:
            if job.stop_reason is None and (job_ids is None or job.job_id in job_ids):
                job.stop(reason, now)
                self._next_look = min(self._next_look, now + SLOW_TO_STOP)

    def stop_overdue(self, database_time: float) -> None:
        """Timeouts follow the database's clock too, which a test can move."""
        self.stop(
            "timeout",
            {job.job_id for job in self.running if database_time - job.batch.database_time > job.timeout},
        )

    def look(self, now: float) -> None:
        """Stop jobs that have run out of time, and name those that don't stop."""
        if now < self._next_look:
            return
        self._next_look = math.inf
        for job in self.running:
            if now >= job.batch.started + job.timeout:
                job.stop("timeout", now)
            if job.stop_reason is None:
                due = job.batch.started + job.timeout
            elif now < (due := job.stopped_at + SLOW_TO_STOP):
                pass
            else:
                log.warning(
                    "Job %d (%r) was told to stop, but goes on. It keeps its slot and units until it ends.",
                    job.job_id,
                    job.name,
                    extra=job.log_fields,
                )
                due = job.stopped_at = math.inf
            self._next_look = min(self._next_look, due)

    def _ended(self, job: Execution) -> None:
        now = time.monotonic()
        profile, seconds = job.profile, now - job.batch.started
        self.running.discard(job)
        self.suspects -= job.is_suspect
        job.task = None
        if job.outcome is None:
            # A thread runs on to its end when its job is cancelled, but its result is thrown away.
            profile.completed += job.stop_reason != "cancelled"
        elif job.outcome.error is not None:
            profile.failed += 1
        profile.total += seconds
        profile.waited += job.waited
        if seconds > profile.longest:
            profile.longest = seconds
        if seconds > 0.01 or not profile.is_known or profile.suspected_bytes:
            self._headroom.ended(
                profile, job.batch.started, job.outcome is None, not job.handler.is_async, now
            )
        profile.running -= 1
        self._on_end(job)
