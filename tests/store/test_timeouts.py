"""Hosted databases end statements that take too long. Callers learn that from one of our errors."""

import asyncio

import asyncpg
import psycopg
import pytest

from queuety_async import DatabaseBusy, DatabaseUnavailable, Queuety
from tests.support.waiting import eventually, holds_someone_up

CANCEL_WAITERS = """
SELECT count(pg_cancel_backend(pid)) FROM pg_locks
WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))
"""
IS_IDLE_IN_TRANSACTION = "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction'"


def with_setting(env, setting):
    return Queuety(f"{env.dsn}{'&' if '?' in env.dsn else '?'}{setting}", schema=env.schema)


def door_of(app):
    return app.machine("door").state("shut").on("open", "ajar").state("ajar").on("close", "shut")


@pytest.mark.parametrize("setting", ["statement_timeout", "lock_timeout"])
async def test_an_event_that_times_out_behind_a_lock_is_not_stored_and_can_be_sent_again(env, conn, setting):
    door = await door_of(env.app).dispatch()
    async with with_setting(env, f"{setting}=400") as app:
        async with conn.transaction():
            await door.send("open", connection=conn)
            with pytest.raises(DatabaseBusy, match=f"{setting.replace('_', ' ')}.*stored nothing") as raised:
                await app.machines.get(door.id).send("open")
        assert isinstance(raised.value.__cause__, asyncpg.PostgresError)
        assert (await door.status()).current_state == "ajar"
        await app.machines.get(door.id).send("close")
    assert (await door.status()).current_state == "shut"


async def test_each_kind_of_call_names_the_timeout_and_stores_nothing(env, conn):
    app = with_setting(env, "lock_timeout=20")
    job = app.job(lambda: None, name="job")
    flow = app.workflow("flow").wait_for_signal("go")

    async with app:
        handle, run = await job.dispatch(), await flow.dispatch()
        calls = [
            job.dispatch,
            job.options(unique=True).dispatch,
            lambda: app.jobs.dispatch_many([job.bind(), job.bind()]),
            handle.status,
            handle.cancel,
            app.jobs.list,
            app.jobs.cancel_all,
            flow.dispatch,
            flow.idempotency_key("key").dispatch,
            lambda: run.signal("go"),
            run.cancel,
            run.timeline,
            run.fork,
            lambda: app.erase(account="acme"),
        ]
        async with conn.transaction():
            await conn.execute("LOCK jobs, runs")
            for call in calls:
                with pytest.raises(DatabaseBusy, match="lock timeout"):
                    await asyncio.wait_for(call(), 20)
        assert [(each.id, each.status) for each in await app.jobs.list()] == [(handle.id, "pending")]
        assert [(each.id, each.status) for each in await app.workflows.list()] == [
            (run.id, "waiting_for_signal")
        ]


async def test_a_timeout_in_a_callers_transaction_says_to_roll_it_back(app, env, conn):
    job = app.job(lambda: None, name="job")
    async with conn.transaction(), await psycopg.AsyncConnection.connect(env.dsn) as other:
        await job.options(unique=True, connection=conn).dispatch()
        await other.execute("SET lock_timeout = 20")
        with pytest.raises(DatabaseBusy, match="Roll your transaction back"):
            await job.options(unique=True, connection=other).dispatch()
        await other.rollback()


async def test_a_statement_that_an_administrator_cancels_is_named(app, conn):
    job = app.job(lambda: None, name="job")
    await job.dispatch()
    async with conn.transaction():
        await conn.execute("LOCK jobs")
        dispatching = asyncio.create_task(job.dispatch())
        await holds_someone_up(conn)
        await conn.execute(CANCEL_WAITERS)
        with pytest.raises(DatabaseBusy, match="user request"):
            await dispatching
    assert await app.jobs.count() == 1


async def test_a_server_that_is_out_of_memory_is_busy_and_loses_no_outcome(app, conn, caplog):
    calls = []
    job = app.job(lambda: calls.append("ran") or 7, name="job")
    await conn.execute("""
        CREATE FUNCTION no_memory() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN RAISE out_of_memory USING MESSAGE = 'out of memory'; END $$;
        CREATE TRIGGER no_memory BEFORE INSERT ON jobs FOR EACH ROW EXECUTE FUNCTION no_memory();
        CREATE TRIGGER no_memory BEFORE INSERT ON finished_jobs FOR EACH ROW EXECUTE FUNCTION no_memory()
    """)
    with pytest.raises(DatabaseBusy, match=r"out of memory.*stored nothing"):
        await job.dispatch()
    await conn.execute("DROP TRIGGER no_memory ON jobs")
    handle = await job.dispatch()
    async with app.worker():
        await eventually(lambda: "out of memory" in caplog.text)
        await conn.execute("DROP TRIGGER no_memory ON finished_jobs")
        assert (await handle.result(20), calls, await app.jobs.count()) == (7, ["ran"], 1)


async def test_a_result_is_awaited_through_timeouts(env, conn):
    job = await env.app.job(lambda: 7, name="job").dispatch()
    async with with_setting(env, "lock_timeout=20") as app:
        async with conn.transaction():
            await conn.execute("LOCK jobs, finished_jobs")
            result = asyncio.create_task(app.jobs.get(job.id).result(20))
            await asyncio.wait([result], timeout=0.2)
        await env.app.worker().flush()
        assert await result == 7


async def test_a_call_that_loses_a_deadlock_is_made_again(env, conn):
    job = env.app.job(lambda: None, name="job").options(account="acme")
    first, second = await job.dispatch(), await job.dispatch()
    await conn.execute("SET deadlock_timeout = '1min'")
    async with with_setting(env, "deadlock_timeout=300") as app:
        async with conn.transaction():
            await conn.execute("SELECT FROM jobs WHERE id = $1 FOR UPDATE", second.id)
            erasing = asyncio.create_task(app.erase(account="acme"))
            await holds_someone_up(conn)
            await conn.execute("SELECT FROM jobs WHERE id = $1 FOR UPDATE", first.id)
        assert (await erasing).jobs == 2


@pytest.mark.slow
async def test_a_sender_that_is_cut_off_with_a_machine_locked_does_not_keep_it(env, conn, network):
    door = await door_of(env.app).dispatch()
    async with Queuety(network.dsn, schema=env.schema) as far:
        async with conn.transaction():
            await door.send("open", connection=conn)
            sending = asyncio.create_task(far.machines.get(door.id).send("open"))
            await holds_someone_up(conn)
            network.silence()
        await eventually(lambda: conn.fetchval(IS_IDLE_IN_TRANSACTION))
        await asyncio.wait_for(door.send("close"), 30)
        network.resume()
        with pytest.raises(DatabaseUnavailable):
            await sending
    assert (await door.status()).current_state == "shut"
