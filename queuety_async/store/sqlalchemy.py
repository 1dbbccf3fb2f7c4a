"""Reach the asyncpg connection under a SQLAlchemy session. Imported only when one is passed."""

from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession

from queuety_async.errors import InvalidDefinition
from queuety_async.store.address import Connection


async def begun_connection(given: AsyncSession | AsyncConnection) -> Connection:
    connection = await given.connection() if isinstance(given, AsyncSession) else given
    if connection.dialect.driver != "asyncpg":
        raise InvalidDefinition(
            f"The SQLAlchemy engine uses {connection.dialect.driver}; Queuety needs postgresql+asyncpg://."
        )
    raw = await connection.get_raw_connection()
    driver: Connection = raw.driver_connection  # type: ignore[assignment]
    if not driver.is_in_transaction():
        # SQLAlchemy sends BEGIN only with its own first statement. Ours would commit at once.
        await connection.exec_driver_sql("SELECT")
    if not driver.is_in_transaction():
        raise InvalidDefinition(
            "The SQLAlchemy session is in AUTOCOMMIT, so it has no transaction to join. "
            "Use one with another isolation level."
        )
    return driver
