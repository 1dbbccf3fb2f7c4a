"""Roles as hosted databases make them: with few connections, few rights, or another role to switch to."""

import asyncio
import secrets
from contextlib import asynccontextmanager

import asyncpg
import pytest
from sqlalchemy import create_engine, event, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from queuety_async import Queuety, current
from queuety_async.store.sql_source import in_schema
from tests.support.pgbouncer import pgbouncer
from tests.support.waiting import eventually
from tests.support.workers import worker_processes

LEASE = 2
LOCKS_A_ROW = """
@app.job
async def lock_row() -> int:
    connection = await current().transaction()
    await connection.execute("UPDATE own.rows SET pid = $1", os.getpid())
    note("locked")
    await asyncio.sleep(600 if current().attempt == 1 else 0)
    return os.getpid()
"""


class Role:
    """It owns the schema `own`, in a database of its own. `admin` is a superuser's connection there."""

    def __init__(self, server, database):
        self.name = f"role_{secrets.token_hex(4)}"
        self.dsn_of = lambda user: server.dsn.replace("postgres@/postgres", f"{user}@/{database}")
        self.dsn = self.dsn_of(self.name)


@pytest.fixture
async def role(server, database):
    role = Role(server, database)
    role.admin = await asyncpg.connect(role.dsn_of("postgres"))
    await role.admin.execute(f"""
        CREATE ROLE {role.name} LOGIN; CREATE SCHEMA own AUTHORIZATION {role.name};
        CREATE TABLE own.rows (pid integer); ALTER TABLE own.rows OWNER TO {role.name}
    """)
    yield role
    await role.admin.close()


async def many_transactions(app, seconds):
    """Each handler holds a transaction, and also calls the app in each of the ways that need a connection."""
    starts = []

    @app.job
    async def later() -> None: ...

    @app.job(max_attempts=1)
    async def write(number: int) -> None:
        starts.append(number)
        await (await current().transaction()).execute("INSERT INTO own.rows VALUES ($1)", number)
        await asyncio.sleep(seconds)
        await current().progress(1)
        await (await later.dispatch()).status()

    async with app, app.worker(lease=LEASE, concurrency=30):
        jobs = await app.jobs.dispatch_many(write.bind(number) for number in range(12))
        await asyncio.gather(*(job.result(100) for job in jobs))
    assert sorted(starts) == list(range(12))


DURATIONS = [0.05, pytest.param(LEASE * 1.2, marks=pytest.mark.slow)]


@pytest.mark.parametrize("seconds", DURATIONS)
@pytest.mark.parametrize("pool", ["ours", pytest.param("the user's", marks=pytest.mark.slow)])
@pytest.mark.slow
async def test_a_role_with_ten_connections_runs_many_transactions_once_each(role, pool, seconds):
    await role.admin.execute(f"ALTER ROLE {role.name} CONNECTION LIMIT 10")
    if pool == "ours":
        return await many_transactions(Queuety(role.dsn, schema="own"), seconds)
    async with asyncpg.create_pool(role.dsn, min_size=0, max_size=20) as own:
        return await many_transactions(Queuety(pool=own, schema="own"), seconds)


@pytest.mark.slow
@pytest.mark.parametrize("seconds", DURATIONS)
@pytest.mark.parametrize("listens", [True, False])
async def test_transactions_leave_a_pooler_a_server_for_all_else(server, database, role, listens, seconds):
    with pgbouncer(server, database, pool_size=6, user=role.name) as pooler:
        app = Queuety(pooler.dsn, schema="own", pool_size=30, listen_dsn=role.dsn if listens else None)
        await many_transactions(app, seconds)


async def is_renewed(admin):
    before = await admin.fetchval("SELECT lease_until FROM own.workers")
    await eventually(lambda: admin.fetchval("SELECT lease_until > $1 FROM own.workers", before), 10)


async def test_the_lease_goes_by_listen_dsn_while_others_hold_all_of_a_poolers_servers(
    server, database, role
):
    with pgbouncer(server, database, pool_size=1, user=role.name) as pooler:
        app = Queuety(pooler.dsn, schema="own", listen_dsn=role.dsn)
        async with app, app.worker(lease=LEASE):
            other = await asyncpg.connect(pooler.dsn, statement_cache_size=0)
            async with other.transaction():
                await is_renewed(role.admin)
            await other.close()


@pytest.mark.slow
async def test_the_lease_is_renewed_when_listen_dsn_is_down(role):
    app = Queuety(role.dsn, schema="own", listen_dsn="postgresql:///none?host=/nowhere")
    async with app, app.worker(lease=LEASE):
        await is_renewed(role.admin)


@pytest.mark.parametrize(
    "right", ["SELECT ON pg_stat_activity", "SELECT ON pg_locks", "EXECUTE ON FUNCTION pg_terminate_backend"]
)
@pytest.mark.slow_after_first
async def test_a_role_that_cannot_end_connections_works_and_says_so(role, right, caplog):
    await role.admin.execute(f"REVOKE {right} FROM PUBLIC")
    app = Queuety(role.dsn, schema="own")
    started = asyncio.Event()

    @app.job(backoff=[0])
    async def outlive_worker() -> int:
        if current().attempt == 1:
            await current().transaction()
            started.set()
            await asyncio.Event().wait()
        return current().attempt

    async with app, app.worker(lease=LEASE) as worker:
        await is_renewed(role.admin)
        said = await role.admin.fetchval("SELECT limitations::text FROM own.worker_status")
        assert right.split()[-1] in said
        assert right.split()[-1] in caplog.text

        job = await outlive_worker.dispatch()
        await started.wait()
        await role.admin.execute(in_schema("SELECT queuety.reap_worker($1)", "own"), worker.id)
        assert await job.result(20) == 2


@pytest.mark.slow
async def test_a_frozen_workers_locks_are_ended_when_the_login_role_switches_to_the_owner(role):
    login = f"{role.name}_login"
    await role.admin.execute(f"""
        CREATE ROLE {login} LOGIN NOINHERIT IN ROLE {role.name}; ALTER ROLE {login} SET role = {role.name};
        INSERT INTO own.rows VALUES (0)
    """)
    dsn = role.dsn_of(login)
    async with worker_processes(dsn, "own", source=LOCKS_A_ROW) as workers, Queuety(dsn, schema="own") as app:
        frozen = await workers.start("--lease", LEASE)
        await eventually(lambda: role.admin.fetchval("SELECT count(*) FROM own.workers"))
        job = await app.jobs.dispatch("lock_row")
        await workers.ledger.wait_for("locked")
        frozen.freeze()
        heir = await workers.start("--lease", LEASE)
        assert await job.result(30) == heir.pid
        assert "not possible" not in heir.output


@pytest.mark.parametrize("way", ["SET LOCAL ROLE", "SET ROLE", "as a session begins"])
@pytest.mark.slow_after_first
async def test_a_handler_switches_role_in_its_transaction_as_row_level_security_needs(role, way):
    tenant = f"{role.name}_tenant"
    await role.admin.execute(f"""
        CREATE ROLE {tenant} ROLE {role.name};
        CREATE TABLE notes (author text DEFAULT current_user, checked_by text);
        GRANT ALL ON notes TO {tenant};
        CREATE FUNCTION sign() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN UPDATE notes SET checked_by = current_user WHERE checked_by IS NULL; RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER sign AFTER INSERT ON notes INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION sign()
    """)
    app = Queuety(role.dsn, schema="own", pool_size=2)
    engine = create_async_engine(make_url(role.dsn).set(drivername="postgresql+asyncpg"))

    @asynccontextmanager
    async def as_tenant():
        if way == "as a session begins":
            session = AsyncSession(engine)
            switch = f"SET LOCAL ROLE {tenant}"
            event.listen(session.sync_session, "after_begin", lambda *each: each[2].exec_driver_sql(switch))
            yield await current().transaction(session)
            await session.execute(text("INSERT INTO notes DEFAULT VALUES"))
        else:
            connection = await current().transaction()
            await connection.execute(f"{way} {tenant}")
            yield connection
            await connection.execute("INSERT INTO notes DEFAULT VALUES")

    @app.job(max_attempts=1)
    async def write() -> None:
        async with as_tenant():
            pass

    @app.step(max_attempts=1)
    async def step(state):
        async with as_tenant() as connection:
            return {"job": (await write.options(connection=connection).dispatch()).id}

    async with app, app.worker():
        state = await (await app.workflow("flow").then(step).dispatch()).result(20)
        await app.jobs.get(state["job"]).result(20)
        assert len(await app.jobs.list()) == 2
    await engine.dispose()

    assert [tuple(row) for row in await role.admin.fetch("TABLE notes")] == [(tenant, tenant)] * 2


async def test_a_sync_session_given_to_transaction_is_refused_by_name(app, env):
    @app.job(max_attempts=1)
    async def write():
        engine = create_engine(make_url(env.dsn).set(drivername="postgresql+psycopg"))
        await current().transaction(Session(engine))

    job = await write.dispatch()
    await app.worker().flush()

    assert "AsyncSession or AsyncConnection, or nothing, not a Session" in (await job.status()).error
