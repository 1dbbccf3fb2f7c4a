"""Move runs from outside a worker's loop: for a signal, a cancel, or a handler's transaction."""

from collections.abc import Sequence
from contextlib import suppress

import asyncpg
import msgspec

from queuety_async.errors import DatabaseBusy, NotFound
from queuety_async.jobs.handler import Registry
from queuety_async.store.connections import Queries, SchemaConnection
from queuety_async.store.database import AnyConnection
from queuety_async.values import codec
from queuety_async.workflows.engine.events import RunEvent
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Run
from queuety_async.workflows.storage.commit import MovesDocument, document, is_idle
from queuety_async.workflows.storage.descendants import note_hold
from queuety_async.workflows.storage.planner import Definitions, MoveRequest, plan

LOCK = "SELECT queuety.lock_run($1)"
COMMIT = "SELECT run_ids, woken FROM queuety.commit_alone($1, $2)"
BATCH = 500


class Committed(msgspec.Struct):
    """The reply of `queuety.commit_moves`."""

    run_ids: Sequence[int | None]
    """For each move, its run's id, or `None` if the move was refused."""
    woken: list[int]
    """The other runs that now have something to handle."""


class Moved(msgspec.Struct):
    move: Move
    woken: list[int]


async def commit(connection: Queries, moves: MovesDocument, *, may_wait: bool) -> Committed:
    [row] = await connection.fetch(COMMIT, codec.dump(moves), may_wait)
    return Committed(row["run_ids"], row["woken"] or [])


async def move_run(
    registry: Registry, run_id: int, event: RunEvent, *, is_machine: bool, connection: AnyConnection = None
) -> list[int]:
    """Commit the move that `event` makes, and return the other runs that it gave something to handle."""
    async with registry.db.session.borrow(connection) as borrowed:
        # In a caller's transaction, a deadlock is theirs to handle.
        retried = () if borrowed.connection.is_in_transaction() else (asyncpg.DeadlockDetectedError,)
        with suppress(*retried):
            # The first try takes no lock, and so needs no BEGIN. Only a busy run is locked first.
            if moved := await _try(registry, borrowed, MoveRequest(run_id, [event]), is_machine):
                return moved.woken
        while True:
            with suppress(*retried):
                async with borrowed.transaction():
                    return (await _move_under_lock(registry, borrowed, run_id, event, is_machine)).woken


async def move_within(
    registry: Registry, connection: SchemaConnection, run_id: int, event: RunEvent, known: Run | None
) -> Move:
    """Make the move in an open transaction: from the `known` revision, or else under the run's lock."""
    moved = known and await _try(registry, connection, MoveRequest(run_id, [event], known), None)
    return (moved or await _move_under_lock(registry, connection, run_id, event, None)).move


async def _move_under_lock(
    registry: Registry, connection: SchemaConnection, run_id: int, event: RunEvent, is_machine: bool | None
) -> Moved:
    await connection.fetch(LOCK, run_id)
    while (moved := await _try(registry, connection, MoveRequest(run_id, [event]), is_machine)) is None:
        pass  # a tree filled up, or the deadline passed, since the run was loaded
    return moved


async def _try(
    registry: Registry, connection: SchemaConnection, request: MoveRequest, is_machine: bool | None
) -> Moved | None:
    """`None` if the database refused the move. `is_machine` is what a caller's handle takes the run for."""
    definitions = registry.db.session.part(Definitions)
    await plan(connection, definitions, registry.guards, [request])
    definition = request.run and definitions.get(request.run.definition)
    if definition and is_machine is not None and definition.is_machine != is_machine:
        raise NotFound(
            f"{request.run_id} is the id of a {'machine' if definition.is_machine else 'workflow run'}."
        )
    move = request.decided()
    if is_idle(move):
        return Moved(move, [])
    moves = document([move])
    committed = await commit(connection, moves, may_wait=True)
    # A job's completion is the last thing in its transaction, so only a handle's move needs this note.
    if moves.tree_uses and is_machine is not None:
        await note_hold(connection, moves.tree_uses[0].trees)
    return Moved(move, committed.woken) if request.run_id in committed.run_ids else None


async def move_woken_runs(registry: Registry, run_ids: list[int]) -> None:
    """Move the runs that a move woke, and those that they wake. Any that are busy are left to workers."""
    session = registry.db.session
    waiting = set(run_ids)
    while waiting:
        batch = sorted(waiting.pop() for _ in range(min(BATCH, len(waiting))))
        requests = [MoveRequest(id, []) for id in batch]
        # The caller's own move is stored, so it must not be told that nothing was.
        with suppress(DatabaseBusy):
            await plan(session, session.part(Definitions), registry.guards, requests)
            if moves := [request.move for request in requests if request.move and not is_idle(request.move)]:
                waiting.update((await commit(session, document(moves), may_wait=True)).woken)
