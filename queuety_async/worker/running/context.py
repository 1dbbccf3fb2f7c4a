"""What `current()` gives the handler of a claimed job."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from queuety_async.context import AttachmentKind, Context
from queuety_async.errors import BudgetExceeded, InvalidTransition
from queuety_async.values import codec
from queuety_async.worker.running.attempt import Attempt
from queuety_async.worker.running.services import Services
from queuety_async.worker.running.transaction import HandlerTransaction

CHARGE = "SELECT id, refusal FROM queuety.charge($1, $2, $3, $4, $5)"
SETTLE = "SELECT queuety.settle_charge($1, $2, $3)"
ATTACH = """
INSERT INTO queuety.attachments SELECT $3, $4, $5, $6 WHERE queuety.holds_claim($1, $2)
ON CONFLICT (owner_id, kind, name) DO UPDATE SET value = excluded.value RETURNING true
"""
FETCH = "SELECT queuety.read_attachment($1, $2, $3)"


def job_was_lost(job_id: int) -> InvalidTransition:
    return InvalidTransition(f"Job {job_id} was cancelled or taken back, so it can store nothing more.")


class JobContext(Context):
    # A plain job leaves these as they are, so they cost it nothing.
    workflow_id = None
    step_name = None
    index = None
    error = None

    def __init__(self, attempt: Attempt, services: Services) -> None:
        job = attempt.job
        self.job_id, self.name, self.attempt, self.trace = job.id, job.handler, job.attempt, job.trace
        if (step := attempt.step) is not None:
            self.workflow_id, self.step_name, self.index = step.run_id, step.step_name, step.index
        self._attempt = attempt
        self._services = services

    @property
    def resources(self) -> Any:
        return self._services.session.resources

    def _parent_in(self, db: object) -> int | None:
        if self.workflow_id is None or db is not self._services.registry.db:
            return None
        if self._attempt.stop_reason is not None:
            raise job_was_lost(self.job_id)
        return self.workflow_id

    async def _charge(self, amount: int) -> Callable[[int], Awaitable[None]]:
        services, run_id, step = self._services, self.workflow_id, self._attempt.step
        is_checked = step is None or step.role != "undo"
        [(charge_id, refusal)] = await services.fetch(
            CHARGE, self.job_id, self._attempt.claim.token, run_id, amount, is_checked
        )
        if refusal is not None:
            budget, limit, needed = codec.decode(refusal)
            raise BudgetExceeded(budget, limit, needed, f"for a charge of {amount}")
        if charge_id is None:
            raise job_was_lost(self.job_id)

        async def settle(actual: int) -> None:
            # The money is spent, so a cancellation must not keep it from being counted.
            await asyncio.shield(services.fetch(SETTLE, charge_id, run_id, actual))

        return settle

    async def _begin(self, session: Any) -> Any:
        attempt = self._attempt
        if attempt.transaction is None:
            attempt.transaction = HandlerTransaction(session)
        elif session is not attempt.transaction.given:
            raise InvalidTransition("A job has one transaction, and this one has begun another.")
        return await attempt.transaction.begin(self._services.session, attempt.claim.worker_id)

    async def _emit(self, data: str) -> None:
        if not await self._services.emit(self.job_id, self._attempt.claim.token, data):
            raise job_was_lost(self.job_id)

    async def _attach(self, kind: AttachmentKind, name: str, value: str) -> None:
        claim = self._attempt.claim.token
        if not await self._services.fetch(ATTACH, self.job_id, claim, *self._owner(kind), name, value):
            raise job_was_lost(self.job_id)

    async def _fetch(self, kind: AttachmentKind, name: str) -> str | None:
        rows = await self._services.fetch(FETCH, *self._owner(kind), name)
        return rows[0][0] if rows else None

    def _owner(self, kind: AttachmentKind) -> tuple[int, str]:
        if kind != "artifact":
            return self.job_id, kind
        return (
            (self.job_id, "job_artifact") if self.workflow_id is None else (self.workflow_id, "run_artifact")
        )
