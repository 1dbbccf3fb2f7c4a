"""What an open app does about the schema: keep its own function set, and clear away the unused ones."""

import dataclasses
import logging
from functools import partial

import anyio
import asyncpg

from queuety_async.errors import DatabaseBusy, DatabaseUnavailable, SchemaMismatch
from queuety_async.store.address import close
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.database import Session
from queuety_async.store.schema import function_sets
from queuety_async.store.schema.install import prepare_schema
from queuety_async.store.schema.versions import not_ready, read_installed
from queuety_async.store.sql_source import read_source

log = logging.getLogger("queuety")

NOTE_USE_EVERY = 3600

NOTE_USE = "SELECT queuety.note_use($1)"
FORGET = "DELETE FROM queuety.function_sets WHERE checksum = $1"


async def open_schema(session: Session) -> None:
    """Make the schema ready for this session, and keep it so until the session closes."""
    async with session.borrow() as connection:
        await prepare_schema(connection, migrate=session.settings.migrate)
    session.address.restore_functions = partial(_restore_functions, session)
    await _note_use(session)
    session.spawn(partial(_keep_noting_use, session))


async def _keep_noting_use(session: Session) -> None:
    while True:
        await anyio.sleep(NOTE_USE_EVERY)
        try:
            await _note_use(session)
        except (DatabaseUnavailable, SchemaMismatch) as error:
            log.debug("Could not record that this release is in use: %s", error)


async def _note_use(session: Session) -> None:
    [(unused,)] = await session.fetch(NOTE_USE, read_source().checksum)
    if session.settings.migrate:
        for checksum in unused:
            await _drop_unused(session, checksum)


async def _drop_unused(session: Session, checksum: str) -> None:
    try:
        async with session.borrow() as connection, connection.transaction():
            await function_sets.lock_schema(connection)
            # Asked again, since a process may have begun to use it while this one waited for the lock.
            [(unused,)] = await connection.fetch(NOTE_USE, read_source().checksum)
            if checksum in unused:
                await connection.fetch(FORGET, checksum)
                await function_sets.drop(connection, checksum)
    except (DatabaseBusy, asyncpg.PostgresError) as error:
        # The role may not own it, or a user may have built on it. A set that stays does no harm.
        log.info("The unused function set %s stays installed: %s", checksum, error)


async def _restore_functions(session: Session) -> bool:
    """Put this release's function set back if it has gone, and say whether it had.

    It goes when a dump from before this release is restored, or when this process was frozen for so long that
    the set was dropped as unused. Tables are never made here: they may be missing because a restore is under
    way, and empty ones would have none of the limits.
    """
    address, source = dataclasses.replace(session.address, restore_functions=None), read_source()
    # A connection of its own, since the caller's may be in a failed transaction, and the pool may be empty.
    connection = SchemaConnection(address, await address.connect())
    try:
        installed = await read_installed(connection, source)
        if installed.is_ready_for(source):
            return False
        if not session.settings.migrate or installed.version is None or installed.version < source.version:
            raise not_ready(address.schema, installed, source)
        log.warning("This release's functions had gone from the schema %r. Installing them.", address.schema)
        await prepare_schema(connection, migrate=True)
        return True
    finally:
        await close(connection.connection)
