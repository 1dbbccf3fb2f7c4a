"""Let concurrent signals share a load and a commit."""

from contextlib import suppress
from typing import NamedTuple

import asyncpg

from queuety_async.jobs.handler import Registry
from queuety_async.store.batcher import Batcher
from queuety_async.store.database import Session
from queuety_async.workflows.engine.events import Signal
from queuety_async.workflows.storage.commit import document, is_idle
from queuety_async.workflows.storage.mover import commit
from queuety_async.workflows.storage.planner import Definitions, MoveRequest, plan


class _Sending(NamedTuple):
    registry: Registry
    run_id: int
    signal: Signal
    is_machine: bool


async def try_shared(registry: Registry, run_id: int, signal: Signal, is_machine: bool) -> bool:
    """False if nothing was stored, because the signal is refused, or would hold up the others.

    Its sender then makes the move alone, and gets the error or waits for the run's lock.
    """
    sending = _Sending(registry, run_id, signal, is_machine)
    return await registry.db.session.part(_batcher).submit(sending, len(signal.payload))


def _batcher(session: Session) -> Batcher[_Sending, bool]:
    return Batcher(session, lambda sendings: _send(session, sendings))


async def _send(session: Session, sendings: list[_Sending]) -> list[bool]:
    """Only the first signal to each run is tried, since a run makes one move in a commit."""
    firsts = {sending.run_id: sending for sending in reversed(sendings)}
    requests = {id: MoveRequest(id, [firsts[id].signal]) for id in sorted(firsts)}
    await plan(
        session.dedicated,
        session.part(Definitions),
        sendings[0].registry.guards,
        list(requests.values()),
        skips_large_states=True,
    )
    moves = [
        move
        for id, request in requests.items()
        if (move := request.move) is not None
        and move.definition.is_machine == firsts[id].is_machine
        and not is_idle(move)
    ]
    moved: set[int | None] = set()
    if moves:
        with suppress(asyncpg.DeadlockDetectedError):
            moved.update((await commit(session.dedicated, document(moves), may_wait=False)).run_ids)
    return [sending.run_id in moved and sending is firsts[sending.run_id] for sending in sendings]
