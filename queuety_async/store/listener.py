"""The one connection on which a session receives notifications. Polling finds whatever they miss."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.address import DRIVER_ERRORS, Connection
from queuety_async.store.database import Session
from queuety_async.store.sql_source import in_schema

log = logging.getLogger("queuety")

Channel = Literal["work", "done", "spend"]
Subscriber = Callable[[str | None], None]
"""Gets a notification's payload, or `None` when listening has just begun and some may have been missed."""

POLL = 1.0
"""Seconds between the queries that make up for any missed notification."""
PING = 5.0
TRIAL_TIMEOUT = 1.0
# Workers notify of endings only while somebody holds this lock (see queuety.may_have_waiters).
JOIN_WAITERS = "SELECT pg_advisory_lock_shared(hashtext('queuety.waiters'), 0)"


async def passes_notifications(session: Session, connection: Connection) -> bool:
    """Whether a notification that the session sends arrives on `connection`.

    It doesn't through a transaction pooler, which gives a client no server between its statements.
    """
    channel, arrived = f"queuety_trial_{secrets.token_hex(8)}", asyncio.Event()

    def note(*_: object) -> None:
        arrived.set()

    await connection.add_listener(channel, note)
    # The second try is for an event loop that was blocked during the first.
    for _ in range(2):
        await session.dedicated.fetch("SELECT pg_notify($1, '')", channel)
        with suppress(TimeoutError):
            await asyncio.wait_for(arrived.wait(), TRIAL_TIMEOUT)
            break
    await connection.remove_listener(channel, note)
    return arrived.is_set()


class Listener:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._address = session.direct_address
        self._subscribers: dict[Channel, set[Subscriber]] = {}
        self._changed = asyncio.Event()
        session.spawn(self._run)

    def subscribe(self, channel: Channel, subscriber: Subscriber) -> None:
        self._subscribers.setdefault(channel, set()).add(subscriber)
        self._changed.set()

    def unsubscribe(self, channel: Channel, subscriber: Subscriber) -> None:
        self._subscribers[channel].discard(subscriber)

    async def _run(self) -> None:
        has_warned = False
        while True:
            try:
                connection = await self._address.connect()
                has_warned = False
                try:
                    if self._address.is_pooled and not await passes_notifications(self._session, connection):
                        log.warning("The pooler passes no wake-ups. Set listen_dsn to react at once.")
                        return
                    await self._listen(connection)
                finally:
                    connection.terminate()
            except (DatabaseUnavailable, *DRIVER_ERRORS) as error:
                if not has_warned:
                    log.warning("Wake-ups are lost, so polling stands in: %s", str(error) or "no answer")
                has_warned = True
                await asyncio.sleep(POLL / 2)

    async def _listen(self, connection: Connection) -> None:
        connection.add_termination_listener(lambda _: self._changed.set())
        listening: set[Channel] = set()
        while True:
            self._changed.clear()
            async with asyncio.timeout(PING):
                for channel in self._subscribers.keys() - listening:
                    await connection.add_listener(
                        in_schema(f"queuety.{channel}", self._address.schema),
                        lambda _, __, ___, payload, channel=channel: self._tell(channel, payload),
                    )
                    if channel == "done":
                        await connection.execute(in_schema(JOIN_WAITERS, self._address.schema))
                    listening.add(channel)
                    self._tell(channel, None)
                await connection.execute("SELECT")
            with suppress(TimeoutError):
                async with asyncio.timeout(PING):
                    await self._changed.wait()

    def _tell(self, channel: Channel, payload: str | None) -> None:
        for subscriber in self._subscribers[channel]:
            subscriber(payload)
