"""A handler's own transaction, which its completion joins."""

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import Any

import asyncpg

from queuety_async.errors import DatabaseUnavailable, InvalidDefinition, InvalidTransition
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.database import Session
from queuety_async.store.roles import LEAVE_ROLE, return_to_role, with_our_rights
from queuety_async.store.transactions import HandlerTransactions
from queuety_async.writes.writer import Writer

# If this worker dies, the one that takes its jobs back ends the marked transactions, which frees their rows.
MARK = "SELECT queuety.mark_transaction($1)"
# A worker that freezes from here on must not keep its job and its run locked past its lease.
LIMIT_IDLING = "SELECT set_config('idle_in_transaction_session_timeout', $1, true)"
PREPARE = f"{LIMIT_IDLING.replace('$1', '$3')}, {LEAVE_ROLE}"
CONFLICTS = (asyncpg.SerializationError.sqlstate, asyncpg.DeadlockDetectedError.sqlstate)


class _RollBack(Exception):
    pass


class HandlerTransaction:
    connection: SchemaConnection

    def __init__(self, given: Any) -> None:
        self.given = given
        """The handler's SQLAlchemy session or connection, if it passed one."""
        self._exits = AsyncExitStack()
        self._is_begun = self._is_completing = False
        self._joined: object = None
        self._handlers_role: str | None = None
        self._beginning = asyncio.Lock()

    async def begin(self, session: Session, worker_id: int) -> Any:
        async with self._beginning:
            if not self._is_begun:
                # A begin that fails keeps nothing, so the handler may try again.
                async with AsyncExitStack() as exits:
                    await (self._open if self.given is None else self._join)(session, exits, worker_id)
                    session.in_handlers.add(key := id(self._for_handler))
                    exits.callback(session.in_handlers.discard, key)
                    self._exits = exits.pop_all()
                self._is_begun, self._joined = True, self._given_transaction()
        return self._for_handler

    @property
    def _for_handler(self) -> Any:
        return self.connection.connection if self.given is None else self.given

    async def _open(self, session: Session, exits: AsyncExitStack, worker_id: int) -> None:
        await session.part(Writer).connect()
        self.connection = await session.part(HandlerTransactions).begin(exits)
        await self.connection.fetch(MARK, worker_id)

    async def _join(self, session: Session, exits: AsyncExitStack, worker_id: int) -> None:
        if not (hasattr(self.given, "get_transaction") and hasattr(self.given, "run_sync")):
            raise InvalidDefinition(
                "transaction() takes a SQLAlchemy AsyncSession or AsyncConnection, or nothing, "
                f"not a {type(self.given).__name__}."
            )
        exits.push_async_callback(self.given.close)
        self.connection = await exits.enter_async_context(session.borrow(self.given))
        async with with_our_rights(self.connection):
            await self.connection.fetch(MARK, worker_id)

    async def prepare(self, lease_seconds: float) -> None:
        """Get ready to write the completion."""
        is_ours = self._is_begun and self._given_transaction() is self._joined
        if is_ours and self.connection.is_closed:
            raise DatabaseUnavailable("The handler's transaction lost its connection, and stored nothing.")
        if not is_ours or not self.connection.connection.is_in_transaction():
            raise InvalidTransition(
                "The handler ended the transaction that its completion was to join. Leave it open."
            )
        if hasattr(self.given, "flush"):
            await self.given.flush()
        self._is_completing = True
        # A connection of ours must not go back to the pool in the role of a plain SET ROLE.
        is_local = self.given is not None
        idle_limit = f"{min(lease_seconds, 86_400) * 1000:.0f}"
        [row] = await self.connection.fetch(PREPARE, self.connection.address.schema, is_local, idle_limit)
        self._handlers_role = row["role_left"]

    def is_our_conflict(self, error: BaseException) -> bool:
        """Whether a statement of ours lost to another transaction. SQLAlchemy wraps the errors of its own."""
        if self._is_completing:
            return getattr(getattr(error, "orig", error), "sqlstate", None) in CONFLICTS
        return self.given is not None and isinstance(error, asyncpg.SerializationError)

    def _given_transaction(self) -> object:
        """After a commit, SQLAlchemy begins another transaction, perhaps on another connection."""
        return None if self.given is None else self.given.get_transaction()

    async def commit(self) -> None:
        # Deferred triggers run at the commit, and must have the role that the handler chose.
        await return_to_role(self.connection, self._handlers_role)
        if self.given is not None:
            await self.given.commit()
        await self._exits.aclose()

    async def roll_back(self) -> None:
        with suppress(Exception):
            async with self._exits:
                raise _RollBack
