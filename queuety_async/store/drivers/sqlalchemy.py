"""Reach the driver's connection under a SQLAlchemy session. Imported only when one is passed."""

from functools import partial
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session

from queuety_async.errors import InvalidDefinition
from queuety_async.store.drivers.calling_thread import run_blocking
from queuety_async.store.drivers.pooled_asyncpg import PooledAsyncpg, is_behind_pooler

IS_POOLED = "queuety_is_behind_pooler"


async def joined_connection(given: Any) -> Any:
    """The connection of the session's transaction, which this begins if need be."""
    if hasattr(given, "registry") and not isinstance(given, scoped_session):  # It is an async_scoped_session.
        given = given()
    if hasattr(given, "run_sync"):
        driver, notes = await given.run_sync(_begin, given)
    else:
        driver, notes = await run_blocking(partial(_begin, given, given))
    if not hasattr(driver, "get_server_pid"):
        return driver
    if IS_POOLED not in notes:
        notes[IS_POOLED] = await is_behind_pooler(driver)
    return PooledAsyncpg(driver) if notes[IS_POOLED] else driver


def _begin(given: Session | scoped_session[Any] | Connection, outer: Any) -> tuple[Any, dict[str, Any]]:
    """The driver's connection, and a dictionary that lasts as long as it does.

    `outer` is what the user passed, which may be an async wrapper of `given`.
    """
    given = given() if isinstance(given, scoped_session) else given
    connection = _connection_of(given, outer) if isinstance(given, Session) else given
    driver: Any = connection.connection.driver_connection
    if connection.dialect.driver == "asyncpg":
        if not driver.is_in_transaction():
            # SQLAlchemy sends BEGIN only with its own first statement. Ours would commit at once.
            connection.exec_driver_sql("SELECT")
        is_autocommit = not driver.is_in_transaction()
    elif connection.dialect.driver == "psycopg":
        if not connection.in_transaction():
            # Otherwise SQLAlchemy would see nothing to commit.
            connection.begin()
        is_autocommit = driver.autocommit
    else:
        raise InvalidDefinition(
            f"The SQLAlchemy engine uses {connection.dialect.driver}. "
            "Queuety needs postgresql+asyncpg:// or postgresql+psycopg://."
        )
    if is_autocommit:
        raise InvalidDefinition(
            "The SQLAlchemy session is in AUTOCOMMIT, so it has no transaction to join. "
            "Use one with another isolation level."
        )
    return driver, connection.info


def _connection_of(session: Session, outer: Any) -> Connection:
    try:
        return session.connection()
    except UnboundExecutionError as error:
        # A session made with binds= chooses an engine for each model, and our statements name no model.
        # Before SQLAlchemy 2.1, only an async session says what its binds are.
        binds = getattr(session, "binds", None) or getattr(outer, "binds", {})
        engines = {
            getattr(each, "sync_connection", None) or getattr(each, "sync_engine", each)
            for each in binds.values()
        }
        if len(engines) == 1:
            return session.connection(bind_arguments={"bind": engines.pop()})
        raise InvalidDefinition(
            "The SQLAlchemy session has no single engine. Give it bind= for Queuety's database too."
        ) from error
