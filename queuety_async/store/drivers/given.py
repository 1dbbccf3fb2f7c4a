"""Find out what kind of connection a user has passed."""

from functools import partial
from typing import Any, Protocol, TypeAlias, cast

import asyncpg

from queuety_async.errors import InvalidDefinition
from queuety_async.store.address import Connection
from queuety_async.store.drivers.adapter import Adapter
from queuety_async.store.drivers.calling_thread import calling_thread, run_blocking


class _Asyncpg(Protocol):
    def is_in_transaction(self) -> bool: ...


class _Committable(Protocol):
    def commit(self) -> object: ...


AnyConnection: TypeAlias = _Asyncpg | _Committable | None
"""A connection of asyncpg, psycopg or Django, or a SQLAlchemy session or connection."""


async def driver_connection(given: Any) -> Connection:
    """An asyncpg connection, or an `Adapter` that stands in for one.

    A library is imported only once an object of its own has been passed, since none of them is required.
    """
    if isinstance(given, asyncpg.Connection | Adapter):
        return cast(Connection, given)
    kind = type(given)
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "psycopg" in libraries and hasattr(given, "autocommit"):
        from queuety_async.store.drivers.psycopg import Psycopg

        return cast(Connection, Psycopg(given))
    if "sqlalchemy" in libraries and hasattr(given, "commit"):
        from queuety_async.store.drivers.sqlalchemy import joined_connection

        return await driver_connection(await joined_connection(given))
    if "django" in libraries:
        if calling_thread.get() is None:
            raise InvalidDefinition(
                "Django's connection belongs to its thread, so use it through app.blocking(...)."
            )
        return await driver_connection(await run_blocking(partial(_under_django, given)))
    name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
    raise InvalidDefinition(
        "connection= takes a connection of asyncpg, psycopg 3 or Django, or a SQLAlchemy Session, "
        f"Connection, AsyncSession or AsyncConnection, not a {name}."
    )


def _under_django(given: Any) -> object:
    if not hasattr(given, "ensure_connection"):
        raise InvalidDefinition("connection= takes django.db.connection, or one of django.db.connections.")
    given.validate_no_broken_transaction()
    given.ensure_connection()
    return given.connection
