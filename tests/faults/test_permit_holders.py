"""Processes that hold permits are killed, or lose their connections."""

import asyncio

import pytest

from queuety_async import DatabaseUnavailable, Queuety
from tests.support.waiting import eventually

WEB_PROCESS = """
import asyncio, os
from queuety_async import Queuety

async def main():
    async with Queuety(schema=os.environ["QUEUETY_SCHEMA"], permit_lease=0.5) as app:
        async def call():
            async with app.permit(uses={"model": 1}, spend=7):
                print("entered")
                await asyncio.sleep(600)

        with app.acting_for("acme"):
            await asyncio.gather(call(), call())

asyncio.run(main())
"""
LEDGER = "SELECT amount, is_settled FROM spend_ledger ORDER BY id"


@pytest.fixture
async def remote_app(env, network):
    async with Queuety(network.dsn, schema=env.schema, permit_lease=2) as app:
        yield app


async def test_a_killed_process_frees_its_permits_with_its_lease_although_no_worker_runs(app, conn, workers):
    await app.groups.set_budget("model", 1)
    web = await workers.python("-c", WEB_PROCESS)
    await web.prints("entered")
    await web.kill()
    async with app.permit(uses={"model": 1}, timeout=20):
        assert [status for (status,) in await conn.fetch("SELECT status FROM jobs")] == ["processing"]
    assert [tuple(row) for row in await conn.fetch(LEDGER)] == [(7, False)]


@pytest.mark.slow
async def test_a_holder_that_is_cut_off_is_cancelled_before_another_gets_its_units(app, remote_app, network):
    await app.groups.set_budget("model", 1)
    events = []

    async def hold():
        async with remote_app.permit(uses={"model": 1}):
            events.append("entered")
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                events.append("cancelled")
                raise

    holding = asyncio.create_task(hold())
    await eventually(lambda: events)
    network.silence()
    async with app.permit(uses={"model": 1}, timeout=20):
        assert events == ["entered", "cancelled"]
    with pytest.raises(DatabaseUnavailable, match="lease"):
        await holding
    network.resume()


async def test_a_lost_connection_loses_no_settle_no_held_permit_and_no_waiter(app, conn, remote_app, network):
    await app.groups.set_budget("model", 1)

    async def call():
        async with remote_app.permit(uses={"model": 1}, spend=10) as permit:
            permit.settle(spend=2)

    with remote_app.acting_for("acme"):
        async with remote_app.permit(uses={"model": 1}, spend=10) as permit:
            waiter = asyncio.create_task(call())
            await eventually(lambda: conn.fetchval("SELECT count(*) FROM waiting_jobs"))
            await network.cut()
            await eventually(lambda: conn.fetchval("SELECT max(connection) FROM workers"))
            assert not waiter.done()
            await network.cut()
            permit.settle(spend=1)
    await asyncio.wait_for(waiter, 20)
    await eventually(lambda: conn.fetchval("SELECT count(*) = 0 FROM jobs"))
    assert [tuple(row) for row in await conn.fetch(LEDGER)] == [(1, True), (2, True)]


@pytest.mark.parametrize("status", ["pending", "processing"])
async def test_an_idle_holder_ends_a_permit_that_a_failover_brings_back(app, conn, monkeypatch, status):
    monkeypatch.setattr("queuety_async.permits.line.CHECK_SERVER_EVERY", 0.1)
    await app.groups.set_budget("model", 1)
    async with app.permit(uses={"model": 1}):
        await conn.execute("CREATE TEMPORARY TABLE replica AS TABLE jobs")
    await eventually(lambda: conn.fetchval("SELECT count(*) = 0 FROM jobs"))
    if status == "pending":
        await conn.execute("UPDATE replica SET status = 'pending', claim = NULL, worker_id = NULL")

    # No connection breaks, as behind a pooler. A table in a new file is what marks a restore.
    await conn.execute("INSERT INTO jobs TABLE replica")
    await conn.execute("VACUUM FULL schema_version")
    await eventually(lambda: conn.fetchval("SELECT count(*) = 0 FROM jobs"))
    async with app.permit(uses={"model": 1}, timeout=20):
        pass


async def test_a_waiting_permit_that_a_failover_loses_is_asked_for_again(app, conn):
    async def call():
        async with app.permit(uses={"model": 1}, timeout=20):
            return "entered"

    await app.groups.pause("model")
    caller = asyncio.create_task(call())
    await eventually(lambda: conn.fetchval("DELETE FROM jobs RETURNING id"))
    await conn.execute("VACUUM FULL schema_version")
    await app.groups.resume("model")
    assert await caller == "entered"
