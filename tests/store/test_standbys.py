"""A database that takes no writes: a standby during a failover, or a full disk."""

import asyncio
from contextlib import suppress

import asyncpg
import pytest

from queuety_async import DatabaseUnavailable, Queuety
from queuety_async.localdb import throwaway
from tests.support.proxy import proxy
from tests.support.waiting import eventually


async def double(n: int) -> int:
    return n * 2


async def dispatched(job):
    with suppress(DatabaseUnavailable):
        return await job.dispatch(21)


@pytest.fixture(scope="module")
def standby():
    """It has Queuety's schema, and none of the work that the tests add to the primary."""

    async def install():
        async with Queuety(server.dsn):
            pass

    with throwaway(settings={"fsync": "off"}) as server:
        asyncio.run(install())
        server.stop()
        (server.data_directory / "standby.signal").touch(0o644)
        server.start()
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("route", ["dsn", "pool"])
async def test_an_address_that_points_at_a_standby_for_a_moment_finds_the_primary_again(
    server, standby, route
):
    async with proxy(server.socket_path) as network, asyncpg.create_pool(network.dsn, min_size=0) as pool:
        app = Queuety(network.dsn) if route == "dsn" else Queuety(pool=pool)
        job = app.job(double)
        async with app, app.worker():
            waiting = asyncio.ensure_future((await job.options(delay=2).dispatch(1)).result(30))
            network.socket_path = standby.socket_path
            await network.cut()
            for _ in range(10):
                for options in ({}, {"unique": True}):
                    with pytest.raises(DatabaseUnavailable, match=r"standby|Lost the connection"):
                        await job.options(**options).dispatch(0)
                await asyncio.sleep(0.2)
            network.socket_path = server.socket_path

            assert await waiting == 2
            assert await (await job.options(unique=True).dispatch(21)).result(30) == 42


@pytest.mark.slow
async def test_of_two_hosts_the_primary_is_used_and_a_lone_standby_can_be_read(env, server, standby):
    both = f"postgresql://postgres@/postgres?host={standby.directory},{server.directory}&port=5432"
    async with Queuety(both, schema=env.schema) as app:
        assert await app.job(double).dispatch(1)
    async with Queuety(standby.dsn) as reader:
        assert await reader.jobs.list() == []


@pytest.mark.slow
async def test_a_connection_that_was_read_only_is_replaced(server, conn, database):
    app = Queuety(server.dsn.replace("/postgres?", f"/{database}?"))
    job = app.job(double)
    async with app, app.worker():
        await conn.execute(f"ALTER DATABASE {database} SET default_transaction_read_only = on")
        await conn.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = $1", database
        )
        with suppress(DatabaseUnavailable):
            await job.dispatch(0)
        with pytest.raises(DatabaseUnavailable, match="read-only"):
            await job.dispatch(0)
        await conn.execute(f"ALTER DATABASE {database} RESET default_transaction_read_only")

        assert await (await eventually(lambda: dispatched(job))).result(20) == 42


async def test_a_read_only_transaction_of_the_callers_is_refused_and_its_connection_left_open(app, conn):
    with pytest.raises(DatabaseUnavailable, match="read-only"):
        async with conn.transaction(readonly=True):
            await app.job(double).options(connection=conn).dispatch(1)
    assert await conn.fetchval("SELECT 1") == 1


async def test_a_full_disk_is_named_and_a_finished_job_is_stored_once_there_is_room(app, conn):
    await conn.execute("""
        CREATE SEQUENCE refusals;
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$ BEGIN
            PERFORM nextval('refusals');
            RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device';
        END $$
    """)
    starts = []
    job = app.job(lambda: starts.append(None), name="note", max_attempts=1)
    handle = await job.dispatch()
    await conn.execute("""
        CREATE TRIGGER full_disk BEFORE INSERT ON jobs FOR EACH ROW EXECUTE FUNCTION refuse();
        CREATE TRIGGER full_disk BEFORE INSERT ON finished_jobs FOR EACH ROW EXECUTE FUNCTION refuse()
    """)
    with pytest.raises(DatabaseUnavailable, match="disk is full"):
        await job.dispatch()
    async with app.worker():
        await eventually(lambda: conn.fetchval("SELECT last_value > 2 FROM refusals"))
        await conn.execute("DROP TRIGGER full_disk ON finished_jobs")
        await handle.result(20)
    assert len(starts) == 1
