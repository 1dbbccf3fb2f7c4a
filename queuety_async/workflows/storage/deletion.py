"""Delete ended runs, and the old part of the history of runs that live long."""

from datetime import datetime

from queuety_async.errors import NeedsOtherCode
from queuety_async.store.connections import Queries
from queuety_async.workflows.engine.definition import read_definition
from queuety_async.workflows.engine.run import read_progress
from queuety_async.workflows.storage.history import READ_RUN, replayed

DELETE = "SELECT deleted, has_more FROM queuety.delete_unneeded_runs($1)"
FIND_LONG_HISTORIES = "SELECT run_ids, function_ids, last_id FROM queuety.find_long_histories($1, $2, $3)"
READ_OLD_ENTRIES = "SELECT * FROM queuety.read_old_entries($1, $2, $3)"
TRIM_HISTORY = "SELECT queuety.trim_history($1, $2, $3, $4)"
TRIM_JOBS = "SELECT queuety.trim_jobs($1, $2, $3)"

FEWEST_KEPT_ENTRIES = 20
KEPT_ENTRIES_PER_STEP = 3
"""Enough that a run which makes no loop keeps its whole history, however long it waits."""


async def delete_unneeded_runs(database: Queries, run_ids: list[int]) -> int:
    """Delete those of the ended runs that nothing needs, and return how many."""
    while True:
        [reply] = await database.fetch(DELETE, run_ids)
        if not reply["has_more"]:
            return int(reply["deleted"])


async def trim_histories(
    database: Queries, before: datetime, failed_before: datetime | None, keys_before: datetime | None
) -> None:
    """Delete what unfinished runs did before that time, but for the newest entries of each."""
    after_id = 0
    while after_id is not None:
        [page] = await database.fetch(FIND_LONG_HISTORIES, before, FEWEST_KEPT_ENTRIES, after_id)
        for run_id in page["run_ids"] or ():
            if (until := await _trim_history(database, run_id, before, keys_before)) is not None:
                await _trim_jobs(database, run_id, until, failed_before)
        for run_id in page["function_ids"] or ():
            await _trim_jobs(database, run_id, before, failed_before)
        after_id = page["last_id"]


async def _trim_jobs(database: Queries, run_id: int, until: datetime, failed_before: datetime | None) -> None:
    has_more = True
    while has_more:
        [(has_more,)] = await database.fetch(TRIM_JOBS, run_id, until, failed_before)


async def _trim_history(
    database: Queries, run_id: int, before: datetime, keys_before: datetime | None
) -> datetime | None:
    """Returns the time of the last entry that went."""
    until = None
    for run in await database.fetch(READ_RUN, run_id):
        try:
            definition, progress = read_definition(run["document"]), read_progress(run["progress"])
        except NeedsOtherCode:
            break  # A worker that understands the run will trim it.
        kept = max(FEWEST_KEPT_ENTRIES, KEPT_ENTRIES_PER_STEP * len(definition.steps))
        while (
            len(entries := await database.fetch(READ_OLD_ENTRIES, run_id, before, progress.entries - kept))
            > 1
        ):
            state, until = replayed(run["initial_state"], entries), entries[-1]["at"]
            await database.fetch(TRIM_HISTORY, run_id, entries[-1]["position"], state, keys_before)
    return until
