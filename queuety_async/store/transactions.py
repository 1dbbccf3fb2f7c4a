"""Open transactions for handlers, and always leave a connection free for everything else.

A handler may hold its transaction for minutes. If such transactions took the role's last connection, or a
pooler's last server, the worker could neither renew its lease nor store what those same handlers send.
Neither limit can be read, and other processes share both. So each transaction checks, once it has begun,
that one more connection is to be had. If there is none, it gives its own back and waits.
"""

import asyncio
import logging
import time
from contextlib import AsyncExitStack, suppress

from queuety_async.store.address import LIMIT_PAUSE, TooManyConnections, close
from queuety_async.store.batcher import Batcher
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.database import Session, acquire, release

log = logging.getLogger("queuety")

POOLER_ANSWERS_WITHIN = 0.25
RETRY_AFTER = 3.0
"""The seconds after which to look for a connection that another process has given back."""


class HandlerTransactions:
    def __init__(self, session: Session) -> None:
        self.waiting = 0
        """How many handlers wait for a connection of the pool."""
        self._session = session
        # A fifth of the pool stays free for what handlers do beside their transactions.
        size = session.pool.get_max_size()
        self._places = asyncio.Semaphore(max(1, size - max(1, size // 5)))
        self._open = 0
        self._most = 0
        """How many were open when one more didn't fit. No more than that are tried before `_most_until`."""
        self._most_until = 0.0
        self._waiting_line = asyncio.Lock()
        self._one_ended = asyncio.Event()
        self._pings: Batcher[None, None] = Batcher(session, self._ping)
        self._has_warned = False

    async def begin(self, exits: AsyncExitStack) -> SchemaConnection:
        """Closing `exits` commits the transaction, or rolls it back after an error."""
        self.waiting += 1
        try:
            await exits.enter_async_context(self._places)
        finally:
            self.waiting -= 1
        await self._session.dedicated.open()
        if not (self._waiting_line.locked() or self._is_full()) and (connection := await self._try(exits)):
            return connection
        # Those that try together can take every connection and all fail, so from here on they take turns.
        async with self._waiting_line:
            while True:
                await self._wait_for_room()
                others = self._open
                if connection := await self._try(exits):
                    return connection
                self._warn()
                self._most, self._most_until = others, time.monotonic() + RETRY_AFTER
                if not others and not self._session.address.is_pooled:
                    # No transaction here will make room, but another pool may have an idle connection.
                    self._session.address.free_idle_connection(besides=self._session.pool)
                    self._most_until = time.monotonic() + LIMIT_PAUSE

    def _is_full(self) -> bool:
        return self._open >= self._most and time.monotonic() < self._most_until

    async def _wait_for_room(self) -> None:
        while self._is_full():
            self._one_ended.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._one_ended.wait(), self._most_until - time.monotonic())

    async def _try(self, exits: AsyncExitStack) -> SchemaConnection | None:
        session = self._session
        with suppress(TooManyConnections):
            async with AsyncExitStack() as held:
                if session.pool.get_max_size() > 1:
                    connection = SchemaConnection(
                        session.address, await acquire(session.address, session.pool)
                    )
                    held.push_async_callback(release, session.pool, connection.connection)
                else:
                    # If it took the pool's only connection, the handler's next call would wait for ever.
                    connection = SchemaConnection(session.address, await session.address.connect())
                    held.push_async_callback(close, connection.connection)
                self._open += 1
                held.callback(self._count_end)
                # This is asyncpg's own transaction, so that the handler can nest another in it.
                with connection.our_errors():
                    await held.enter_async_context(
                        connection.connection.transaction(isolation="read_committed")
                    )
                if await self._has_spare():
                    exits.push_async_exit(held.pop_all())
                    return connection
        return None

    def _count_end(self) -> None:
        self._open -= 1
        self._one_ended.set()

    async def _has_spare(self) -> bool:
        pool, is_alone = self._session.pool, self._open == 1
        try:
            if self._session.address.is_pooled:
                # A pooler with no free server doesn't refuse a statement. It makes it wait.
                await asyncio.wait_for(
                    self._pings.submit(None), POOLER_ANSWERS_WITHIN * (4 if is_alone else 1)
                )
            # A lone transaction goes ahead anyway, or a role with very few connections could never have one.
            if not is_alone and pool.get_size() <= self._open:
                await release(pool, await acquire(self._session.address, pool))
        except (TimeoutError, TooManyConnections):
            return False
        return True

    async def _ping(self, callers: list[None]) -> list[None]:
        await self._session.dedicated.fetch("SELECT")
        return callers

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Handlers wait in transaction(), since the database or its pooler has no spare connection."
            )
