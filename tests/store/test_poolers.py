"""PgBouncer, and a pool of the user's own."""

import asyncio
from uuid import uuid4

import asyncpg
import pytest
from sqlalchemy import NullPool, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from queuety_async import DatabaseUnavailable, Queuety
from tests.support.pgbouncer import pgbouncer
from tests.support.waiting import eventually


async def double(n: int) -> int:
    return n * 2


async def test_a_pooler_in_session_mode_passes_wake_ups(env, server, monkeypatch, caplog):
    monkeypatch.setattr("queuety_async.store.waiters.POLL", 3600)
    with pgbouncer(server, mode="session", pool_size=20) as pooler:
        async with Queuety(pooler.dsn, schema=env.schema) as app:
            run = await app.workflow("wait").wait_for_signal("go").dispatch()
            result = asyncio.ensure_future(run.result(10))
            await eventually(lambda: app.db.fetch("SELECT FROM pg_locks WHERE locktype = 'advisory'"), 10)
            await env.app.signal(run.id, "go")
            assert await result == {}
    assert "wake-ups" not in caplog.text


FOR_PGBOUNCER = {
    "asyncpg": {
        "prepared_statement_cache_size": 0,
        "prepared_statement_name_func": lambda: f"__asyncpg_{uuid4()}__",
    },
    "psycopg": {"prepare_threshold": None},
}


@pytest.mark.parametrize(
    ("driver", "pool"), [("asyncpg", {}), ("asyncpg", {"poolclass": NullPool}), ("psycopg", {})]
)
async def test_a_sqlalchemy_session_dispatches_through_a_transaction_pooler(app, server, driver, pool):
    job, flow = app.job(double), app.workflow("wait").wait_for_signal("go")
    with pgbouncer(server, pool_size=3) as pooler:
        engine = create_async_engine(
            make_url(pooler.dsn).set(drivername=f"postgresql+{driver}"),
            connect_args=FOR_PGBOUNCER[driver],
            **pool,
        )

        async def request(number):
            async with AsyncSession(engine) as session, session.begin():
                await job.options(connection=session).dispatch(number)
                if number % 4 == 0:
                    await app.jobs.dispatch_many([job.bind(0), job.bind(0)], connection=session)
                    await (await flow.dispatch(connection=session)).signal("go", connection=session)

        for first in (0, 4, 8):
            await asyncio.gather(*(request(number) for number in range(first, first + 4)))
        await engine.dispose()
        other = await asyncpg.connect(pooler.dsn, statement_cache_size=0)
        for _ in range(3):
            assert not await other.fetch("SELECT FROM pg_prepared_statements WHERE name ~ 'asyncpg_stmt'")
        await other.close()

    assert len(await app.jobs.list(name="double")) == 18
    assert len(await app.workflows.list(status="completed")) == 3


def connector(dsn_now):
    """Like a cloud's connector, it works only on the loop that made it, and its credentials change."""
    loop = asyncio.get_running_loop()

    async def connect(*_, **options):
        assert asyncio.get_running_loop() is loop
        return await asyncpg.connect(dsn_now(), **options)

    return connect


@pytest.mark.slow
async def test_a_lease_is_kept_with_a_connector_that_works_on_one_loop(env, network, conn):
    first_password = network.password
    connect = connector(lambda: network.dsn.replace(first_password, network.password))
    async with asyncpg.create_pool(connect=connect, min_size=1, max_size=1) as pool:
        app = Queuety(pool=pool, schema=env.schema)
        job = app.job(double)
        async with app, app.worker(lease=2) as worker:

            async def is_renewed():
                read = "SELECT lease_until FROM workers WHERE id = $1"
                before = await conn.fetchval(read, worker.id)
                await eventually(lambda: conn.fetchval(f"SELECT ({read}) > $2", worker.id, before), 10)

            await is_renewed()
            network.password = "a-new-token"
            await network.cut()
            await is_renewed()
            elsewhere = await env.app.jobs.dispatch(job.name, {"n": 21})
            assert await elsewhere.result(20) == 42


async def test_a_pool_that_was_never_opened_is_named(env):
    with pytest.raises(DatabaseUnavailable, match="pool is not initialized"):
        await Queuety(pool=asyncpg.create_pool(env.dsn), schema=env.schema).__aenter__()


async def test_a_pool_whose_credentials_work_only_once_is_told_to_add_a_dsn(env, network):
    async def connect(*_, **options):
        network.password = password
        try:
            return await asyncpg.connect(network.dsn, **options)
        finally:
            network.password = "spent"

    password = network.password
    async with asyncpg.create_pool(connect=connect, min_size=1) as pool:
        with pytest.raises(DatabaseUnavailable, match="also pass a DSN"):
            await Queuety(pool=pool, schema=env.schema).__aenter__()
