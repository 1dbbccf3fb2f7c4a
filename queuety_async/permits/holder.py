"""What a process needs to take permits: a row in `workers`, a lease on it, and its own round trips."""

import secrets
import time

import anyio

from queuety_async.errors import DatabaseUnavailable
from queuety_async.jobs.options import LARGEST_COUNT, PERMIT_HANDLER
from queuety_async.permits.line import PermitLine
from queuety_async.permits.ticket import Ticket
from queuety_async.store.connections import DedicatedConnection
from queuety_async.store.database import Session
from queuety_async.store.listener import Listener
from queuety_async.worker.alarm import Alarm
from queuety_async.worker.health import Health
from queuety_async.worker.lease import Lease
from queuety_async.worker.registration import Registration
from queuety_async.worker.round_trips import Part, RoundTrips
from queuety_async.worker.settings import WorkerSettings

TIME_TO_CLOSE = 2.0
CLOSED = "The app was closed, so it gives no more permits."


class PermitHolder(RoundTrips):
    """It starts with the first permit, and lasts until the app closes."""

    statement = "SELECT * FROM queuety.exchange_permits($1, $2, $3, $4)"

    def __init__(self, session: Session, lease_seconds: float) -> None:
        connection, alarm, health = DedicatedConnection(session.address), Alarm(), Health()
        self._lease = lease = Lease(session, lease_seconds, health, self._last_deadline)
        queue = f"(permits {secrets.token_hex(6)})"
        registration = Registration(
            connection,
            lease,
            WorkerSettings(queues=[queue], concurrency=LARGEST_COUNT, lease=lease_seconds),
            lambda: self.line.held_permits(),
            lambda: self.line.lose_held(),
            holds_permits=True,
        )
        self.line = PermitLine(session, queue, registration, lease, alarm)
        super().__init__(connection, registration, [self.line], alarm, health, lease_seconds)
        self._is_closed = False
        self._work = anyio.CancelScope()
        self._stopped = anyio.Event()
        session.part(Listener).subscribe("work", self._hear)
        session.spawn(self._live)
        session.exits.push_async_callback(self._close)

    def ask(self, ticket: Ticket) -> None:
        if self._is_closed:
            raise DatabaseUnavailable(CLOSED)
        self.line.add(ticket)

    async def connect(self) -> None:
        await self._registration.connect([PERMIT_HANDLER])
        self.line.start_afresh()

    @property
    def _must_connect(self) -> bool:
        """Also after a connection was lost while it was idle, since the next may lead to another server."""
        return super()._must_connect or not self._connection.is_open

    def _ended(self, answered: list[Part], outage: Exception | None) -> None:
        if outage is not None:
            self.line.fail_new(outage)
        elif (holder_id := self._registration.worker_id) is not None:
            self.line.planner.announce_freed_units(holder_id)

    def _hear(self, hint: str | None) -> None:
        """New jobs are nothing to it, but a change of limits is announced as jobs from place 0 on."""
        kind, detail, sender = (hint or "j 0 0").split()
        if kind == "j" and detail == "0":
            self.line.planner.hear_of_jobs(0)
        elif kind == "f" and int(sender) != self._registration.worker_id:
            self.line.planner.hear_of_freed_units(detail.split(","))

    def _last_deadline(self) -> float:
        """For the lease's thread. A blocked loop keeps the lease only while its handlers may run."""
        return max((ticket.deadline() for ticket in self.line.held.copy()), default=float("inf"))

    async def _live(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._lease.run)
                tasks.start_soon(self._watch_lease)
                try:
                    with self._work:
                        while True:
                            await self.run_once()
                finally:
                    self._lease.stop()
                    tasks.cancel_scope.cancel()
        except Exception as error:
            # Without its lease it must give no permit, and those that it has given end with that lease.
            self._is_closed = True
            self.line.close(error)
            self.line.lose_held()
            self._health.failed("Holding permits", repr(error), error)
        finally:
            self._stopped.set()

    async def _watch_lease(self) -> None:
        lease, held_lease = self._lease, True
        while True:
            await anyio.sleep(min(0.5, lease.seconds / 30))
            lease.loop_seen_at = now = time.monotonic()
            self._health.forget_solved(now)
            if lease.worker_id is None or held_lease == lease.holds(now):
                continue
            held_lease = not held_lease
            self.line.planner.hurry()
            if not held_lease:
                self.line.lose_held()
                self._connection.cut()

    async def _close(self) -> None:
        """Store the ends of the permits. Any that is still held lasts until the lease ends."""
        self._is_closed = True
        with anyio.move_on_after(TIME_TO_CLOSE, shield=True):
            await self.line.wait_until_stored()
        self._work.cancel()
        with anyio.CancelScope(shield=True):
            await self._stopped.wait()
            if self._registration.worker_id is not None:
                await self._registration.leave(
                    has_running_jobs=bool(self.line.held), process_exits=False, timeout=TIME_TO_CLOSE / 2
                )
            self.line.close(DatabaseUnavailable(CLOSED))
            await self._connection.close()


def holder_for(session: Session, lease_seconds: float) -> PermitHolder:
    """A handler's permits have a lease as long as its worker's, so that they are freed with its job."""
    holders = session.part(_holders)
    if lease_seconds not in holders:
        holders[lease_seconds] = PermitHolder(session, lease_seconds)
    return holders[lease_seconds]


def _holders(_: Session) -> dict[float, PermitHolder]:
    return {}
