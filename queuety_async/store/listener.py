"""The one connection on which a session hears hints."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.address import DRIVER_ERRORS, Address, Connection
from queuety_async.store.database import Session
from queuety_async.store.sql_source import in_schema

log = logging.getLogger("queuety")

Channel = Literal["work", "done"]
Hearer = Callable[[str | None], None]
"""Gets a hint, or `None` when listening has just begun and hints may have been missed."""

POLL = 1.0
"""Seconds between the looks that make up for any missed hint."""
PING = 5.0
# For queuety.may_have_waiters, and held as long as the connection lasts.
JOIN_WAITERS = "SELECT pg_advisory_lock_shared(hashtext('queuety.waiters'), 0)"


class Listener:
    def __init__(self, session: Session) -> None:
        listen_dsn = session.settings.listen_dsn
        self._address = Address.of(listen_dsn, session.address.schema) if listen_dsn else session.address
        self._hearers: dict[Channel, set[Hearer]] = {}
        self._changed = asyncio.Event()
        if self._address.is_pooled:
            log.warning(
                "The DSN leads to a pooler, which passes no wake-ups. Set listen_dsn to react at once."
            )
        else:
            session.spawn(self._run)

    def subscribe(self, channel: Channel, hearer: Hearer) -> None:
        self._hearers.setdefault(channel, set()).add(hearer)
        self._changed.set()

    def unsubscribe(self, channel: Channel, hearer: Hearer) -> None:
        self._hearers[channel].discard(hearer)

    async def _run(self) -> None:
        was_heard = True
        while True:
            try:
                connection = await self._address.connect()
                was_heard = True
                try:
                    await self._listen(connection)
                finally:
                    connection.terminate()
            except (DatabaseUnavailable, *DRIVER_ERRORS) as error:
                if was_heard:
                    log.warning("Wake-ups are lost, so polling stands in: %s", str(error) or "no answer")
                was_heard = False
                await asyncio.sleep(POLL / 2)

    async def _listen(self, connection: Connection) -> None:
        connection.add_termination_listener(lambda _: self._changed.set())
        heard: set[Channel] = set()
        while True:
            self._changed.clear()
            async with asyncio.timeout(PING):
                for channel in self._hearers.keys() - heard:
                    await connection.add_listener(
                        in_schema(f"queuety.{channel}", self._address.schema),
                        lambda _, __, ___, hint, channel=channel: self._tell(channel, hint),
                    )
                    if channel == "done":
                        await connection.execute(in_schema(JOIN_WAITERS, self._address.schema))
                    heard.add(channel)
                    self._tell(channel, None)
                await connection.execute("SELECT")
            with suppress(TimeoutError):
                async with asyncio.timeout(PING):
                    await self._changed.wait()

    def _tell(self, channel: Channel, hint: str | None) -> None:
        for hearer in self._hearers[channel]:
            hearer(hint)
