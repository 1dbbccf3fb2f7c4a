"""Let concurrent signals share a load and a commit."""

from contextlib import suppress
from typing import NamedTuple

import asyncpg

from queuety_async.jobs.handler import Registry
from queuety_async.store.batcher import Batcher
from queuety_async.store.database import Session
from queuety_async.values import codec
from queuety_async.workflows.engine.events import Signal
from queuety_async.workflows.storage.commit import document, is_idle
from queuety_async.workflows.storage.mover import COMMIT
from queuety_async.workflows.storage.planner import Definitions, Errand, plan


class _Request(NamedTuple):
    registry: Registry
    run_id: int
    signal: Signal
    is_machine: bool


async def try_shared(registry: Registry, run_id: int, signal: Signal, is_machine: bool) -> bool:
    """False if nothing was stored, because the signal is refused, or would hold up the others.

    Its sender then makes the move alone, and gets the error or waits its turn.
    """
    request = _Request(registry, run_id, signal, is_machine)
    return await registry.db.session.part(_batcher).submit(request, len(signal.payload))


def _batcher(session: Session) -> Batcher[_Request, bool]:
    return Batcher(session, lambda requests: _send(session, requests))


async def _send(session: Session, requests: list[_Request]) -> list[bool]:
    definitions = session.part(Definitions)
    firsts = {request.run_id: request for request in reversed(requests)}
    errands = [Errand(id, [firsts[id].signal], key=firsts[id].signal.key) for id in sorted(firsts)]
    await plan(session.dedicated, definitions, requests[0].registry.guards, errands, is_light=True)
    moves = [
        move
        for errand in errands
        if (move := errand.move) is not None
        and move.definition.is_machine == firsts[errand.run_id].is_machine
        and not is_idle(move)
    ]
    moved: set[int] = set()
    if moves:
        with suppress(asyncpg.DeadlockDetectedError):
            [(ids, _)] = await session.dedicated.fetch(COMMIT, codec.dump(document(moves)), False)
            moved.update(ids)
    return [request.run_id in moved and request is firsts[request.run_id] for request in requests]
