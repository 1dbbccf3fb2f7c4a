"""What `current()` gives the handler of a claimed job."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from queuety_async.context import AttachmentKind, Awaited, Context, Labels, ParentRun, Settle
from queuety_async.errors import InvalidTransition
from queuety_async.spend.charges import Charges, job_was_lost
from queuety_async.store.database import Session
from queuety_async.values import codec
from queuety_async.worker.running.attempt import Attempt
from queuety_async.worker.running.services import Services
from queuety_async.worker.running.transaction import HandlerTransaction
from queuety_async.worker.waiting.waits import permits_around
from queuety_async.writes.attachments import read_attachment, store_attachment
from queuety_async.writes.batch import Attachment, ChargeRequest
from queuety_async.writes.emitter import Emitter, StepOfJob
from queuety_async.writes.writer import Writer


class JobContext(Context):
    # A plain job leaves these as they are, so they cost it nothing.
    workflow_id = None
    step_name = None
    index = None
    error = None
    has_writes = False
    """Whether `finish_writes` has anything to do."""
    _run_id: int | None = None
    """The run that it belongs to: its own, or for a plain job the one that dispatched it."""
    _is_cleanup = False
    _charges: Charges | None = None
    _emitter: Emitter | None = None
    _permit_endings: set[asyncio.Event] | None = None
    _step_of_job: StepOfJob | None = None

    def __init__(self, attempt: Attempt, services: Services) -> None:
        job = attempt.job
        self.job_id, self.name, self.attempt, self.trace = job.id, job.handler, job.attempt, job.trace
        if (owner := job.owner) is not None:
            self._account, self._run_id = owner["account"], owner["parent_run_id"]
            self._tags = owner["tags"] and codec.decode(owner["tags"])
            self._is_cleanup = bool(owner["is_cleanup"])
        if (step := attempt.step) is not None:
            self.workflow_id, self.step_name, self.index = step.run_id, step.step_name, step.index
            self._run_id, self._is_cleanup = step.run_id, self._is_cleanup or step.role == "undo"
        self._attempt = attempt
        self._services = services

    @property
    def resources(self) -> Any:
        return self._services.session.resources

    @property
    def session(self) -> Session:
        return self._services.session

    @property
    def lease_seconds(self) -> float:
        return self._services.lease_seconds

    def deadline(self) -> float:
        return self._attempt.deadline

    def timeout_paused(self) -> AbstractContextManager[None]:
        return self._attempt.timeout_paused()

    def hold_permit(self, permit_id: int) -> None:
        holder = self._attempt.slot_holder
        if holder.permits is None:
            holder.permits = set()
        holder.permits.add(permit_id)
        permits_around.set(permits_around.get() & holder.permits | {permit_id})

    def release_permit(self, permit_id: int, stored: asyncio.Event) -> None:
        """The job doesn't complete before the permit's end is `stored`."""
        if (held := self._attempt.slot_holder.permits) is not None:
            held.discard(permit_id)
        self._permit_endings = {each for each in self._permit_endings or () if not each.is_set()} | {stored}
        self.has_writes = True

    @contextmanager
    def _waiting_for(
        self, session: object, kind: Awaited, id: int, fail: Callable[[Exception], None]
    ) -> Iterator[None]:
        with ExitStack() as stack:
            if session is self._services.session:
                stack.enter_context(self._services.waits.waiting(self._attempt.slot_holder, kind, id, fail))
                if self._charges is not None and kind != "permit":
                    stack.enter_context(self._charges.awaiting_result(kind, id))
            yield

    @property
    def charges(self) -> Charges:
        if self._charges is None:
            attempt, self.has_writes = self._attempt, True
            self._charges = Charges(self._services.session, attempt.job.timeout, attempt.timeout_paused)
        return self._charges

    def charge_request(self, amount: int, labels: Labels) -> ChargeRequest:
        """A charge of this job, and so of its run, its trees and its account."""
        return ChargeRequest(
            amount,
            job_id=self.job_id,
            claim=self._attempt.claim.token,
            run_id=self._run_id,
            account=self.account,
            tags=self.tags or None,
            labels=labels,
            is_cleanup=self._is_cleanup,
        )

    def inherit(self, account: str | None, tags: dict[str, str] | None) -> None:
        """Give a branch its run's account, unless it has its own, and its run's tags."""
        self._account, self._tags = self._account or account, tags

    async def finish_writes(self) -> None:
        """Close the open charges, and wait until the settles and chunks are stored, even in an outage."""
        with self._attempt.timeout_paused():
            for stored in self._permit_endings or ():
                await stored.wait()
            if self._charges is not None:
                await self._charges.close()
            if self._emitter is not None:
                await self._emitter.flush()

    def _parent_in(self, db: object) -> ParentRun | None:
        if self._run_id is None or db is not self._services.registry.db:
            return None
        attempt = self._attempt
        return ParentRun(
            self._run_id, attempt.step is not None, self._is_cleanup, attempt.stop_reason is not None
        )

    async def _charge(self, amount: int, labels: Labels) -> Settle:
        return (await self.charges.make(self.charge_request(amount, labels))).settle_and_wait

    async def _begin(self, session: Any) -> Any:
        attempt = self._attempt
        if attempt.transaction is None:
            attempt.transaction = HandlerTransaction(session)
        elif session is not attempt.transaction.given:
            raise InvalidTransition("A job has one transaction, and this one has begun another.")
        return await attempt.transaction.begin(self._services.session, attempt.claim.worker_id)

    async def _emit(self, data: str) -> None:
        if self._emitter is None:
            writer, self.has_writes = self._services.session.part(Writer), True
            self._emitter = Emitter(writer, self.job_id, self._attempt.claim.token, self._step_of_job)
        await self._emitter.emit(data)
        # A handler that was told to stop may have lost its job, and learns that at once.
        if self._attempt.stop_reason is not None:
            await self._emitter.flush()
        if self._emitter.is_refused:
            raise job_was_lost(self.job_id)

    async def _attach(self, kind: AttachmentKind, name: str, value: str) -> None:
        attachment = Attachment(*self._owner(kind), name, value, self.job_id, self._attempt.claim.token)
        if not await store_attachment(self._services.session, attachment):
            raise job_was_lost(self.job_id)

    async def _fetch(self, kind: AttachmentKind, name: str) -> str | None:
        return await read_attachment(self._services.session, Attachment(*self._owner(kind), name))

    def _owner(self, kind: AttachmentKind) -> tuple[int, str]:
        if kind != "artifact":
            return self.job_id, kind
        return (
            (self.job_id, "job_artifact") if self.workflow_id is None else (self.workflow_id, "run_artifact")
        )
