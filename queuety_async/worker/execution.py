"""One attempt at a job, from its claim to its outcome."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
import msgspec

from queuety_async.context import running
from queuety_async.errors import Abort, DatabaseUnavailable, InvalidDefinition, InvalidPayload, RetryLater
from queuety_async.jobs.handler import Handler
from queuety_async.jobs.outcome import Outcome
from queuety_async.machines.state import Event
from queuety_async.memory.profile import Profile
from queuety_async.values import codec
from queuety_async.worker import failures
from queuety_async.worker.context import ClaimedContext, StopReason
from queuety_async.worker.services import FanOut, Services
from queuety_async.workflows.building.step_handler import SECOND_PARAMETER, StepHandler
from queuety_async.workflows.engine.events import JobEnded
from queuety_async.workflows.engine.run import Run
from queuety_async.workflows.storage.mover import move_within

log = logging.getLogger("queuety")

READ_PAYLOAD = "SELECT queuety.read_payload($1)"
READ_STATE = "SELECT queuety.read_state($1)"
# An older snapshot sees no renewal. There the lock alone tells, since it fails if the worker was reaped.
HOLD_WORKER = """
SELECT FROM queuety.workers WHERE id = $1
    AND (lease_until > queuety.now() OR current_setting('transaction_isolation') <> 'read committed')
FOR KEY SHARE
"""
COMPLETE = "SELECT queuety.complete_job($1, $2, $3)"
# What most jobs lack: the backoff, whether it has a group, whether it is a suspect, and the trace.
_read_rare = msgspec.json.Decoder(tuple[str | None, bool, bool, str | None]).decode


class Batch:
    """What the jobs of one claim share."""

    def __init__(
        self,
        claim: int,
        worker_id: int,
        started: float,
        database_time: float,
        threads: anyio.CapacityLimiter,
        on_end: Callable[["Execution"], None],
    ) -> None:
        self.claim = claim
        self.worker_id = worker_id
        self.started = started
        self.database_time = database_time
        self.threads = threads
        self.on_end = on_end


class Execution(ClaimedContext):
    """When it has ended, it has a `result` (a plain job completed), an `outcome`, or is `settled`."""

    backoff: str | None = None
    has_group = False
    is_suspect = False
    run: Run | None = None
    fan_out: FanOut | None = None
    task: asyncio.Task[None] | None = None
    is_interruptible = False
    stopped_at = 0.0
    result: str | None = None
    outcome: Outcome | None = None
    event: JobEnded | None = None
    is_settled = False

    def __init__(
        self, row: Any, handler: Handler, profile: Profile, batch: Batch, services: Services
    ) -> None:
        """`row` is a `queuety.claimed_job`."""
        (
            self.job_id,
            self.name,
            self.payload,
            self.attempt,
            self.max_attempts,
            self.timeout,
            self.waited,
            self.footprint,
            rare,
            run_id,
        ) = row[:10]
        self.handler = handler
        self.profile = profile
        self.batch = batch
        self.claim = batch.claim
        self.services = services
        if rare is not None:
            self.backoff, self.has_group, self.is_suspect, self.trace = _read_rare(rare)
        if run_id is not None:
            self.workflow_id = run_id
            self.role, self.step_name, self.epoch, self.index, self.cost_units = row[10:15]
            if self.index is None:
                self.run = Run(run_id, *row[15:])
            else:
                self.fan_out = services.join_fan_out(run_id, self.epoch)

    def stop(self, reason: StopReason, now: float) -> None:
        """Ask it to stop. A thread can't be made to, and keeps its slot until it returns."""
        if self.stop_reason is None:
            self.stop_reason, self.stopped_at = reason, now
            if self.is_interruptible and self.task is not None:
                self.task.cancel()

    async def attempt_it(self) -> None:
        running.set(self)
        handler = self.handler
        try:
            if self.attempt > self.max_attempts:
                raise Abort("its worker died, or lost its lease, on its last attempt")
            try:
                if self.payload is None:
                    self.payload = await self._load(READ_PAYLOAD, self.job_id)
                if self.role is not None:
                    call = partial(handler.function, *await self._step_arguments())
                elif handler.loads_arguments:
                    call = partial(handler.function, **await handler.job_arguments(self.payload))
                else:
                    call = partial(handler.function, **handler.signature.decode_arguments(self.payload))
            except (InvalidPayload, InvalidDefinition) as error:
                raise Abort(str(error)) from None
            except DatabaseUnavailable:
                raise RetryLater(1) from None
            if self.stop_reason is not None:
                raise asyncio.CancelledError
            self.is_interruptible = True
            try:
                value = await (
                    call() if handler.is_async and not handler.registry.middleware else self._call(call, 0)
                )
            finally:
                self.is_interruptible = False
            if self.stop_reason == "timeout":
                raise TimeoutError
            if value is None and self.role is None:
                self.result = "null"
            else:
                self._succeed(value)
            if self.open_transaction is not None:
                await self._commit()
        except BaseException as error:
            await self._fail(error)
        finally:
            self.batch.on_end(self)

    async def _call(self, call: Callable[[], Any], depth: int) -> object:
        middleware = self.handler.registry.middleware
        if depth < len(middleware):
            return await middleware[depth](self, partial(self._call, call, depth + 1))
        if not self.handler.is_async:
            self.is_interruptible = False
            try:
                value = await anyio.to_thread.run_sync(call, limiter=self.batch.threads)
            finally:
                self.is_interruptible = True
            # A plain def that wraps an async one hands back its coroutine.
            return await value if isinstance(value, Awaitable) else value
        return await call()

    async def _load(self, sql: str, id: int) -> str:
        for (text,) in await self.services.fetch(sql, id):
            return str(text)
        raise self.refusal()

    async def _step_arguments(self) -> list[Any]:
        handler, role, fan_out = self.handler, self.role, self.fan_out
        if not isinstance(handler, StepHandler):
            raise InvalidDefinition(f"The handler {self.name!r} is a job here, but a step in its run.")
        assert self.workflow_id is not None
        if fan_out is None:
            assert self.run is not None
            if self.run.state is None:
                self.run.state = await self._load(READ_STATE, self.workflow_id)
            state = handler.read_state(self.run.state)
        else:
            if fan_out.state is None and not await self.services.load_fan_out(self.workflow_id, fan_out):
                raise RetryLater(0.1)
            assert fan_out.state is not None and fan_out.text is not None
            state = (
                fan_out.state.for_branch(handler) if role == "branch" else handler.read_state(fan_out.text)
            )
            self.trace = fan_out.trace
        if role == "action":
            return [state, msgspec.json.decode(self.payload, type=Event)]
        if role == "undo":
            self.error = codec.decode(self.payload)
        return [state, handler.read_second(self.payload)] if role in SECOND_PARAMETER else [state]

    def _succeed(self, value: object) -> None:
        handler = self.handler
        try:
            if self.role is None or not isinstance(handler, StepHandler):
                self.result = handler.signature.encode_result(value)
                return
            output = handler.encode_output(self.role, value)
        except InvalidPayload as error:
            raise Abort(str(error)) from None
        # Only a branch's output is read from its job. Any other is in the run's history.
        outcome = Outcome(self.job_id, self.claim, None, "completed", None if self.index is None else output)
        self.event = JobEnded(outcome, self.epoch, self.index, self.cost_units, output)

    async def _commit(self) -> None:
        transaction, services = self.open_transaction, self.services
        assert transaction is not None
        await transaction.prepare(services.lease_seconds)
        link = transaction.link
        if not await link.fetch(HOLD_WORKER, self.batch.worker_id):
            raise RetryLater(0)
        if self.event is not None and self.workflow_id is not None:
            move = await move_within(services.registry, link, self.workflow_id, self.event, self.run)
            if not any(event is self.event for event in move.ended_jobs):
                raise self.refusal()
        elif not (await link.fetch(COMPLETE, self.job_id, self.claim, self.result))[0][0]:
            raise self.refusal()
        await transaction.commit()
        self.is_settled = True

    async def _fail(self, error: BaseException) -> None:
        self.result = self.event = None
        self.outcome = outcome = failures.outcome_of(self, error)
        if outcome.status == "buried" and self.role is not None:
            exceeded = failures.exceeded_run_limit(error)
            self.event = JobEnded(
                outcome, self.epoch, self.index, self.cost_units, None, exceeded is not None, exceeded
            )
        if outcome.error is not None:
            is_buried = outcome.status == "buried"
            level, fate = (
                (logging.ERROR, "is buried")
                if is_buried
                else (logging.WARNING, f"failed attempt {self.attempt}")
            )
            log.log(
                level,
                "Job %d (%r) %s: %r",
                self.job_id,
                self.name,
                fate,
                outcome.error,
                extra=self.log_fields,
            )
        if self.open_transaction is not None:
            await self.open_transaction.roll_back()

    @property
    def log_fields(self) -> dict[str, object]:
        return {
            "job_id": self.job_id,
            "workflow_id": self.workflow_id,
            "handler": self.name,
            "attempt": self.attempt,
        }
