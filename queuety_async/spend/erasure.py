"""`app.erase`: remove all that is stored of an account, or of the work with some tags."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from queuety_async.context import running
from queuety_async.errors import InvalidDefinition, InvalidTransition
from queuety_async.store.database import Database
from queuety_async.values import codec
from queuety_async.values.tags import checked_account, checked_tags
from queuety_async.values.units import Duration, seconds

BATCH = 500
POLL = 0.05
USUAL_PASSES = 3
TRIES_FOR_BUSY_KEYS = 20

# Each of these has one parameter, which `{owned}` compares with a row's own account or tags.
FIND_RUNS = "SELECT id FROM queuety.runs WHERE {owned} ORDER BY id"
FIND_JOBS = """
SELECT j.id, r.id AS run_id, r.finished_at IS NOT NULL AND j.is_finished AS has_ended
FROM (
    SELECT id, run_id, false AS is_finished FROM queuety.jobs WHERE {owned}
    UNION ALL SELECT id, run_id, true FROM queuety.finished_jobs WHERE {owned}
) AS j LEFT JOIN queuety.runs AS r ON r.id = j.run_id ORDER BY j.id
"""
FIND_CHARGES = "SELECT id FROM queuety.charges WHERE {owned} ORDER BY id"
ERASE_SCHEDULES = "DELETE FROM queuety.schedules WHERE {owned}"
ERASE_KEYS = "DELETE FROM queuety.workflow_dispatch_keys WHERE {owned}"
# A charge that is marked as erased takes no labels from a settle that comes late.
ERASE_CHARGES = """
UPDATE queuety.charges SET labels = NULL, tags = NULL, is_erased = true, account = nullif(account, $2)
WHERE id = ANY ($1)
"""
LAST_NOTED_KEY = "SELECT coalesce(max(id), 0) FROM queuety.keys_to_pass"
PASS_KEYS = "SELECT queuety.pass_noted_keys()"
HAS_NOTED_KEYS = "SELECT EXISTS (SELECT FROM queuety.keys_to_pass WHERE id <= $1)"
FIND_RUNNING = """
SELECT j.id FROM queuety.jobs AS j JOIN queuety.workers AS w ON w.id = j.worker_id
WHERE j.id = ANY ($1) AND w.lease_until > queuety.now() LIMIT 1
"""


class Erased(msgspec.Struct):
    """How much `erase` found. `runs` includes machines, and `jobs` leaves out the finished steps of those."""

    runs: int = 0
    jobs: int = 0
    charges: int = 0


class Erasure:
    def __init__(self, db: Database, account: str | None, tags: Mapping[str, str] | None) -> None:
        if (account is None) == (tags is None):
            raise InvalidDefinition("erase needs either an account or tags.")
        self._db = db
        self._account = None if account is None else checked_account(account)
        self._tags = {} if tags is None else checked_tags(tags)
        if account is None and not self._tags:
            raise InvalidDefinition("erase needs at least one tag, since no tags would match all work.")
        self._erased = Erased()

    async def run(self, timeout: Duration) -> Erased:
        """It repeats until it finds nothing, since a handler can dispatch until it has stopped."""
        deadline = time.monotonic() + seconds(timeout, "timeout", allow_zero=True)
        self._refuse_own_job()
        for passes in itertools.count(1):
            before = msgspec.structs.replace(self._erased)
            await self._fetch(ERASE_SCHEDULES)
            running_jobs, foreign_runs = await self._erase_work()
            await self._erase_ledger()
            if not running_jobs and self._erased == before:
                break
            await self._wait_for(running_jobs, deadline)
            if passes > USUAL_PASSES and time.monotonic() > deadline:
                raise TimeoutError("New work keeps being dispatched. Stop that, and erase again.")
        await self._pass_order_keys()
        if foreign_runs:
            raise InvalidTransition(
                f"All is erased but the steps that run {min(foreign_runs)} has for {self._account!r}. "
                "That run has another account, and is unfinished. Erase again once it has ended."
            )
        await self._fetch(ERASE_KEYS)
        if self._account is not None:
            await self._db.fetch("SELECT queuety.erase_account($1)", self._account)
        return self._erased

    def _refuse_own_job(self) -> None:
        context = running.get()
        if context is not None and (
            context._account == self._account
            if self._account
            else self._tags.items() <= (context._tags or {}).items()
        ):
            raise InvalidTransition(
                "This job is part of what it would erase, so it would cancel itself halfway. "
                "Dispatch it with another account and other tags."
            )

    async def _erase_work(self) -> tuple[list[int], set[int]]:
        """Returns the jobs that have yet to stop, and others' unfinished runs that have steps to erase."""
        for ids in _batches(await self._fetch(FIND_RUNS)):
            self._erased.runs += (await self._db.fetch("SELECT queuety.erase_runs($1)", ids))[0][0]
        jobs = await self._fetch(FIND_JOBS)
        running_jobs: list[int] = []
        for ids in _batches([job for job in jobs if job["run_id"] is None]):
            [batch] = await self._db.fetch("SELECT * FROM queuety.erase_jobs($1)", ids)
            self._erased.jobs += batch["erased"]
            running_jobs += batch["running"]
        for ids in _batches([job for job in jobs if job["has_ended"]]):
            await self._db.fetch("SELECT queuety.erase_steps($1)", ids)
            self._erased.jobs += len(ids)
        return running_jobs, {job["run_id"] for job in jobs if job["run_id"] and not job["has_ended"]}

    async def _wait_for(self, running_jobs: list[int], deadline: float) -> None:
        while running_jobs and (rows := await self._db.fetch(FIND_RUNNING, running_jobs)):
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Job {rows[0]['id']} was cancelled, but its handler has not stopped. "
                    "Erase again once it has."
                )
            await asyncio.sleep(POLL)

    async def _pass_order_keys(self) -> None:
        """An order or debounce key is stored until it is passed on, and there may be no worker to do that.

        A key that stays busy belongs to a job that some other owner still has.
        """
        [(last_noted,)] = await self._db.fetch(LAST_NOTED_KEY)
        tries = 0
        while tries < TRIES_FOR_BUSY_KEYS:
            [(due_in,)] = await self._db.fetch(PASS_KEYS)
            [(has_older_notes,)] = await self._db.fetch(HAS_NOTED_KEYS, last_noted)
            if due_in is None and not has_older_notes:
                return
            if due_in != 0 or not has_older_notes:
                tries += 1
                await asyncio.sleep(POLL)

    async def _erase_ledger(self) -> None:
        for ids in _batches(await self._fetch(FIND_CHARGES)):
            await self._db.fetch(ERASE_CHARGES, ids, self._account)
            self._erased.charges += len(ids)

    async def _fetch(self, sql: str) -> list[Any]:
        if self._account is not None:
            return await self._db.fetch(sql.format(owned="account = $1"), self._account)
        return await self._db.fetch(sql.format(owned="tags @> $1::text::jsonb"), codec.dump(self._tags))


def _batches(rows: list[Any]) -> Iterator[list[int]]:
    for start in range(0, len(rows), BATCH):
        yield [row["id"] for row in rows[start : start + BATCH]]
