"""`app.workflows` and `app.machines`: find, dispatch and remove runs."""

import builtins
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.handler import Registry
from queuety_async.jobs.options import one_of
from queuety_async.recording import recorded_in_bodies
from queuety_async.store.database import AnyConnection
from queuety_async.store.paging import checked_id, fetch_page
from queuety_async.values import codec
from queuety_async.values.tags import checked_tags
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, seconds
from queuety_async.workflows.handle import RunHandle
from queuety_async.workflows.status import RunStatus
from queuety_async.workflows.storage.deletion import delete_unneeded_runs
from queuety_async.workflows.storage.dispatch import RunCall, dispatch_runs

H = TypeVar("H", bound=RunHandle[Any])
S = TypeVar("S", bound=RunStatus)

FIND = """
SELECT workflow_id FROM queuety.workflow_dispatch_keys AS k WHERE idempotency_key = $1
    AND NOT EXISTS (SELECT FROM queuety.run_status WHERE id = k.workflow_id AND is_machine <> $2)
"""
PURGE = """
WITH batch AS (
    SELECT max(id) AS last, array_agg(id) AS ids
    FROM (
        SELECT id FROM queuety.{view}
        WHERE id > $1 AND status = $2 AND finished_at <= queuety.now() - $3 * interval '1 second'
            AND ($4::text IS NULL OR name = $4)
        ORDER BY id LIMIT 200
    ) AS found
)
SELECT last, ids FROM batch WHERE last IS NOT NULL
"""


@recorded_in_bodies
class Runs(Generic[H, S]):
    def __init__(self, registry: Registry, handle: type[H], status: type[S]) -> None:
        self._registry = registry
        self._handle = handle
        self._status = status

    def get(self, run_id: int) -> H:
        """A handle, with no I/O."""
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

    async def list(
        self,
        *,
        status: str | None = None,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
        account: str | None = None,
        parent_id: int | None = None,
        before: int | None = None,
        limit: int = 100,
    ) -> builtins.list[S]:
        """The newest runs that match. For the next page, pass the last one's id as `before`."""
        statuses = tuple(self._status.__annotations__["status"])
        filters = {
            "status = {}": None if status is None else one_of(status, "status", statuses),
            "name = {}": None if name is None else checked_name(name, "name"),
            "tags @> {}::text::jsonb": codec.dump(checked_tags(tags)) if tags else None,
            "account = {}": None if account is None else checked_name(account, "account"),
            "parent_id = {}": None if parent_id is None else checked_id(parent_id, "run"),
        }
        select = self._status.select(self._handle.view, with_state=False)
        return [
            self._status.of(row)
            for row in await fetch_page(self._registry.db, select, filters, before, limit)
        ]

    async def purge(
        self,
        *,
        status: str = "completed",
        older_than: Duration = 0,
        name: str | None = None,
        on_progress: Callable[[int], object] | None = None,
    ) -> int:
        """Delete ended runs of one status, but for those that another run needs, and return how many."""
        status = one_of(status, "the status to purge", ("completed", "failed", "cancelled"))
        age = seconds(older_than, "older_than", allow_zero=True)
        name = None if name is None else checked_name(name, "name")
        last = count = 0
        while rows := await self._registry.db.fetch(
            PURGE.format(view=self._handle.view), last, status, age, name
        ):
            last, count = rows[0][0], count + await delete_unneeded_runs(self._registry.db, rows[0][1])
            if on_progress is not None:
                on_progress(count)
        return count
