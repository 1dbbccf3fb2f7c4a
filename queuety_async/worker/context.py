"""The context of a claimed job: what `current()` gives its handler."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Literal

from queuety_async.context import AttachmentKind, Context
from queuety_async.errors import BudgetExceeded, InvalidTransition
from queuety_async.values import codec
from queuety_async.worker.services import Services
from queuety_async.worker.transaction import HandlerTransaction

if TYPE_CHECKING:
    from queuety_async.worker.execution import Batch

CHARGE = "SELECT id, refusal FROM queuety.charge($1, $2, $3, $4, $5)"
SETTLE = "SELECT queuety.settle_charge($1, $2, $3)"
ATTACH = """
INSERT INTO queuety.attachments SELECT $3, $4, $5, $6 WHERE queuety.holds_claim($1, $2)
ON CONFLICT (owner_id, kind, name) DO UPDATE SET value = excluded.value RETURNING true
"""
FETCH = "SELECT queuety.read_attachment($1, $2, $3)"

StopReason = Literal["timeout", "cancelled", "release"]


class ClaimedContext(Context):
    # Most jobs leave these as they are, so they cost them nothing.
    workflow_id = None
    step_name = None
    index = None
    error = None
    trace: str | None = None
    role: str | None = None
    stop_reason: StopReason | None = None
    open_transaction: HandlerTransaction | None = None

    claim: int
    services: Services
    batch: "Batch"

    @property
    def resources(self) -> Any:
        return self.services.session.resources

    def _parent_in(self, db: object) -> int | None:
        if self.workflow_id is None or db is not self.services.registry.db:
            return None
        if self.stop_reason is not None:
            raise self.refusal()
        return self.workflow_id

    async def _charge(self, amount: int) -> Callable[[int], Awaitable[None]]:
        services, run_id = self.services, self.workflow_id
        [(charge_id, refusal)] = await services.fetch(
            CHARGE, self.job_id, self.claim, run_id, amount, self.role != "undo"
        )
        if refusal is not None:
            budget, limit, needed = codec.decode(refusal)
            raise BudgetExceeded(budget, limit, needed, f"for a charge of {amount}")
        if charge_id is None:
            raise self.refusal()

        async def settle(actual: int) -> None:
            # The money is spent, so a cancellation must not keep it from being counted.
            await asyncio.shield(services.fetch(SETTLE, charge_id, run_id, actual))

        return settle

    async def _begin(self, session: Any) -> Any:
        if self.open_transaction is None:
            self.open_transaction = HandlerTransaction(session)
        elif session is not self.open_transaction.given:
            raise InvalidTransition("A job has one transaction, and this one has begun another.")
        return await self.open_transaction.begin(self.services.session, self.batch.worker_id)

    async def _emit(self, data: str) -> None:
        if not await self.services.emit(self.job_id, self.claim, data):
            raise self.refusal()

    async def _attach(self, kind: AttachmentKind, name: str, value: str) -> None:
        if not await self.services.fetch(ATTACH, self.job_id, self.claim, *self._owner(kind), name, value):
            raise self.refusal()

    async def _fetch(self, kind: AttachmentKind, name: str) -> str | None:
        rows = await self.services.fetch(FETCH, *self._owner(kind), name)
        return rows[0][0] if rows else None

    def _owner(self, kind: AttachmentKind) -> tuple[int, str]:
        if kind != "artifact":
            return self.job_id, kind
        return (
            (self.job_id, "job_artifact") if self.workflow_id is None else (self.workflow_id, "run_artifact")
        )

    def refusal(self) -> InvalidTransition:
        return InvalidTransition(
            f"Job {self.job_id} was cancelled or taken back, so it can store nothing more."
        )
