"""Delete what has been kept long enough, in small batches that hold up no other work."""

from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import asyncpg

from queuety_async.errors import DatabaseBusy
from queuety_async.store.connections import Queries
from queuety_async.values.retention import Retention
from queuety_async.workflows.storage.deletion import delete_unneeded_runs, trim_histories

NOW = "SELECT queuety.now()"
DELETE_RECORDS = "SELECT queuety.delete_expired_records()"
DELETE_CHARGES = "SELECT queuety.purge_ledger($1)"
DELETE_COMPLETED_JOBS = "SELECT queuety.delete_completed_jobs($1)"
DELETE_UNSUCCESSFUL_JOBS = "SELECT queuety.delete_unsuccessful_jobs($1, $2, $3)"
FIND_RUNS = "SELECT * FROM queuety.find_expired_runs($1, $2, $3, $4)"
DELETE_TREES = "SELECT queuety.delete_unused_trees($1)"
DELETE_KEYS = "SELECT queuety.delete_old_keys($1, $2)"
FIND_DEFINITIONS = "SELECT queuety.find_old_definitions($1)"
MARK_DEFINITIONS = "SELECT queuety.mark_definitions_of_runs($1, $2)"
DELETE_DEFINITIONS = "SELECT queuety.delete_old_definitions($1, $2)"

HOUR = timedelta(hours=1)
BEGINNING = datetime.min.replace(tzinfo=UTC)


class Sweeper:
    """A quick sweep takes only what has just expired. A full one also reads all that had to stay so far."""

    def __init__(self, database: Queries, retention: Retention) -> None:
        self._database = database
        self._retention = retention
        periods = [
            period for period in (retention.work, retention.failures, retention.keys) if period is not None
        ]
        self._full_sweep_every = min([HOUR, *(period / 100 for period in periods)])
        self._last_full_sweep = BEGINNING
        self._runs_swept_until = BEGINNING

    async def sweep(self) -> None:
        """A part that fails doesn't keep the others from running. Its error is raised at the end."""
        [(now,)] = await self._database.fetch(NOW)
        is_full = abs(now - self._last_full_sweep) >= self._full_sweep_every
        errors = []
        for part in self._parts(now, is_full):
            try:
                await part()
            except (DatabaseBusy, asyncpg.PostgresError) as error:
                errors.append(error)
        if errors:
            raise errors[0]
        if is_full:
            self._last_full_sweep = now

    def _parts(self, now: datetime, is_full: bool) -> Iterator[Callable[[], Awaitable[None]]]:
        ended_before, failed_before, keys_before = (
            None if period is None else now - period
            for period in (self._retention.work, self._retention.failures, self._retention.keys)
        )
        yield partial(self._repeat, DELETE_RECORDS)
        yield partial(self._repeat, DELETE_CHARGES, self._retention.ledger)
        if ended_before is not None:
            yield partial(self._repeat, DELETE_COMPLETED_JOBS, ended_before)
        if not is_full:
            yield partial(self._delete_runs, ended_before, None, since=self._runs_swept_until)
            return

        if failed_before is not None:
            yield partial(self._walk, DELETE_UNSUCCESSFUL_JOBS, "buried", failed_before)
        yield partial(self._delete_runs, ended_before, failed_before, since=BEGINNING)
        yield partial(self._walk, DELETE_TREES)
        if keys_before is not None:
            yield partial(self._walk, DELETE_KEYS, keys_before, after="")
        if ended_before is not None:
            yield partial(self._walk, DELETE_UNSUCCESSFUL_JOBS, "cancelled", ended_before)
            yield partial(trim_histories, self._database, ended_before, failed_before, keys_before)
            # A dispatch trusts a definition that was used in the last hour. By whole hours, only the first
            # worker to sweep in each finds any, and so walks through the runs.
            used_before = min(ended_before, now - 2 * HOUR).replace(minute=0, second=0, microsecond=0)
            yield partial(self._delete_definitions, used_before)

    async def _delete_runs(
        self, ended_before: datetime | None, failed_before: datetime | None, since: datetime
    ) -> None:
        after_time, after_id = since, 0
        while after_id is not None:
            [page] = await self._database.fetch(FIND_RUNS, ended_before, failed_before, after_time, after_id)
            if page["expired"]:
                await delete_unneeded_runs(self._database, page["expired"])
            after_time, after_id = page["last_time"], page["last_id"]
        self._runs_swept_until = ended_before or BEGINNING

    async def _delete_definitions(self, used_before: datetime) -> None:
        [(buckets,)] = await self._database.fetch(FIND_DEFINITIONS, used_before)
        if buckets:
            await self._walk(MARK_DEFINITIONS, used_before)
            await self._repeat(DELETE_DEFINITIONS, used_before, buckets)

    async def _repeat(self, sql: str, *arguments: Any) -> None:
        """Call a function that returns whether more is left."""
        has_more = True
        while has_more:
            [(has_more,)] = await self._database.fetch(sql, *arguments)

    async def _walk(self, sql: str, *arguments: Any, after: int | str | None = 0) -> None:
        """Call a function that takes, last, where to go on from, and returns the same for the next call."""
        while after is not None:
            [(after,)] = await self._database.fetch(sql, *arguments, after)
