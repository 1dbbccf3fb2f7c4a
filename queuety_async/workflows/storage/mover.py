"""Move one run from outside a worker's exchange: a signal, a cancel, or a handler's transaction."""

from contextlib import suppress
from typing import Any

import asyncpg

from queuety_async.errors import NotFound
from queuety_async.jobs.handler import Registry
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.database import AnyConnection
from queuety_async.values import codec
from queuety_async.workflows.engine.events import Event
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Run
from queuety_async.workflows.storage.commit import document, is_idle
from queuety_async.workflows.storage.descendants import note_hold
from queuety_async.workflows.storage.planner import Definitions, Errand, plan

LOCK = "SELECT queuety.lock_run($1)"
COMMIT = "SELECT ids, woken FROM queuety.commit_alone($1, $2)"
BATCH = 500


async def move_run(
    registry: Registry,
    run_id: int,
    event: Event,
    *,
    is_machine: bool,
    connection: AnyConnection = None,
    **wants: Any,
) -> list[int]:
    """Commit the move that `event` makes, and return the other runs that it gave something to see to."""
    async with registry.db.session.borrow(connection) as link:
        # In a caller's transaction, a deadlock is theirs to handle.
        passing = () if link.connection.is_in_transaction() else (asyncpg.DeadlockDetectedError,)
        with suppress(*passing):
            # A first try takes no lock, and so no BEGIN. Only a busy run needs its turn.
            if (
                moved := await _try(registry, link, Errand(run_id, [event], **wants), is_machine)
            ) is not None:
                return moved[1]
        while True:
            with suppress(*passing):
                async with link.transaction():
                    return (await _take_turn(registry, link, run_id, event, is_machine, wants))[1]


async def move_within(
    registry: Registry, link: SchemaConnection, run_id: int, event: Event, known: Run | None
) -> Move:
    """Make the move in an open transaction: from the `known` revision, or else under the run's lock."""
    if known is not None and (moved := await _try(registry, link, Errand(run_id, [event], known), None)):
        return moved[0]
    return (await _take_turn(registry, link, run_id, event, None, {}))[0]


async def _take_turn(
    registry: Registry,
    link: SchemaConnection,
    run_id: int,
    event: Event,
    is_machine: bool | None,
    wants: dict[str, Any],
) -> tuple[Move, list[int]]:
    await link.fetch(LOCK, run_id)
    while (moved := await _try(registry, link, Errand(run_id, [event], **wants), is_machine)) is None:
        pass  # a tree filled up, or the deadline passed, since the run was loaded
    return moved


async def _try(
    registry: Registry, link: SchemaConnection, errand: Errand, is_machine: bool | None
) -> tuple[Move, list[int]] | None:
    definitions = registry.db.session.part(Definitions)
    await plan(link, definitions, registry.guards, [errand])
    definition = errand.run and definitions.get(errand.run.definition)
    if definition and is_machine is not None and definition.is_machine != is_machine:
        raise NotFound(
            f"{errand.run_id} is the id of a {'machine' if definition.is_machine else 'workflow run'}."
        )
    move = errand.decided()
    if is_idle(move):
        return move, []
    changes = document([move])
    [(ids, woken)] = await link.fetch(COMMIT, codec.dump(changes), True)
    if "tree_uses" in changes and move.run.trees and is_machine is not None:  # nothing follows a completion
        await note_hold(link, move.run.trees)
    return (move, woken or []) if ids[0] else None


async def follow(registry: Registry, run_ids: list[int]) -> None:
    """See to runs that a move woke, and to those that they wake. Workers get to any that are busy."""
    session = registry.db.session
    waiting = set(run_ids)
    while waiting:
        errands = [Errand(id, []) for id in sorted(waiting.pop() for _ in range(min(BATCH, len(waiting))))]
        await plan(session, session.part(Definitions), registry.guards, errands)
        moves: list[Move] = [errand.move for errand in errands if errand.move and not is_idle(errand.move)]
        if moves:
            with suppress(asyncpg.DeadlockDetectedError):
                [(_, woken)] = await session.fetch(COMMIT, codec.dump(document(moves)), True)
                waiting.update(woken or ())
