"""Carry out one attempt: bind the arguments, call the handler, and record how it ended."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from queuety_async.context import running
from queuety_async.errors import Abort, DatabaseUnavailable, InvalidPayload, RetryLater
from queuety_async.jobs.outcome import Outcome
from queuety_async.spend.charges import job_was_lost
from queuety_async.store.connections import SchemaConnection
from queuety_async.worker.children.processes import Children
from queuety_async.worker.running import failures
from queuety_async.worker.running.arguments import bind_arguments
from queuety_async.worker.running.attempt import Attempt
from queuety_async.worker.running.context import JobContext
from queuety_async.worker.running.services import Services
from queuety_async.worker.running.transaction import HandlerTransaction
from queuety_async.workflows.building.step_handler import StepHandler
from queuety_async.workflows.compatibility import check_jump, check_run
from queuety_async.workflows.engine.definition import Definition
from queuety_async.workflows.engine.events import JobEnded
from queuety_async.workflows.storage.mover import move_within

# An older snapshot sees no renewal. There the lock alone tells, since it fails if the worker was reaped.
HOLD_WORKER = """
SELECT FROM queuety.workers WHERE id = $1
    AND (lease_until > queuety.now() OR current_setting('transaction_isolation') <> 'read committed')
FOR KEY SHARE
"""
COMPLETE = f"SELECT queuety.complete_job($2, $3, $4) FROM ({HOLD_WORKER}) AS held"
REFUND_START = "SELECT queuety.refund_start($1, $2)"


class Executor:
    def __init__(self, services: Services, children: Children, on_end: Callable[[Attempt], None]) -> None:
        self._services = services
        self._middleware = services.registry.middleware
        self._children = children
        # The slots bound the threads. A limit here would hold back work in a slot that a thread lends.
        self._threads = anyio.CapacityLimiter(math.inf)
        self._on_end = on_end

    async def execute(self, attempt: Attempt) -> None:
        """Whatever happens, the attempt ends with something for the settler to store."""
        context = JobContext(attempt, self._services)
        running.set(context)
        try:
            failures.check_has_attempts(attempt.job)
            call = await bind_arguments(attempt, context, self._services)
            definition = None if attempt.step is None else await self._understood_definition(attempt)
            if attempt.stop_reason is not None:
                raise asyncio.CancelledError
            record_success(attempt, await self._call(attempt, context, call))
            if definition is not None and attempt.event is not None and attempt.event.output is not None:
                check_jump(self._services.registry, definition, attempt.event.output)
            if attempt.transaction is not None:
                await self._complete_in(attempt.transaction, attempt, [attempt])
        except BaseException as error:
            failures.record_failure(attempt, error, self._services.session.address.schema)
            if attempt.transaction is not None:
                await attempt.transaction.roll_back()
            await self._refund_if_put_off(attempt, [attempt])
        finally:
            try:
                if attempt.step is not None and attempt.step.role == "call":
                    await self._services.bodies.call_ended(attempt)
            finally:
                self._on_end(attempt)

    async def _call(self, attempt: Attempt, context: JobContext, call: Callable[[], Any]) -> object:
        attempt.has_begun = attempt.is_interruptible = True
        try:
            is_direct = attempt.handler.is_async and not self._middleware
            value = await (call() if is_direct else self._call_through(attempt, context, call, 0))
        finally:
            attempt.is_interruptible = False
            if context.has_writes:
                await context.finish_writes()
        if attempt.stop_reason == "timeout":
            raise TimeoutError
        return value

    async def _refund_if_put_off(self, start: Attempt, attempts: list[Attempt]) -> None:
        """Work that is put off before it begins uses up no rate. `attempts` are those admitted as `start`.

        A refund that fails is not repeated, since two would let the rate be passed.
        """
        is_put_off = all(each.outcome is not None and each.outcome.is_put_off for each in attempts)
        if is_put_off and not start.has_begun and start.job.units_key is not None:
            with suppress(DatabaseUnavailable):
                await self._services.fetch(REFUND_START, start.job.id, start.claim.token)

    async def _understood_definition(self, attempt: Attempt) -> Definition:
        """The definition of a step's run. Raises `NeedsOtherCode` if this worker could not move that run."""
        services = self._services
        run = attempt.run if attempt.fan_out is None else attempt.fan_out.run
        assert run is not None
        try:
            definition = services.definitions.get(run.definition) or await services.definitions.load(
                services.session.dedicated, run.definition
            )
        except DatabaseUnavailable:
            raise RetryLater(1) from None
        check_run(services.registry, definition, run)
        return definition

    async def _call_through(
        self, attempt: Attempt, context: JobContext, call: Callable[[], Any], depth: int
    ) -> object:
        """Call the handler inside the middleware from `depth` on. A plain def gets a thread or a process."""
        if depth < len(self._middleware):
            call_next = partial(self._call_through, attempt, context, call, depth + 1)
            return await self._middleware[depth](context, call_next)
        if attempt.handler.is_async:
            return await call()
        if attempt.handler.in_process:
            return await self._children.call(call, context)
        attempt.is_interruptible = False
        try:
            value = await anyio.to_thread.run_sync(call, limiter=self._threads)
        finally:
            attempt.is_interruptible = True
        # A plain def that wraps an async one hands back its coroutine. It must not begin if the attempt was
        # told to stop while the thread ran, since nothing would stop it again.
        if isinstance(value, Coroutine) and attempt.stop_reason is not None:
            value.close()
            raise asyncio.CancelledError
        return await value if isinstance(value, Awaitable) else value

    async def _complete_in(
        self, transaction: HandlerTransaction, owner: Attempt, completed: list[Attempt]
    ) -> None:
        """Store the completions in the handler's own transaction, and commit them together."""
        await transaction.prepare(self._services.lease_seconds)
        connection = transaction.connection
        for attempt in completed:
            job, event = attempt.job, attempt.event
            if event is not None and attempt.step is not None:
                await _while_leased(connection, HOLD_WORKER, owner)
                move = await move_within(
                    self._services.registry, connection, attempt.step.run_id, event, attempt.run
                )
                is_stored = any(ended is event for ended in move.ended_jobs)
            else:
                [(is_stored,)] = await _while_leased(
                    connection, COMPLETE, owner, job.id, attempt.claim.token, attempt.result
                )
            if not is_stored:
                raise job_was_lost(job.id)
        await transaction.commit()
        for attempt in completed:
            attempt.is_settled = True


async def prepare_completion(
    transaction: HandlerTransaction, attempt: Attempt, services: Services
) -> SchemaConnection:
    """The connection to write it on. The worker can't be reaped from here until the commit."""
    await transaction.prepare(services.lease_seconds)
    await _while_leased(transaction.connection, HOLD_WORKER, attempt)
    return transaction.connection


async def _while_leased(connection: SchemaConnection, sql: str, attempt: Attempt, *args: object) -> list[Any]:
    """The rows of a statement that takes the worker's id first, and has none once its lease has ended."""
    if not (rows := await connection.fetch(sql, attempt.claim.worker_id, *args)):
        raise failures.LeaseEnded
    return rows


def record_success(attempt: Attempt, value: object) -> None:
    handler, step = attempt.handler, attempt.step
    if attempt.event is not None:
        return  # The job of a durable function's body has made its own.
    try:
        if step is not None and isinstance(handler, StepHandler):
            output = handler.encode_output(step.role, value)
        else:
            output = "null" if value is None else handler.signature.encode_result(value)
    except InvalidPayload as error:
        raise Abort(str(error)) from None
    if step is None:
        attempt.result = output
        return
    # Only a branch or a durable function's call keeps its output. Any other is in the run's history.
    kept = output if step.index is not None or step.role == "call" else None
    outcome = Outcome(attempt.job.id, attempt.claim.token, "completed", kept)
    attempt.event = JobEnded(outcome, step.epoch, step.index, step.cost_units, output)
