"""No job stays `processing` with nobody to finish it, and none starts more often than it may."""

import asyncio
import threading

import pytest

from queuety_async import RetryLater, current
from queuety_async.worker.maintenance.retention import Sweeper
from tests.support.waiting import eventually, holds_someone_up, reaches


@pytest.fixture
def quick_sweeps(monkeypatch):
    monkeypatch.setattr("queuety_async.worker.maintenance.maintainer.LIST_HELD_JOBS_EVERY", 0)


async def test_an_error_in_handling_an_error_fails_the_attempt(app):
    class Backoff(RetryLater):
        def __init__(self):
            pass

    @app.job(max_attempts=2, backoff=[0])
    async def fails() -> None:
        raise Backoff

    job = await fails.dispatch()
    await app.worker().flush()
    status = await job.status()
    assert (status.status, status.attempts) == ("buried", 2)
    assert "AttributeError" in status.error
    stats = await app.db.fetch("SELECT sum(completed), sum(failed) FROM queuety.handler_stats")
    assert tuple(stats[0]) == (0, 2)


async def test_the_log_record_of_a_failure_has_its_stack(app, caplog):
    @app.job(max_attempts=1)
    async def fails() -> None:
        raise KeyError("name")

    await fails.dispatch()
    await app.worker().flush()
    [record] = [record for record in caplog.records if "is buried" in record.message]
    assert record.exc_info[0] is KeyError
    assert 'raise KeyError("name")' in caplog.text


async def test_an_error_under_many_task_groups_still_steers_its_job(app):
    async def nested(depth):
        if not depth:
            raise RetryLater(3600)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(nested(depth - 1))

    @app.job
    async def deep() -> None:
        await nested(60)

    job = await deep.dispatch()
    await app.worker().flush()
    status = await job.status()
    assert (status.status, status.attempts) == ("scheduled", 0)


@pytest.mark.parametrize("owner", ["this worker", "no worker"])
async def test_a_processing_job_that_nobody_holds_is_taken_back(app, env, conn, echo, quick_sweeps, owner):
    async with app.worker() as worker:
        async with conn.transaction():
            job = await echo.options(connection=conn).dispatch("found")
            await conn.execute(
                "UPDATE jobs SET status = 'processing', attempts = 1, started_at = now(), worker_id = $1,"
                " claim = nextval('claims')",
                worker.id if owner == "this worker" else worker.id + 1,
            )
        await env.advance(61)
        assert await job.result(20) == "found"
    assert (await job.status()).attempts == 2


async def test_a_purge_that_comes_due_during_the_last_one_is_not_skipped(app, env, echo, monkeypatch):
    sweeps, may_end = [], asyncio.Event()

    async def slow_sweep(_):
        sweeps.append(1)
        await may_end.wait()

    monkeypatch.setattr(Sweeper, "sweep", slow_sweep)
    async with app.worker():
        await eventually(lambda: sweeps)
        await env.advance(61)
        await (await echo.options(delay=0.01).dispatch("after the maintenance")).result(20)
        may_end.set()
        await eventually(lambda: len(sweeps) == 2)


async def test_the_sweep_leaves_the_jobs_that_are_held_alone(app, env, quick_sweeps):
    attempts = []

    @app.job
    async def slow() -> None:
        attempts.append(current().attempt)
        await env.advance(1)

    async with app.worker(concurrency=8):
        for job in await app.jobs.dispatch_many(slow.bind() for _ in range(40)):
            await job.result(20)
    assert attempts == [1] * 40


@pytest.mark.parametrize(("max_attempts", "starts", "status"), [(1, 1, "buried"), (2, 2, "completed")])
async def test_a_stopped_job_starts_again_only_if_it_has_more_than_one_attempt(
    app, max_attempts, starts, status
):
    attempts = []

    @app.job(max_attempts=max_attempts)
    async def pay() -> None:
        attempts.append(current().attempt)
        if len(attempts) == 1:
            await asyncio.Event().wait()

    job = await pay.dispatch()
    async with app.worker(drain_timeout=0):
        await eventually(lambda: attempts)
    await app.worker().flush()
    await reaches(job, status)
    assert attempts == [1] * starts


async def test_the_schedules_of_one_tick_leave_connections_for_running_jobs(app, env, conn, echo):
    may_charge = asyncio.Event()

    @app.job
    async def pays() -> None:
        await may_charge.wait()
        await current().charge(1)

    for number in range(20):
        app.schedule(f"tick {number}", echo.bind(), every=60)
    await conn.execute("""
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pg_advisory_xact_lock_shared(hashtext(TG_TABLE_SCHEMA)); RETURN NEW; END $$;
        CREATE TRIGGER stall BEFORE UPDATE ON schedules FOR EACH ROW EXECUTE FUNCTION stall()
    """)
    async with app.worker():
        job = await pays.dispatch()
        await reaches(job, "processing")
        async with conn.transaction():
            await conn.execute("SELECT pg_advisory_xact_lock(hashtext($1))", env.schema)
            await env.advance(61)
            await holds_someone_up(conn)
            may_charge.set()
            await job.result(20)


async def test_a_request_to_resume_that_arrives_late_releases_nothing(app):
    started, may_end = [], asyncio.Event()

    @app.job(max_attempts=1)
    async def once() -> None:
        started.append(current().job_id)
        await may_end.wait()

    async with app.worker() as worker:
        await app.db.fetch("SELECT pg_terminate_backend(backend_pid) FROM queuety.workers")
        await eventually(lambda: app.db.fetch("SELECT FROM queuety.workers WHERE connection > 0"))
        job = await once.dispatch()
        await eventually(lambda: started)
        # This is what the worker sent as it reconnected, before it had the job.
        await app.db.fetch("SELECT queuety.resume_worker($1, 1, ROW('{}', '{}'))", worker.id)
        assert (await job.status()).status == "processing"
        may_end.set()
        await job.result(20)
    assert started == [job.id]


async def test_a_coroutine_that_a_stopped_thread_returns_is_not_run(app):
    began, may_return, ran = threading.Event(), threading.Event(), []

    async def body():
        ran.append(True)

    @app.job(max_attempts=1)
    def wrapper():
        began.set()
        may_return.wait(20)
        return body()

    job = await wrapper.dispatch()
    async with app.worker() as worker:
        await eventually(began.is_set)
        await job.cancel()
        await eventually(lambda: all(each.stop_reason for each in worker._parts.runner.running))
        may_return.set()
        await reaches(job, "cancelled")
    assert not ran
