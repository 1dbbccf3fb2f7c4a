"""Send the requests of several parts in one statement, again and again, under a registration and its lease.

Sharing a statement saves commits, but when it fails, nothing says whose fault that was. So the parts are
then sent one by one. Each gets only its own errors, and one that keeps failing doesn't stop the others.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import asyncpg

from queuety_async.errors import QueuetyError
from queuety_async.store.connections import DedicatedConnection, LockTimeout, is_outage
from queuety_async.store.listener import POLL
from queuety_async.values.text import described
from queuety_async.worker.alarm import Alarm
from queuety_async.worker.clock import Clock
from queuety_async.worker.health import Health
from queuety_async.worker.registration import Registration

CLAIM_AT_UNEXPECTED_TIME = "QT011"
CONNECTING = "Connecting to the database"
CONFLICTS = (asyncpg.TransactionRollbackError, LockTimeout)
"""Another transaction was in the way. That is a problem only if it keeps happening."""
USUAL_CONFLICTS = 5
SHORTEST_TIMEOUT = 20.0
SLOWEST_BYTES_A_SECOND = 200_000


class Part(Protocol):
    activity: str
    """What it does, as the log and `worker_status` name it when it fails."""
    reply_column: str

    def due_at(self, now: float) -> float:
        """When it next needs an exchange, by `time.monotonic()`."""

    async def prepare(self, now: float) -> object | None:
        """Its request, or `None` if it has nothing to send. `receive` or `undo` follows each request."""

    def receive(self, reply: Any, now: float) -> None:
        """Its request has committed."""

    def undo(self, own_error: Exception | None) -> None:
        """Its request failed, or may have. There is an `own_error` if the request itself was the cause."""


@dataclass
class _Backoff:
    failures: int = 0
    retry_at: float = 0.0

    def fail(self, longest: float) -> None:
        self.failures += 1
        self.retry_at = time.monotonic() + min(longest, 0.01 * 2 ** min(self.failures, 10))


class RoundTrips(ABC):
    statement: str
    """It takes the worker's id, its connection's number, the expected time, and then each part's request."""

    def __init__(
        self,
        connection: DedicatedConnection,
        registration: Registration,
        parts: Sequence[Part],
        alarm: Alarm,
        health: Health,
        lease_seconds: float,
    ) -> None:
        self._connection = connection
        self._clock = Clock(connection)
        self._registration = registration
        self._parts = parts
        self._alarm = alarm
        self._health = health
        self._lease_seconds = lease_seconds
        self._outage = _Backoff()
        self._backoffs: dict[Part, _Backoff] = {}
        """The parts that have failed, or shared a failure, since they last worked."""

    @abstractmethod
    async def connect(self) -> None:
        """Register, or go on after a lost connection."""

    @abstractmethod
    def _ended(self, answered: list[Part], outage: Exception | None) -> None:
        """A round trip has ended, with replies for these parts or with an outage."""

    @property
    def _must_connect(self) -> bool:
        return self._registration.connection_number is None

    @property
    def _bytes_in_flight(self) -> int:
        return 0

    def _reply_in(self, rows: list[Any]) -> Any:
        """The statement's reply, with a column for each part."""
        return rows[0]

    async def run_once(self) -> None:
        """Make a round trip, or sleep until one may be due. Nothing ever waits for a batch to fill."""
        now = time.monotonic()
        if (due_at := self._due_at(now)) > now:
            await self._alarm.sleep(min(due_at - now, 3600))
            return
        try:
            if self._must_connect:
                await self.connect()
            if self._clock.needs_check:
                await self._clock.check(self._registration.worker_id)
            answered = await (self._send_one_by_one(now) if self._backoffs else self._send(self._parts))
        except (QueuetyError, asyncpg.PostgresError) as error:
            self._registration.connection_number = None
            self._outage.fail(self._longest_pause)
            self._health.failed(CONNECTING, described(error))
            self._ended([], error)
            return
        if self._outage.failures:
            self._outage = _Backoff()
            self._health.worked(CONNECTING)
        self._ended(answered, None)

    @property
    def _longest_pause(self) -> float:
        return min(POLL, self._lease_seconds / 8)

    def _due_at(self, now: float) -> float:
        due_at = math.inf
        for part in self._parts:
            backoff = self._backoffs.get(part)
            due_at = min(due_at, max(part.due_at(now), backoff.retry_at if backoff else 0.0))
        return max(due_at, self._outage.retry_at)

    async def _send_one_by_one(self, now: float) -> list[Part]:
        answered = []
        for part in self._parts:
            if self._backoffs.get(part, _Backoff()).retry_at <= now:
                answered += await self._send([part])
        return answered

    async def _send(self, parts: Sequence[Part]) -> list[Part]:
        """Send these parts' requests in one statement, and return the parts that were answered."""
        requests: dict[Part, object] = {}
        try:
            for part in parts:
                if (request := await self._prepare(part)) is not None:
                    requests[part] = request
            if not requests:
                return []
            reply = await self._call(requests)
        except Exception as error:
            if is_outage(error):
                _undo(requests)
                raise
            self._blame(list(requests), error)
            return []
        if reply is None:
            _undo(requests)
            return []
        if not reply["is_registered"]:
            _undo(requests)
            self._registration.connection_number = None
            return []
        if not reply["is_time_expected"]:
            for part in [part for part in requests if reply[part.reply_column] is None]:
                part.undo(None)
                del requests[part]
        now = time.monotonic()
        return [part for part in requests if self._deliver(part, reply[part.reply_column], now)]

    async def _prepare(self, part: Part) -> object | None:
        try:
            request = await part.prepare(time.monotonic())
        except Exception as error:
            if is_outage(error):
                part.undo(None)
                raise
            self._blame([part], error)
            return None
        if request is None and part in self._backoffs and part.due_at(time.monotonic()) == math.inf:
            self._recover(part)  # What it failed on has been dealt with in another way.
        return request

    async def _call(self, requests: dict[Part, object]) -> Any:
        """The reply, or None if all was rolled back because the clock may have stepped during the claim."""
        registration = self._registration
        self._connection.timeout = (
            max(SHORTEST_TIMEOUT, self._lease_seconds) + self._bytes_in_flight / SLOWEST_BYTES_A_SECOND
        )
        sent_at = time.monotonic()
        caller = registration.worker_id, registration.connection_number, self._clock.expected(sent_at)
        try:
            rows = await self._connection.fetch(self.statement, *caller, *map(requests.get, self._parts))
        except asyncpg.PostgresError as error:
            if error.sqlstate != CLAIM_AT_UNEXPECTED_TIME:
                raise
            self._clock.doubt(time.monotonic() - sent_at)
            return None
        reply = self._reply_in(rows)
        if reply["is_time_expected"]:
            self._clock.observe(reply["clock_seconds"], sent_at, time.monotonic())
        elif reply["is_registered"]:
            self._clock.doubt(time.monotonic() - sent_at)
        return reply

    def _deliver(self, part: Part, reply: Any, now: float) -> bool:
        try:
            part.receive(reply, now)
        except Exception as error:
            self._fail(part, error)
            return False
        if self._backoffs:
            self._recover(part)
        return True

    def _blame(self, parts: list[Part], error: Exception) -> None:
        if len(parts) == 1:
            parts[0].undo(None if isinstance(error, CONFLICTS) else error)
            self._fail(parts[0], error)
            return
        for part in parts:
            part.undo(None)
            self._backoffs.setdefault(part, _Backoff())

    def _fail(self, part: Part, error: Exception) -> None:
        backoff = self._backoffs.setdefault(part, _Backoff())
        backoff.fail(self._longest_pause)
        if not isinstance(error, CONFLICTS) or backoff.failures > USUAL_CONFLICTS:
            is_expected = isinstance(error, asyncpg.PostgresError | QueuetyError)
            self._health.failed(part.activity, described(error), None if is_expected else error)

    def _recover(self, part: Part) -> None:
        self._backoffs.pop(part, None)
        self._health.worked(part.activity)


def _undo(requests: dict[Part, object]) -> None:
    for part in requests:
        part.undo(None)
