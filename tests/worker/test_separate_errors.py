"""Settling, claiming, maintenance and the lease each fail alone, say so, and recover."""

import asyncio
import json

import pytest

from tests.support.waiting import eventually, reaches


@pytest.fixture(autouse=True)
def problems_pass_quickly(monkeypatch):
    monkeypatch.setattr("queuety_async.worker.health.CALM_SECONDS", 0.05)


async def test_a_data_error_in_the_claim_is_not_blamed_on_a_job_that_succeeded(app, echo, fault, caplog):
    may_end = asyncio.Event()

    @app.job
    async def slow() -> str:
        await may_end.wait()
        return "done"

    async with app.worker(concurrency=1) as worker:
        running = await slow.dispatch()
        await reaches(running, "processing")
        mend = await fault("jobs", "UPDATE", "NEW.status = 'processing'", "data_exception")
        waiting = await echo.dispatch("next")
        may_end.set()
        assert await running.result(20) == "done"
        await eventually(lambda: worker.problems)
        assert worker.problems == {"Claiming jobs": "DataError: out of order"}
        await mend()
        assert await waiting.result(20) == "next"
        await eventually(lambda: not worker.problems)
    assert caplog.text.count("Claiming jobs failed") == 1


@pytest.mark.slow
async def test_an_outcome_that_cannot_be_stored_for_now_waits_alone_and_is_not_lost(app, echo, fault):
    mend = await fault("finished_jobs", "INSERT", """NEW.result = '"stuck"'""")
    jobs = await app.jobs.dispatch_many(map(echo.bind, ["a", "b", "stuck", "c", "d"]))
    stuck = jobs.pop(2)
    async with app.worker() as worker:
        assert [await job.result(20) for job in jobs] == ["a", "b", "c", "d"]
        assert await (await echo.dispatch("later")).result(20) == "later"
        await eventually(lambda: "Storing outcomes" in worker.problems)
        await mend()
        assert await stuck.result(20) == "stuck"
        assert (await stuck.status()).attempts == 1


async def test_a_maintenance_task_that_fails_stops_neither_jobs_nor_the_other_tasks(app, env, echo, fault):
    @app.step
    async def step(state):
        return {"woke": True}

    mend = await fault("jobs", "UPDATE", "OLD.status = 'scheduled'")
    delayed = await echo.options(delay=60).dispatch("delayed")
    run = await app.workflow("nap").delay(60).then(step).dispatch()
    await env.advance(61)
    async with app.worker() as worker:
        assert await run.result(20) == {"woke": True}
        assert worker.problems == {"Starting due jobs": "out of order"}
        await mend()
        assert await delayed.result(20) == "delayed"
        await eventually(lambda: not worker.problems)


async def test_a_schedule_that_cannot_fire_does_not_stop_the_next(app, env, echo, fault):
    app.schedule("a broken one", echo.bind("broken"), every=60)
    app.schedule("a sound one", echo.bind("sound"), every=60)
    await fault("jobs", "INSERT", "NEW.payload LIKE '%broken%'")
    async with app.worker() as worker:
        await env.advance(61)
        [job] = await eventually(lambda: app.jobs.list(status="completed"))
        assert await app.jobs.get(job.id).result(20) == "sound"
        await eventually(lambda: worker.problems)
        assert "'a broken one'" in worker.problems["Firing schedules"]


async def test_a_lease_that_cannot_be_renewed_is_reported_and_no_job_starts_without_it(app, echo, fault):
    async with app.worker(lease=0.5) as worker:
        mend = await fault("workers", "UPDATE", "NEW.lease_until > OLD.lease_until")
        await eventually(lambda: "Renewing the lease" in worker.problems)
        await eventually(
            lambda: app.db.fetch("SELECT FROM queuety.workers WHERE lease_until < queuety.now()")
        )
        job = await echo.dispatch("later")
        with pytest.raises(TimeoutError):
            await job.result(0.1)
        await mend()
        assert await job.result(20) == "later"


async def test_a_workers_problems_are_in_its_status_although_its_exchanges_fail(app, conn, echo, fault):
    await fault("jobs", "UPDATE", "true")
    await echo.dispatch()
    async with app.worker(lease=1):
        problems = await eventually(lambda: conn.fetchval("SELECT nullif(problems, '{}') FROM worker_status"))
    assert json.loads(problems) == {"Claiming jobs": "RaiseError: out of order"}


async def test_a_worker_that_is_not_running_is_not_healthy(app):
    worker = app.worker()
    assert worker.problems == {"Working": "the worker is not running"}
    async with worker:
        assert worker.problems == {}
    assert worker.problems
