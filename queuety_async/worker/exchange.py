"""A worker's round trip to the database, which its settling, maintenance and claiming share."""

from typing import Any

from queuety_async.store.connections import DedicatedConnection
from queuety_async.worker.alarm import Alarm
from queuety_async.worker.claiming.claimer import Claimer
from queuety_async.worker.declarer import Declarer
from queuety_async.worker.health import Health
from queuety_async.worker.known_handlers import KnownHandlers
from queuety_async.worker.maintenance.maintainer import Maintainer
from queuety_async.worker.registration import Registration
from queuety_async.worker.round_trips import Part, RoundTrips
from queuety_async.worker.settling.settler import Settler


class Exchange(RoundTrips):
    # There is a row for each claimed job. Only the first has the replies, since their arrays end there.
    statement = """
SELECT is_registered, is_time_expected, clock_seconds, unnest(ARRAY[settled]) AS settled,
    unnest(ARRAY[maintained]) AS maintained, unnest(ARRAY[claimed]) AS claimed,
    queuety.read_taken_jobs(taken) AS job
FROM queuety.exchange(
    worker => $1, connection_number => $2, expected => $3, to_settle => $4, to_maintain => $5, to_claim => $6)
"""

    def __init__(
        self,
        connection: DedicatedConnection,
        registration: Registration,
        handlers: KnownHandlers,
        declarer: Declarer,
        settler: Settler,
        maintainer: Maintainer,
        claimer: Claimer,
        alarm: Alarm,
        health: Health,
        lease_seconds: float,
    ) -> None:
        super().__init__(
            connection, registration, (settler, maintainer, claimer), alarm, health, lease_seconds
        )
        self.found_nothing = False
        """Whether the last exchange did the maintenance and a claim, and the claim found nothing."""
        self._handlers = handlers
        self._declarer = declarer
        self._settler, self._maintainer, self._claimer = settler, maintainer, claimer

    async def connect(self) -> None:
        await self._handlers.publish()
        self._maintainer.ask_for_profiles()
        if self._registration.connection_number is None:
            await self._registration.connect(self._handlers.names)
        if self._declarer.has_news:
            await self._declarer.declare()

    @property
    def _must_connect(self) -> bool:
        return (
            self._registration.connection_number is None or self._handlers.has_new or self._declarer.has_news
        )

    @property
    def _bytes_in_flight(self) -> int:
        return self._settler.bytes_in_flight

    def _reply_in(self, rows: list[Any]) -> Any:
        first = rows[0]
        if first["claimed"] is None:
            return first
        jobs = [] if first["job"] is None else [row["job"] for row in rows]
        return dict(first, claimed=(first["claimed"], jobs))

    def _ended(self, answered: list[Part], outage: Exception | None) -> None:
        claimer = self._claimer
        self.found_nothing = self._maintainer in answered and claimer in answered and claimer.found_nothing
        if outage is None:
            claimer.announce_freed_units()
