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
