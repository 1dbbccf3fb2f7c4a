"""The migration runner, given later migrations than any that exist."""

import asyncio
import secrets
import shutil
import subprocess

import asyncpg
import pytest

from queuety_async import DatabaseUnavailable, Queuety, SchemaMismatch
from queuety_async.store.address import Address
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.schema import function_sets, prepare_schema
from queuety_async.store.sql_source import SQL, read_source
from queuety_async.testing.environment import drop_schema
from tests.support.waiting import eventually
from tests.support.workers import worker_processes

VERSION = read_source().version
COMPATIBLE = "ALTER TABLE queuety.jobs ADD note text; CREATE TABLE queuety.notes (id bigint PRIMARY KEY);"
IS_WAITING = "SELECT min(pid) FROM pg_locks WHERE NOT granted"


@pytest.fixture
def migrate(env, tmp_path):
    """Runs the migrations of a later release, which has one more."""

    async def migrate(migration, schema=env.schema):
        shutil.copytree(SQL, tmp_path, dirs_exist_ok=True)
        (tmp_path / "migrations" / f"{VERSION + 1:04}_later.sql").write_text(migration)
        read_source.cache_clear()
        address = Address.of(env.dsn, schema)
        connection = await address.connect()
        try:
            await prepare_schema(SchemaConnection(address, connection), migrate=True, folder=tmp_path)
        finally:
            connection.terminate()

    return migrate


@pytest.fixture
async def empty_schema(env):
    name = f"empty_{secrets.token_hex(4)}"
    yield name
    await drop_schema(env.dsn, name)


@pytest.fixture
def dump(server):
    def dump(schema):
        command = [server.binaries / "pg_dump", "--schema-only", f"--schema={schema}", server.dsn]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        # Some versions wrap a dump in commands with a random key.
        return [line for line in text.replace(schema, "SCHEMA").splitlines() if not line.startswith("\\")]

    return dump


async def test_an_upgrade_equals_a_fresh_install_and_keeps_the_jobs(app, env, migrate, empty_schema, dump):
    @app.job
    async def kept() -> str:
        return "kept"

    job, before = await kept.dispatch(), dump(env.schema)
    await migrate(COMPATIBLE)
    await migrate(COMPATIBLE, empty_schema)
    await app.worker().flush()
    assert await job.result(timeout=0) == "kept"
    async with app.db.session.borrow() as connection:
        await function_sets.drop(connection, read_source().checksum)
    assert before != dump(env.schema) == dump(empty_schema)


@pytest.mark.parametrize("interruption", ["error", "lost connection"])
@pytest.mark.slow_after_first
async def test_an_interrupted_upgrade_leaves_the_schema_whole(env, conn, migrate, dump, interruption):
    before = dump(env.schema)
    if interruption == "error":
        with pytest.raises(asyncpg.DivisionByZeroError):
            await migrate(f"{COMPATIBLE} SELECT 1 / 0")
    else:
        with pytest.raises(DatabaseUnavailable):
            await migrate(f"{COMPATIBLE} SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(60)")
    assert dump(env.schema) == before
    assert await conn.fetchval("SELECT version FROM schema_version") == VERSION
    await migrate(COMPATIBLE)
    assert await conn.fetchval("SELECT version FROM schema_version") == VERSION + 1


async def test_old_workers_go_on_through_a_compatible_upgrade(app, open_app, migrate):
    ran = []

    @app.job(max_attempts=1)
    async def work(number: int) -> None:
        ran.append(number)

    async with app.worker(concurrency=5):
        upgrade, jobs = asyncio.create_task(migrate(COMPATIBLE)), []
        while not upgrade.done():
            jobs.append(await work.dispatch(len(jobs)))
        await upgrade
        jobs.append(await work.dispatch(len(jobs)))
        await asyncio.gather(*(job.result(timeout=20) for job in jobs))
    assert sorted(ran) == list(range(len(jobs)))
    await open_app()


@pytest.mark.slow
async def test_an_upgrade_that_waits_for_a_long_transaction_lets_workers_past(app, conn, migrate):
    @app.job
    async def nothing() -> None: ...

    async with app.worker():
        async with conn.transaction():
            await nothing.options(connection=conn).dispatch()
            upgrade = asyncio.create_task(migrate(COMPATIBLE))
            await eventually(lambda: conn.fetchval(IS_WAITING))
            await (await nothing.dispatch()).result(timeout=30)
            assert not upgrade.done()
        await upgrade


async def test_a_schema_that_needs_newer_code_is_refused_by_name(env, open_app, migrate):
    await migrate(f"-- oldest code: {VERSION + 1}\n{COMPATIBLE}")
    with pytest.raises(SchemaMismatch, match=f"'{env.schema}' is at version {VERSION + 1}.*Upgrade"):
        await open_app()


async def test_without_migrate_a_missing_schema_is_refused_by_name(env, empty_schema):
    with pytest.raises(SchemaMismatch, match=f"'{empty_schema}' is not installed.*queuety migrate"):
        async with Queuety(env.dsn, schema=empty_schema, migrate=False):
            pass


async def test_a_schema_with_someone_elses_tables_is_refused_and_left_alone(env, conn, empty_schema, dump):
    await conn.execute(f"CREATE SCHEMA {empty_schema}; CREATE TABLE {empty_schema}.jobs (title text)")
    before = dump(empty_schema)
    with pytest.raises(SchemaMismatch, match=f"'{empty_schema}'.*\"jobs\" already exists"):
        async with Queuety(env.dsn, schema=empty_schema):
            pass
    assert dump(empty_schema) == before


async def test_a_schema_with_someone_elses_version_table_is_refused_by_name(env, conn, empty_schema):
    await conn.execute(f"CREATE SCHEMA {empty_schema}; CREATE TABLE {empty_schema}.schema_version (rank int)")
    with pytest.raises(SchemaMismatch, match=f"'{empty_schema}'"):
        async with Queuety(env.dsn, schema=empty_schema):
            pass


async def test_ten_apps_open_an_empty_database_together(env, empty_schema):
    async def open_one():
        async with Queuety(env.dsn, schema=empty_schema, group_cost_budgets={"a": 1, "b": 2}) as app:
            return (await app.db.fetch("SELECT version FROM queuety.schema_version"))[0][0]

    assert await asyncio.gather(*(open_one() for _ in range(10))) == [VERSION] * 10


@pytest.mark.slow
async def test_ten_processes_open_an_empty_database_together(env, conn, empty_schema):
    async with worker_processes(env.dsn, empty_schema, module="tests.faults.remote") as workers:
        async with conn.transaction():
            # They all line up at the runner's lock, and are let go at once.
            await conn.execute("SELECT pg_advisory_xact_lock(hashtext($1), 0)", f'"{empty_schema}".migration')
            fleet = [await workers.start() for _ in range(10)]
            await eventually(
                lambda: conn.fetchval("SELECT count(*) = 10 FROM pg_locks WHERE NOT granted"), 90
            )
        await eventually(
            lambda: conn.fetchval("SELECT to_regclass($1) IS NOT NULL", f"{empty_schema}.workers")
        )
        await eventually(lambda: conn.fetchval(f"SELECT count(*) = 10 FROM {empty_schema}.workers"))
        assert [worker.returncode for worker in fleet] == [None] * 10


async def test_a_database_that_is_not_in_utf8_is_refused(env, conn):
    name = f"db_{secrets.token_hex(4)}"
    await conn.execute(f"CREATE DATABASE {name} ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    async with asyncpg.create_pool(env.dsn, database=name, min_size=0) as pool:
        with pytest.raises(SchemaMismatch, match=r"SQL_ASCII.*UTF8"):
            await Queuety(pool=pool).__aenter__()
    await conn.execute(f"DROP DATABASE {name} WITH (FORCE)")
