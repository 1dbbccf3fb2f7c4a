"""A reference to one run."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, ClassVar, Generic, Self, TypedDict, TypeVar, Unpack

from queuety_async.errors import (
    InvalidDefinition,
    InvalidPayload,
    InvalidTransition,
    NotFound,
    WorkflowFailed,
)
from queuety_async.jobs import streams
from queuety_async.jobs.handler import Registry
from queuety_async.recording import recorded_in_bodies
from queuety_async.spend.owner import checked_detached
from queuety_async.store.connections import Queries
from queuety_async.store.database import AnyConnection, Session
from queuety_async.store.waiters import Endings
from queuety_async.values import codec
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration
from queuety_async.workflows.building.blueprint import checked_limit
from queuety_async.workflows.engine import events
from queuety_async.workflows.engine.definition import LIMITS
from queuety_async.workflows.engine.state import State, encode_object
from queuety_async.workflows.status import RunStatus, TimelineEntry, WorkflowStatus, why_it_ended
from queuety_async.workflows.storage import history
from queuety_async.workflows.storage.dispatch import dispatch_run, dispatch_runs
from queuety_async.workflows.storage.mover import move_run, move_woken_runs
from queuety_async.workflows.storage.signals import try_shared

S = TypeVar("S", bound=RunStatus)

DELETE = """
SELECT CASE WHEN finished_at IS NULL THEN 'it has not ended; cancel it first'
    WHEN EXISTS (SELECT FROM queuety.waits WHERE run_id = $1) THEN 'another run is waiting for it'
    WHEN EXISTS (SELECT FROM queuety.jobs WHERE run_id = $1) THEN 'one of its handlers is still stopping'
    WHEN EXISTS (SELECT FROM queuety.jobs WHERE parent_run_id = $1)
        THEN 'a job that it dispatched is unfinished; cancel its descendants first'
    WHEN EXISTS (SELECT FROM queuety.runs WHERE id = r.parent_id) AND EXISTS (
        WITH RECURSIVE below AS (
            SELECT r.id, r.finished_at
            UNION ALL
            SELECT c.id, c.finished_at FROM queuety.runs AS c JOIN below ON c.parent_id = below.id
        ) SELECT FROM below WHERE finished_at IS NULL
    ) THEN 'it links an unfinished run to its tree; cancel its descendants first'
    WHEN queuety.delete_runs(ARRAY[id]) = 0 THEN 'it is being changed; try again' END
FROM queuety.runs AS r WHERE id = $1
"""


class Limits(TypedDict, total=False):
    """`None` removes a limit."""

    max_transitions: int | None
    max_for_each_items: int | None
    max_state_bytes: int | None
    max_cost_units: int | None
    max_started_workflows: int | None
    max_spend: int | None
    max_tree_cost_units: int | None
    max_tree_spend: int | None
    max_tree_workflows: int | None


def _endings(session: Session) -> Endings:
    return Endings(session, "runs")


@recorded_in_bodies
class RunHandle(Generic[S]):
    """What can be done with a workflow run and with a machine alike. Holding one costs nothing."""

    __slots__ = ("_decode", "_registry", "created", "id")

    status_type: type[S]
    view: ClassVar[str]
    is_machine: ClassVar[bool]

    def __init__(
        self,
        registry: Registry,
        id: int,
        *,
        created: bool = False,
        decode: Callable[[str], Any] = codec.decode,
    ) -> None:
        self._decode = decode
        self._registry = registry
        self.id: int = id
        self.created = created
        """Whether the dispatch that returned this handle made the run."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunHandle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    async def status(self) -> S:
        """Read its status, state and error, and its use of each limit."""
        return await self._status(self._registry.db)

    async def result(self, timeout: Duration | None = None) -> State:
        """The final state. Raises `WorkflowFailed` if it fails or is cancelled, or `TimeoutError`."""
        _, status, error, state = await self._registry.db.session.part(_endings).wait(self.id, timeout)
        if status is None:
            raise self._not_found()
        if status != "completed":
            raise WorkflowFailed(why_it_ended(self.id, status, error))
        final: State = self._decode(state)
        return final

    async def cancel(self, *, descendants: bool = False) -> None:
        """Stop it, and undo the steps that it started. With `descendants`, the whole tree below it too."""
        await move_woken_runs(
            self._registry, await self._move(events.Cancel("cancel() was called.", descendants))
        )

    async def set_limits(self, **limits: Unpack[Limits]) -> None:
        """Change its limits from now on. A tree limit changes the nearest tree that it counts against."""
        if not limits or limits.keys() - LIMITS:
            raise InvalidDefinition(
                f"set_limits takes one or more of {', '.join(LIMITS)}; got {', '.join(limits) or 'none'}."
            )
        await self._move(
            events.SetLimits(
                {
                    name: None if limit is None else checked_limit(name, limit)
                    for name, limit in limits.items()
                }
            )
        )

    async def timeline(self) -> list[TimelineEntry]:
        """All that has happened to it, in order."""
        async with self._snapshot() as connection:
            return await history.timeline(connection, self.id)

    async def state_at(self, number: int) -> State:
        """The state after a transition of the timeline. 0 is the initial state."""
        async with self._snapshot() as connection:
            state: State = codec.decode(await history.state_at(connection, self.id, number))
        return state

    async def export(self) -> dict[str, Any]:
        """One JSON document: the status, definition, state, history, signals and artifacts."""
        async with self._snapshot() as connection:
            return await history.export(connection, await self._status(connection))

    async def artifacts(self) -> dict[str, Any]:
        """Read what its handlers stored with `put_artifact`, by name."""
        await self._root_id()
        return await streams.read_artifacts(self._registry.db, "run_artifact", self.id)

    async def stream(
        self, *, after: int | None = None, descendants: bool = False
    ) -> AsyncIterator[streams.Chunk]:
        """What its handlers emit, in order, until it ends. `after=` resumes with no gap or repeat."""
        root_id = await self._root_id()
        scope: streams.Scope = "run" if not descendants else "tree" if root_id == self.id else "subtree"
        async for chunk in streams.read_stream(self._registry.db, scope, self.id, root_id, after):
            yield chunk

    async def delete(self) -> None:
        """Remove an ended run and all that it stored. Its idempotency key stays taken."""
        await self._root_id()
        for (why,) in await self._registry.db.fetch(DELETE, self.id):
            if why is not None:
                raise InvalidTransition(f"Run {self.id} can't be deleted: {why}.")

    async def _send(self, name: str, payload: object, key: str | None, connection: AnyConnection) -> None:
        noun = "event" if self.is_machine else "signal"
        name = checked_name(name, f"the {noun}'s name", InvalidPayload)
        key = None if key is None else checked_name(key, "idempotency_key", InvalidPayload)
        signal = events.Signal(name, encode_object(payload, f"The {noun} {name!r}"), key)
        if connection is not None or not await try_shared(self._registry, self.id, signal, self.is_machine):
            await self._move(signal, connection)

    async def _move(self, event: events.RunEvent, connection: AnyConnection = None) -> list[int]:
        return await move_run(
            self._registry, self.id, event, is_machine=self.is_machine, connection=connection
        )

    async def _status(self, connection: Queries) -> S:
        for row in await connection.fetch(
            self.status_type.select(self.view, with_state=True) + " WHERE id = $1", self.id
        ):
            return self.status_type.of(row)
        raise self._not_found()

    @asynccontextmanager
    async def _snapshot(self) -> AsyncIterator[Queries]:
        """A view of one moment, at which the run exists."""
        async with self._registry.db.session.borrow() as connection, connection.snapshot():
            await self._root_id(connection)
            yield connection

    async def _root_id(self, connection: Queries | None = None) -> int:
        for (root_id,) in await (connection or self._registry.db).fetch(
            f"SELECT root_id FROM queuety.{self.view} WHERE id = $1", self.id
        ):
            return int(root_id)
        raise self._not_found()

    def _not_found(self) -> NotFound:
        noun = "machine" if self.is_machine else "workflow run"
        return NotFound(f"There is no {noun} {self.id}. It may be purged, or its transaction not committed.")


@recorded_in_bodies
class WorkflowHandle(RunHandle[WorkflowStatus]):
    """The handle of a run of a definition or a durable function."""

    __slots__ = ()

    status_type = WorkflowStatus
    view = "workflow_status"
    is_machine = False

    async def signal(
        self,
        name: str,
        payload: object = None,
        *,
        idempotency_key: str | None = None,
        connection: AnyConnection = None,
    ) -> None:
        """Store a signal. One that ends a wait has moved the run on when this returns.

        If that move would pass a limit, this raises `BudgetExceeded`, and the run keeps waiting.
        """
        await self._send(name, payload, idempotency_key, connection)

    async def pause(self) -> None:
        """Let the current step finish, and hold the next."""
        await self._move(events.Pause())

    async def resume(self) -> None:
        """End a pause."""
        await self._move(events.Resume())

    async def retry(self) -> None:
        """Restart a failed run at the step or call that failed. What succeeded is not run again."""
        await self._move(events.Retry())

    async def fork(self, at: int | None = None, *, detached: bool = False) -> Self:
        """Start a new run from a transition, by default the last, with the counters as they were.

        Its `spend` starts at 0, but what this run had spent by then counts against its limits.
        """
        async with self._snapshot() as connection:
            number = (await self._status(connection)).budget.transitions if at is None else at
            call = await history.fork_at(connection, self.id, number)
        call.is_detached = checked_detached(detached)
        if call.bundle.definition.is_durable:
            async with self._registry.db.session.borrow() as connection, connection.transaction():
                [fork] = await dispatch_runs(self._registry, [call], connection.connection)
                await history.copy_record(connection, self.id, fork.id, call)
        else:
            fork = await dispatch_run(self._registry, call)
        return type(self)(self._registry, fork.id, created=True, decode=self._decode)
