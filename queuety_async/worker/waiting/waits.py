"""Keep track of what this worker's handlers are waiting for, and end the waits that could never end."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import anyio
import asyncpg
import msgspec

from queuety_async.context import Awaited
from queuety_async.errors import DatabaseUnavailable, InvalidTransition
from queuety_async.store.connections import is_outage
from queuety_async.store.listener import POLL
from queuety_async.values import codec
from queuety_async.values.text import described
from queuety_async.worker.health import Health
from queuety_async.worker.running.attempt import Attempt
from queuety_async.worker.waiting.deadlocks import Survey, find_deadlocks, find_held_back_by_reservations

STORE = "SELECT queuety.store_waits($1, $2::text::jsonb)"
SURVEY = "SELECT queuety.survey_waits()::text"
ASK_FOR_SURVEYS = "SELECT queuety.ask_for_surveys($1)"
SKIP_RESERVATIONS = "SELECT queuety.let_skip_reservations($1)"
WATCHING = "Watching the handlers that wait"
FIRST_SURVEY_AFTER = 0.25
"""Most waits are over by then, and cost the database nothing."""
SLOW_SURVEY = 0.05
"""After a survey that took longer, the next is left out."""

_read_survey = msgspec.json.Decoder(Survey).decode

permits_around: ContextVar[frozenset[int]] = ContextVar("queuety_permits", default=frozenset())
"""The permits in whose blocks the running task is, or was started. Only those can't end while it waits."""


@dataclass(eq=False)
class Wait:
    kind: Awaited
    id: int
    fail: Callable[[Exception], None]
    since: float
    permits: frozenset[int]


class HandlerWait(msgspec.Struct):
    """`queuety.handler_wait`."""

    job_id: int
    claim: int
    seconds: float
    jobs: list[int]
    runs: list[int]
    permits_held: list[int]


class Waits:
    def __init__(self, fetch: Callable[..., Awaitable[list[Any]]]) -> None:
        self.lenders: dict[Attempt, int] = {}
        """The attempts that await results, each with how many. Each lends its slot to what it awaits."""
        self.on_lend: Callable[[], None] | None = None
        self._fetch = fetch
        self._waits: dict[Attempt, set[Wait]] = {}
        self._has_waits = anyio.Event()
        self._next_survey_at = 0.0

    @contextmanager
    def waiting(
        self, attempt: Attempt, kind: Awaited, id: int, fail: Callable[[Exception], None]
    ) -> Iterator[None]:
        """`fail` is called if the wait turns out to be one that can never end."""
        wait = Wait(kind, id, fail, time.monotonic(), permits_around.get())
        self._waits.setdefault(attempt, set()).add(wait)
        self._has_waits.set()
        if kind != "permit":
            self.lenders[attempt] = self.lenders.get(attempt, 0) + 1
            if self.on_lend is not None:
                self.on_lend()
        try:
            yield
        finally:
            self._waits[attempt].discard(wait)
            if not self._waits[attempt]:
                del self._waits[attempt]
            if kind != "permit":
                self.lenders[attempt] -= 1
                if not self.lenders[attempt]:
                    del self.lenders[attempt]

    def active_lenders(self) -> list[Attempt]:
        """A task that a handler left behind may go on waiting, but has no slot to lend."""
        return [each for each in self.lenders if each.task is not None and each.stop_reason is None]

    def awaited_ids(self, lenders: list[Attempt], kind: Awaited) -> list[int]:
        return [wait.id for attempt in lenders for wait in self._waits[attempt] if wait.kind == kind]

    async def run(self, worker_id: Callable[[], int | None], health: Health) -> None:
        """While any handler waits, store the waits each second. One worker then looks at those of all."""
        has_stored_waits, looked_at = False, 0.0
        while True:
            if not self._waits and not has_stored_waits:
                self._has_waits = anyio.Event()
                await self._has_waits.wait()
            rest_of_poll = max(0.0, looked_at + POLL - time.monotonic())
            await anyio.sleep(rest_of_poll if has_stored_waits else FIRST_SURVEY_AFTER)
            looked_at = time.monotonic()
            waits = {attempt: set(own) for attempt, own in self._waits.items()}
            if waits or has_stored_waits:
                has_stored_waits = True
                try:
                    if await self._store(worker_id(), waits) and looked_at >= self._next_survey_at:
                        await self._survey(waits)
                        if time.monotonic() - looked_at > SLOW_SURVEY:
                            self._next_survey_at = looked_at + 1.5 * POLL
                except (DatabaseUnavailable, asyncpg.PostgresError) as error:
                    if not is_outage(error):  # The exchange reports an outage.
                        health.failed(WATCHING, described(error))
                    continue
                health.worked(WATCHING)
                has_stored_waits = bool(waits)

    async def _store(self, worker_id: int | None, waits: dict[Attempt, set[Wait]]) -> bool:
        """True if this worker is to make a survey."""
        now = time.monotonic()
        described_waits = [_describe(attempt, own, now) for attempt, own in waits.items()]
        [(must_survey,)] = await self._fetch(STORE, worker_id, codec.dump(described_waits))
        return bool(must_survey)

    async def _survey(self, waits: dict[Attempt, set[Wait]]) -> None:
        [(text,)] = await self._fetch(SURVEY)
        survey = _read_survey(text)
        causes = dict(find_deadlocks(survey))
        for attempt, own in waits.items():
            # A handler that has stopped waiting for any of them meanwhile is not stuck.
            if attempt.job.id in causes and own == self._waits.get(attempt):
                for wait in own:
                    why = f"The wait for {wait.kind} {wait.id} would never end: {causes[attempt.job.id]}"
                    wait.fail(InvalidTransition(why))
        if elsewhere := causes.keys() - {attempt.job.id for attempt in waits}:
            await self._fetch(ASK_FOR_SURVEYS, list(elsewhere))
        if held_back := find_held_back_by_reservations(survey):
            await self._fetch(SKIP_RESERVATIONS, held_back)


def _describe(attempt: Attempt, waits: set[Wait], now: float) -> HandlerWait:
    return HandlerWait(
        attempt.job.id,
        attempt.claim.token,
        seconds=now - max(wait.since for wait in waits),
        jobs=[wait.id for wait in waits if wait.kind != "run"],
        runs=[wait.id for wait in waits if wait.kind == "run"],
        permits_held=[id for id in attempt.permits or () if any(id in wait.permits for wait in waits)],
    )
