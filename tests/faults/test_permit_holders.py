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
        assert [job.status for job in await app.jobs.list()] == ["processing"]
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
