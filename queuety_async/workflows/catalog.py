"""`app.workflows` and `app.machines`: find and dispatch runs, and act on many at once."""

import builtins
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.handler import Registry
from queuety_async.jobs.options import one_of
from queuety_async.recording import recorded_in_bodies
from queuety_async.store.database import AnyConnection
from queuety_async.store.paging import OnProgress, Selection, checked_id, refuse_unknown_filters
from queuety_async.values import codec
from queuety_async.values.tags import checked_tags
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, whole
from queuety_async.workflows.engine.events import Cancel, Retry
from queuety_async.workflows.handle import RunHandle
from queuety_async.workflows.status import RunStatus
from queuety_async.workflows.storage.deletion import delete_unneeded_runs
from queuety_async.workflows.storage.dispatch import RunCall, dispatch_runs
from queuety_async.workflows.storage.many_moves import move_many

H = TypeVar("H", bound=RunHandle[Any])
S = TypeVar("S", bound=RunStatus)

FIND = """
SELECT workflow_id FROM queuety.workflow_dispatch_keys AS k WHERE idempotency_key = $1
    AND NOT EXISTS (SELECT FROM queuety.run_status WHERE id = k.workflow_id AND is_machine <> $2)
"""
ENDED = ("completed", "failed", "cancelled")
IS_UNFINISHED = "finished_at IS NULL AND status <> 'compensating'"
BATCH = 200


class RunFilters(TypedDict, total=False):
    """A run must match all that are given. `None` is the same as leaving one out."""

    status: str | None
    name: str | None
    tags: Mapping[str, str] | None
    account: str | None
    parent_id: int | None
    before: int | None
    """Only ids below this."""


@recorded_in_bodies
class Runs(Generic[H, S]):
    """`app.workflows` or `app.machines`: find runs, and act on many at once."""

    def __init__(self, registry: Registry, handle: type[H], status: type[S]) -> None:
        self._registry = registry
        self._handle = handle
        self._status = status

    def get(self, run_id: int) -> H:
        """Make a run's handle, with no I/O."""
        return self._handle(self._registry, checked_id(run_id, "run"))

    async def dispatch_many(
        self, calls: Iterable[RunCall], *, connection: AnyConnection = None
    ) -> builtins.list[H]:
        """Start all of the runs or none, and return their handles in order."""
        runs = await dispatch_runs(self._registry, map(self._own_kind, calls), connection)
        return [self._handle(self._registry, run.id, created=run.is_new) for run in runs]

    def _own_kind(self, call: RunCall) -> RunCall:
        if isinstance(call, RunCall) and call.bundle.definition.is_machine != self._handle.is_machine:
            definition = call.bundle.definition
            kind = "machine" if definition.is_machine else "workflow"
            raise InvalidDefinition(f"{definition.name!r} is a {kind}. Use app.{kind}s.dispatch_many.")
        return call

    async def find(self, *, idempotency_key: str) -> H | None:
        """The run that was dispatched with this key, if any was."""
        rows = await self._registry.db.fetch(
            FIND, checked_name(idempotency_key, "idempotency_key"), self._handle.is_machine
        )
        return self.get(rows[0][0]) if rows else None

    async def list(self, *, limit: int = 100, **filters: Unpack[RunFilters]) -> builtins.list[S]:
        """The newest runs that match. For the next page, pass the last one's id as `before`."""
        select = self._status.select(self._handle.view, with_state=False)
        return [self._status.of(row) for row in await self._select(filters).page(select, limit)]

    async def count(self, *, limit: int | None = None, **filters: Unpack[RunFilters]) -> int:
        """How many runs match. It stops counting at `limit`."""
        return await self._select(filters).count(limit)

    async def retry_all(self, *, on_progress: OnProgress = None, **filters: Unpack[RunFilters]) -> int:
        """Retry the failed workflow runs that match, but for those that were undone. Returns how many."""
        if self._handle.is_machine:
            raise InvalidDefinition("A machine can't be retried. Dispatch a new one.")
        status = _status_to("retry", filters, ("failed",))
        retry = partial(move_many, self._registry, Retry(), False)
        return await self._select(filters | {"status": status}).apply(retry, BATCH, on_progress)

    async def cancel_all(
        self, *, descendants: bool = False, on_progress: OnProgress = None, **filters: Unpack[RunFilters]
    ) -> int:
        """Cancel the unfinished runs that match, and return how many.

        With `descendants`, all that is below a run that matches is cancelled too, even if that run has ended.
        """
        runs, event = self._select(filters), Cancel("cancel_all() was called.", descendants)
        cancel = partial(move_many, self._registry, event, self._handle.is_machine)
        if not descendants and str(filters.get("status")).strip().lower() in ENDED:
            raise InvalidDefinition(
                f"Runs that are {filters['status']} have ended, so they can't be cancelled."
            )
        if descendants:
            await runs.where(f"NOT ({IS_UNFINISHED}) AND queuety.has_descendants(id)").apply(
                cancel, BATCH, None
            )
        return await runs.where(IS_UNFINISHED).apply(cancel, BATCH, on_progress)

    async def purge(
        self, *, older_than: Duration = 0, on_progress: OnProgress = None, **filters: Unpack[RunFilters]
    ) -> int:
        """Delete the runs that match and have one final `status`, by default completed. Returns how many.

        Those that another run needs are spared.
        """
        status = _status_to("purge", filters, ENDED)
        runs = await self._select(filters | {"status": status}).ended_before(older_than)
        return await runs.apply(partial(delete_unneeded_runs, self._registry.db), BATCH, on_progress)

    def _select(self, filters: RunFilters) -> Selection:
        refuse_unknown_filters(filters, RunFilters)
        status, name, tags = filters.get("status"), filters.get("name"), filters.get("tags")
        account, parent_id, before = filters.get("account"), filters.get("parent_id"), filters.get("before")
        statuses = tuple(self._status.__annotations__["status"])
        conditions = {
            "status = {}": None if status is None else one_of(status, "status", statuses),
            "name = {}": None if name is None else checked_name(name, "name"),
            "tags @> {}::text::jsonb": codec.dump(checked_tags(tags)) if tags else None,
            "account = {}": None if account is None else checked_name(account, "account"),
            "parent_id = {}": None if parent_id is None else checked_id(parent_id, "run"),
            "id < {}": None if before is None else whole(before, "before", minimum=0),
        }
        return Selection(self._registry.db, self._handle.view, conditions)


def _status_to(verb: str, filters: RunFilters, statuses: tuple[str, ...]) -> str:
    """The first of `statuses` is the default."""
    status = filters.get("status")
    return statuses[0] if status is None else one_of(status, f"the status to {verb}", statuses)
