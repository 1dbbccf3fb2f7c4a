import asyncio

import pytest

from tests.support.waiting import eventually, holds_someone_up


@pytest.fixture(autouse=True)
def waiters_never_poll(monkeypatch):
    monkeypatch.setattr("queuety_async.store.waiters.POLL", 3600)


async def test_results_of_jobs_and_runs_arrive_without_polling(app):
    @app.job
    async def slowly() -> str:
        await asyncio.sleep(0.05)
        return "done"

    @app.step
    async def step(state):
        return {"job": await slowly.function()}

    async with app.worker():
        for _ in range(2):
            assert await (await slowly.dispatch()).result(timeout=10) == "done"
            assert await (await app.workflow("w").then(step).dispatch()).result(timeout=10) == {"job": "done"}


async def test_a_first_waiter_hears_of_an_ending_that_was_being_committed_as_it_came(app, conn):
    release = asyncio.Event()

    @app.job
    async def held() -> str:
        await release.wait()
        return "done"

    job = await held.dispatch()
    await held.dispatch()
    async with app.worker(concurrency=1):
        await eventually(lambda: conn.fetchval("SELECT count(*) FROM job_status WHERE status = 'processing'"))
        async with conn.transaction():
            # The exchange that completes the first job then reads this table, to claim the second.
            await conn.execute("LOCK limits")
            release.set()
            await holds_someone_up(conn)
            result = asyncio.ensure_future(job.result(timeout=10))
            await asyncio.sleep(0.2)
            assert not result.done()
        assert await result == "done"


@pytest.mark.parametrize("lacks", ["units", "a slot"])
async def test_a_job_starts_without_a_poll_when_a_runs_last_step_makes_room(app, monkeypatch, lacks):
    monkeypatch.setattr("queuety_async.worker.claiming.claim_planner.POLL", 3600)
    monkeypatch.setattr("queuety_async.worker.maintenance.maintainer.POLL", 3600)
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    @app.step(concurrency_group="provider")
    async def last(state):
        has_begun.set()
        await may_end.wait()

    @app.job(concurrency_group="provider")
    async def waiting() -> str:
        return "done"

    await app.groups.set_budget("provider", 1 if lacks == "units" else 2)
    async with app.worker(concurrency=2 if lacks == "units" else 1):
        await app.workflow("w").then(last).dispatch()
        await has_begun.wait()
        job = await waiting.dispatch()
        await asyncio.sleep(0.1)
        assert (await job.status()).status == "pending"
        may_end.set()
        assert await job.result(timeout=10) == "done"
