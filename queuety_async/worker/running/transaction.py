"""A handler's own transaction, which its completion joins."""

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import Any

import asyncpg

from queuety_async.errors import DatabaseUnavailable, InvalidDefinition, InvalidTransition
from queuety_async.store.address import close
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.database import Session

# A transaction that is marked is ended when its worker is reaped, which frees its rows.
MARK = "SELECT queuety.mark_transaction($1)"
# A worker that freezes from here on must not keep its job and its run locked past its lease.
LIMIT_IDLING = "SELECT set_config('idle_in_transaction_session_timeout', $1, true)"
CONFLICTS = (asyncpg.SerializationError.sqlstate, asyncpg.DeadlockDetectedError.sqlstate)


class _RollBack(Exception):
    pass


def _turns(session: Session) -> asyncio.Semaphore:
    """Some of the pool stays free for what handlers do beside their transactions."""
    size = session.pool.get_max_size()
    return asyncio.Semaphore(max(1, size - max(1, size // 5)))


class HandlerTransaction:
    link: SchemaConnection

    def __init__(self, given: Any) -> None:
        self.given = given
        self._exits = AsyncExitStack()
        self._is_begun = self._is_completing = False
        self._joined: object = None
        self._beginning = asyncio.Lock()

    async def begin(self, session: Session, worker_id: int) -> Any:
        async with self._beginning:
            if not self._is_begun:
                # A begin that fails keeps nothing, so the handler may try again.
                async with AsyncExitStack() as exits:
                    self.link = await (self._open if self.given is None else self._join)(session, exits)
                    await self.link.fetch(MARK, worker_id)
                    self._exits = exits.pop_all()
                self._is_begun, self._joined = True, self._given_transaction()
        return self.link.connection if self.given is None else self.given

    async def _open(self, session: Session, exits: AsyncExitStack) -> SchemaConnection:
        await exits.enter_async_context(session.part(_turns))
        if session.pool.get_max_size() > 1:
            link = await exits.enter_async_context(session.borrow())
        else:
            # With the pool's only connection, the handler's next call to the app would wait for itself.
            link = SchemaConnection(session.address, await session.address.connect())
            exits.push_async_callback(close, link.connection)
        # asyncpg's own, so that the handler can nest `connection.transaction()` in it.
        await exits.enter_async_context(link.connection.transaction(isolation="read_committed"))
        return link

    async def _join(self, session: Session, exits: AsyncExitStack) -> SchemaConnection:
        if not hasattr(self.given, "get_transaction"):
            raise InvalidDefinition(
                "transaction() takes a SQLAlchemy AsyncSession or AsyncConnection, or nothing."
            )
        exits.push_async_callback(self.given.close)
        return await exits.enter_async_context(session.borrow(self.given))

    async def prepare(self, lease_seconds: float) -> None:
        """Get ready to write the completion."""
        is_ours = self._is_begun and self._given_transaction() is self._joined
        if is_ours and self.link.is_closed:
            raise DatabaseUnavailable("The handler's transaction lost its connection, and stored nothing.")
        if not is_ours or not self.link.connection.is_in_transaction():
            raise InvalidTransition(
                "The handler ended the transaction that its completion was to join. Leave it open."
            )
        if hasattr(self.given, "flush"):
            await self.given.flush()
        self._is_completing = True
        await self.link.fetch(LIMIT_IDLING, f"{min(lease_seconds, 86_400) * 1000:.0f}")

    def is_our_conflict(self, error: BaseException) -> bool:
        """Whether a statement of ours lost to another transaction. SQLAlchemy wraps the errors of its own."""
        if self._is_completing:
            return getattr(getattr(error, "orig", error), "sqlstate", None) in CONFLICTS
        return self.given is not None and isinstance(error, asyncpg.SerializationError)

    def _given_transaction(self) -> object:
        """After a commit, SQLAlchemy begins another, and our connection may be a stranger's by then."""
        return None if self.given is None else self.given.get_transaction()

    async def commit(self) -> None:
        if self.given is not None:
            await self.given.commit()
        await self._exits.aclose()

    async def roll_back(self) -> None:
        with suppress(Exception):
            async with self._exits:
                raise _RollBack
