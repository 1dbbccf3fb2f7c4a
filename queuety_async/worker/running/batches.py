"""Run many jobs in one call of a batch handler."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from queuety_async.context import AttachmentKind, running
from queuety_async.errors import Abort, InvalidDefinition, InvalidPayload, QueuetyError
from queuety_async.values.text import brief, described, errors_in
from queuety_async.worker.running import failures
from queuety_async.worker.running.arguments import bind_arguments
from queuety_async.worker.running.attempt import Attempt, StopReason
from queuety_async.worker.running.context import JobContext
from queuety_async.worker.running.executor import Executor, record_success


class BatchFailed(QueuetyError):
    """Stands for an `Abort` that a batch raised. Any item may have caused it, so all are retried."""


class BatchContext(JobContext):
    """What the handler stores belongs to the batch's first item that has not been cancelled."""

    async def _fetch(self, kind: AttachmentKind, name: str) -> str | None:
        if kind == "checkpoint":
            raise InvalidDefinition(
                f"The batch handler {self.name!r} can't use checkpoint(), since a retry has other items."
            )
        return await super()._fetch(kind, name)


class BatchAttempt(Attempt):
    """One call of the handler, which takes one slot. It is never settled itself: its `items` are."""

    items: list[Attempt]
    context: BatchContext | None = None

    def __init__(self, items: list[Attempt]) -> None:
        first = items[0]
        super().__init__(first.job, first.claim, first.handler, first.profile)
        self.items = items
        # The first item stands for all in the worker's accounts of units and memory.
        first.job.large_value_memory = sum(item.job.large_value_memory or 0 for item in items)
        for item in items[1:]:
            item.job.units_key = None

    def is_named_by(self, job_ids: Collection[int], reason: StopReason) -> bool:
        """A batch stops only if all its items are cancelled. The database drops a cancelled one's result."""
        if reason != "cancelled":
            return self.job.id in job_ids
        for item in self.items:
            if item.job.id in job_ids:
                item.stop_reason = "cancelled"
        heir = next((item.job for item in self.items if item.stop_reason is None), None)
        if heir is not None:
            heir.large_value_memory, self.job = self.job.large_value_memory, heir
            if self.context is not None:
                self.context.job_id = heir.id
        return heir is None


class BatchExecutor(Executor):
    async def execute_batch(self, batch: BatchAttempt) -> None:
        """Whatever happens, each item ends with something for the settler to store."""
        batch.context = context = BatchContext(batch, self._services)
        running.set(context)
        try:
            items, call = await self._bind(batch, context)
            if batch.stop_reason is not None:
                raise asyncio.CancelledError
            if items:
                self._record_results(batch, items, await self._call(batch, context, call))
            if batch.transaction is not None:
                completed = [item for item in items if item.outcome is None and item.stop_reason is None]
                await self._complete_in(batch.transaction, batch, completed)
        except BaseException as error:
            self._record_error(batch, error)
            if batch.transaction is not None:
                await batch.transaction.roll_back()
        finally:
            try:
                await self._refund_if_put_off(batch, batch.items)
                if batch.step is not None:
                    await asyncio.gather(*map(self._services.bodies.call_ended, batch.items))
            finally:
                self._on_end(batch)

    async def _bind(
        self, batch: BatchAttempt, context: BatchContext
    ) -> tuple[list[Attempt], Callable[[], Any]]:
        """The items to pass, and the handler with their list. An item that doesn't fit fails by itself."""
        if batch.step is not None:
            await self._understood_definition(batch.items[0])
        [name] = batch.handler.signature.named
        items, values = [], []
        for item in batch.items:
            try:
                failures.check_has_attempts(item.job)
                call: Any = await bind_arguments(item, context, self._services)
            except Exception as error:
                self._fail(item, error)
            else:
                items.append(item)
                values.append(call.keywords[name])
        return items, partial(batch.handler.function, **{name: values})

    def _record_results(self, batch: BatchAttempt, items: list[Attempt], results: object) -> None:
        owner = f"The batch handler {batch.handler.name!r}"
        if results is None:
            results = [None] * len(items)
        if not isinstance(results, Sequence) or isinstance(results, str | bytes):
            raise InvalidPayload(f"{owner} must return a list, not {brief(results)}.")
        if len(results) != len(items):
            raise InvalidPayload(f"{owner} got {len(items)} items, but returned {len(results)} results.")
        for item, result in zip(items, results, strict=True):
            item.has_begun = True
            if isinstance(result, BaseException):
                self._fail(item, result)
                continue
            try:
                record_success(item, result)
            except Abort as error:
                self._fail(item, error)

    def _record_error(self, batch: BatchAttempt, error: BaseException) -> None:
        """Fail every item that has not failed by itself. The error is logged once."""
        items = [item for item in batch.items if item.outcome is None]
        if len(items) > 1 and any(isinstance(each, Abort) for each in errors_in(error)):
            cause, error = error, BatchFailed(described(error))
            error.__cause__ = cause
        for item in items:
            item.has_begun, item.transaction = batch.has_begun, batch.transaction
            item.stop_reason = item.stop_reason or batch.stop_reason
            self._fail(item, error, logs=item is items[0])

    def _fail(self, item: Attempt, error: BaseException, *, logs: bool = True) -> None:
        failures.record_failure(item, error, self._services.session.address.schema, logs=logs)
