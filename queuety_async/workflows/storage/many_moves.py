"""Send one event to many runs, for `cancel_all` and `retry_all`."""

from contextlib import suppress

import asyncpg

from queuety_async.errors import InvalidTransition, NeedsOtherCode, NotFound
from queuety_async.jobs.handler import Registry
from queuety_async.workflows.engine.events import RunEvent
from queuety_async.workflows.engine.run import read_progress
from queuety_async.workflows.storage.commit import document, is_idle
from queuety_async.workflows.storage.mover import commit, move_run, move_woken_runs
from queuety_async.workflows.storage.planner import Definitions, MoveRequest, plan

REFUSALS = (InvalidTransition, NeedsOtherCode, NotFound)
MOST_JOBS_IN_ONE_COMMIT = 2000


async def move_many(registry: Registry, event: RunEvent, is_machine: bool, run_ids: list[int]) -> int:
    """Returns how many of the runs, whose ids are sorted, took the event. Those that refuse it are skipped.

    They share one commit, which waits for no lock. A run that is busy or large then makes its move alone.
    """
    session = registry.db.session
    requests = {run_id: MoveRequest(run_id, [event]) for run_id in run_ids}
    await plan(
        session, session.part(Definitions), registry.guards, list(requests.values()), skips_large_states=True
    )
    together, alone, jobs = {}, [], 0
    for run_id, request in requests.items():
        if (move := request.move) is None:
            if not isinstance(request.error, REFUSALS):
                alone.append(run_id)
        elif not is_idle(move):
            size = len(move.jobs) + read_progress(move.run.progress).jobs
            if jobs + size <= MOST_JOBS_IN_ONE_COMMIT:
                together[run_id], jobs = move, jobs + size
            else:
                alone.append(run_id)

    moved: set[int | None] = set()
    woken: list[int] = []
    if together:
        with suppress(asyncpg.DeadlockDetectedError):
            committed = await commit(session, document(list(together.values())), may_wait=False)
            moved, woken = set(committed.run_ids) - {None}, committed.woken
    for run_id in sorted([*alone, *(together.keys() - moved)]):
        with suppress(*REFUSALS):
            woken += await move_run(registry, run_id, event, is_machine=is_machine)
            moved.add(run_id)
    await move_woken_runs(registry, woken)
    return len(moved)
