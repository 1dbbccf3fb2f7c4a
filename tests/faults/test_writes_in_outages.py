"""Settles and chunks outlast a database that is down, and a reply that is lost."""

import asyncio

import pytest

from queuety_async import Queuety, current
from tests.faults.test_outages import crashed


@pytest.mark.parametrize("is_cancelled", [False, True])
@pytest.mark.slow_after_first
async def test_a_settle_is_stored_when_the_database_is_back(app, server, is_cancelled):
    has_charged, is_down, has_settled = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @app.job(account="acme", max_attempts=1)
    async def ask():
        charge = await current().charge(10)
        has_charged.set()
        await is_down.wait()
        settling = asyncio.create_task(charge.settle(90))
        await asyncio.sleep(0)
        if is_cancelled:
            settling.cancel()
        else:
            await settling
        await current().emit("said in the outage")
        has_settled.set()

    job = await ask.dispatch()
    async with app.worker(lease=300):
        await has_charged.wait()
        async with crashed(server):
            is_down.set()
            await asyncio.wait_for(has_settled.wait(), 20)
        await job.result(timeout=20)
        assert (await job.status()).spend == 90
    assert (await app.accounts.balance("acme")).spent == 90
    assert [chunk.data async for chunk in job.stream()] == ["said in the outage"]


@pytest.mark.slow
async def test_a_permits_settle_outlasts_an_outage_although_nothing_was_charged_ahead(app, server):
    has_entered, is_down, has_left = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @app.job(account="acme", max_attempts=1)
    async def ask():
        try:
            async with app.permit() as permit:
                has_entered.set()
                await is_down.wait()
                permit.settle(spend=90)
        finally:
            has_left.set()

    job = await ask.dispatch()
    async with app.worker(lease=300):
        await has_entered.wait()
        async with crashed(server):
            is_down.set()
            await asyncio.wait_for(has_left.wait(), 20)
        await job.result(timeout=20)
    assert (await app.accounts.balance("acme")).spent == 90


async def test_a_settle_and_chunks_whose_reply_is_lost_are_stored_once(app, env, network):
    async with Queuety(network.dsn, schema=env.schema) as far_app:

        @far_app.job(account="acme", max_attempts=1)
        async def ask():
            charge = await current().charge(10)
            dropped = network.drop_reply(b"second")
            await asyncio.gather(current().emit("first"), current().emit("second"), charge.settle(90))
            await dropped.wait()
            await current().emit("third")

        job = await ask.dispatch()
        await far_app.worker().flush()
        assert [chunk.data async for chunk in job.stream()] == ["first", "second", "third"]
    assert (await app.accounts.balance("acme")).spent == 90
