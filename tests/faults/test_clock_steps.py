"""The server's real clock steps, by libfaketime, while workers run."""

import asyncio
import time
from datetime import timedelta
from unittest.mock import Mock

import pytest

from benchmarks.harness.clock import stepped_clock
from queuety_async import Rate, current
from queuety_async.localdb import throwaway
from queuety_async.worker.clock import Clock
from queuety_async.worker.durable.host import Host
from tests.resources.gates import Gates
from tests.support.waiting import eventually, reaches
from tests.support.workers import worker_processes

HOUR = 3600
BLOCKED_CLAIM = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%to_claim%'"
either_way = pytest.mark.parametrize("step", [HOUR, -HOUR])
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def clock():
    with stepped_clock() as clock:
        yield clock


@pytest.fixture(scope="module")
def queuety_dsn(clock):
    with throwaway({"fsync": "off"}, environment=clock.environment) as server:
        yield server.dsn


@pytest.fixture
def gates(app):
    return Gates(app)


@pytest.fixture
def noticed(app, conn):
    """Waits until a worker has run a job since the step, and all timers have been moved."""
    probe = app.job(lambda: None, name="probe")

    async def wait():
        await (await probe.dispatch()).result(20)
        await eventually(lambda: conn.fetchval("SELECT count(*) = 0 FROM clock_steps"))

    return wait


async def seconds_until_due(env, job):
    return ((await job.status()).run_at - await env.now()).total_seconds()


@pytest.mark.parametrize("step", [HOUR, -HOUR, pytest.param(2, marks=slow), pytest.param(-2, marks=slow)])
@pytest.mark.slow_after_first
async def test_a_rate_keeps_its_window(app, clock, step):
    starts = []

    @app.job(concurrency_group="api")
    async def call():
        starts.append(time.monotonic())

    await app.groups.set_rate("api", Rate(3, per=1.5))
    async with app.worker():
        await app.jobs.dispatch_many(call.bind() for _ in range(3))
        await eventually(lambda: len(starts) == 3)
        clock.step(step)
        await app.jobs.dispatch_many(call.bind() for _ in range(20))
        await eventually(lambda: len(starts) >= 6)
    assert len(starts) == 6
    assert starts[3] - starts[0] > 1.3


async def test_a_step_in_the_middle_of_a_claim_passes_no_rate(app, conn, clock, gates, noticed):
    gates.open_all()
    await app.groups.set_rate("api", Rate(1, per=600))
    await gates.dispatch_many("call", 2, concurrency_group="api")
    await app.worker().flush()
    await conn.execute("BEGIN; LOCK TABLE rate_spans")
    async with app.worker():
        await eventually(lambda: app.db.fetch(BLOCKED_CLAIM))
        clock.step(HOUR)
        await conn.execute("COMMIT")
        await noticed()
    assert gates.started == ["call"]


async def test_a_second_step_while_the_first_is_allowed_for_passes_no_rate(
    app, clock, gates, noticed, monkeypatch
):
    allow_for, later_steps = Clock._allow_for, [2 * HOUR]

    async def step_again_first(*arguments):
        if later_steps:
            clock.step(later_steps.pop())
        await allow_for(*arguments)

    gates.open_all()
    await app.groups.set_rate("api", Rate(1, per=600))
    await gates.dispatch_many("call", 2, concurrency_group="api")
    async with app.worker():
        await eventually(lambda: gates.started)
        monkeypatch.setattr(Clock, "_allow_for", step_again_first)
        clock.step(-HOUR)
        await noticed()
    assert (gates.started, later_steps) == (["call"], [])


async def test_a_worker_that_was_suspended_takes_that_for_no_step(app, gates, monkeypatch):
    """Its monotonic clock stood still for an hour, while another worker saw that hour pass."""
    job = await gates.dispatch("delayed", delay=600)
    due = (await job.status()).run_at
    await app.worker().flush()
    clock = Clock(app.db.session.dedicated)
    with monkeypatch.context() as patch:
        patch.setattr(
            "queuety_async.worker.clock.time", Mock(time=time.time, monotonic=lambda: time.monotonic() + HOUR)
        )
        await clock.check(None)
    await clock.check(None)
    assert (await job.status()).run_at == due


@slow
async def test_a_worker_that_starts_after_a_step_forward_waits_for_the_word_of_an_older_one(
    app, clock, gates
):
    gates.open_all()
    await app.groups.set_rate("api", Rate(1, per=600))
    async with app.worker(queues=["other"]):
        await gates.dispatch_many("call", 2, concurrency_group="api")
        assert await app.worker().flush() == 1
        clock.step(HOUR)
        assert await app.worker().flush() == 0


async def test_a_step_forward_while_no_worker_runs_passes_no_rate_and_fires_no_delay(app, clock, gates):
    gates.open_all()
    await app.groups.set_rate("api", Rate(1, per=600))
    await gates.dispatch_many("call", 2, concurrency_group="api")
    await gates.dispatch("later", delay=600)
    assert await app.worker().flush() == 1
    clock.step(HOUR)
    assert await app.worker().flush() == 0


@pytest.mark.parametrize("step", [HOUR, pytest.param(-HOUR, marks=slow)])
@pytest.mark.slow
async def test_running_jobs_keep_their_leases_and_their_time(app, clock, gates, noticed, step):
    async with app.worker(lease=1) as first, app.worker(lease=1) as second:
        job = await gates.start("held", timeout=60)
        ids = first.id, second.id
        await asyncio.sleep(1)  # Nobody is reaped until the server has been up for a lease.
        clock.step(step)
        await noticed()
        await asyncio.sleep(1)
        gates.open_all()
        await job.result(20)
        assert (first.id, second.id) == ids
    assert gates.started == ["held"]


@slow
async def test_a_dead_workers_job_comes_back_after_a_step_back(env, app, clock):
    source = "@app.job\nasync def work():\n    note('began')\n    await asyncio.sleep(600)"
    job = await app.job(lambda: None, name="work").dispatch()
    async with worker_processes(env.dsn, env.schema, source=source) as workers:
        worker = await workers.start("--lease", 1)
        await workers.ledger.wait_for("began")
        await worker.kill()
        clock.step(-HOUR)
        async with app.worker():
            await job.result(20)


@either_way
async def test_what_waits_for_a_length_of_time_keeps_it(env, app, conn, clock, gates, noticed, step):
    @app.job(backoff=[600])
    async def flaky():
        assert current().attempt > 1

    async with app.worker(drain_timeout=0):
        delayed, backing_off = await gates.dispatch("delayed", delay=600), await flaky.dispatch()
        sleeping = await app.workflow("sleeping").delay(600).dispatch({})
        hurried = await app.workflow("hurried").must_complete_within(600).wait_for_signal("go").dispatch({})
        await reaches(backing_off, "scheduled")
        clock.step(step)
        just_after = await gates.dispatch("just after", delay=600, queue="other")
        await noticed()
        for job in (delayed, backing_off, just_after):
            assert 570 < await seconds_until_due(env, job) < 601
        await env.advance(540)
        await noticed()
        assert await conn.fetchval("SELECT count(finished_at) FROM workflow_status") == 0
        await env.advance(61)
        await backing_off.result(20)
        await sleeping.result(20)
        await reaches(hurried, "failed")


@either_way
async def test_a_job_for_a_time_of_the_calendar_keeps_that_time(env, app, clock, gates, noticed, step):
    at = await env.now() + timedelta(hours=2)
    async with app.worker():
        job = await gates.dispatch("fixed", run_at=at)
        await noticed()
        clock.step(step)
        await noticed()
    assert (await job.status()).run_at == at


@slow
@either_way
async def test_more_delays_than_one_batch_are_all_moved_once(app, conn, clock, gates, noticed, step):
    async with app.worker():
        await gates.dispatch_many("delayed", 3500, delay=600)
        clock.step(step)
        await noticed()
    due_in = "SELECT date_part('epoch', run_at - clock_timestamp()) FROM job_status WHERE name = 'held'"
    assert all(570 < seconds < 601 for (seconds,) in await conn.fetch(due_in))
    assert not gates.started


async def test_a_step_back_while_no_worker_runs_stalls_no_delay(env, app, clock, gates):
    job = await gates.dispatch("delayed", delay=600)
    await app.worker().flush()
    clock.step(-HOUR)
    await app.worker().flush()
    assert 570 < await seconds_until_due(env, job) < 630


@pytest.mark.parametrize("step", [-2, -HOUR - 2, pytest.param(HOUR, marks=slow)])
async def test_schedules_neither_stall_nor_repeat_a_tick(env, app, clock, gates, noticed, step):
    clock.step(-((await env.now()).timestamp() - 11.5 * HOUR) % (24 * HOUR))  # It is now 11:30 UTC.
    gates.open_all()
    app.schedule("every", gates.job.bind("every"), every=HOUR / 2 - 5)
    app.schedule("often", gates.job.bind("often"), cron="*/10 * * * *")
    app.schedule("noon", gates.job.bind("noon"), cron="0 12 * * *")
    async with app.worker():
        await env.advance(HOUR / 2)
        await eventually(lambda: len(gates.started) == 3)
        clock.step(step)
        await noticed()
        await env.advance(5)
        await noticed()
        due_in = {
            each.name: (each.next_at - await env.now()).total_seconds() for each in await app.schedules.list()
        }
    assert 1700 < due_in["every"] < 1800
    assert due_in["noon"] > 22 * HOUR
    if step < 0:
        assert 500 < due_in["often"] < 620
        assert len(gates.started) == 3


@either_way
@pytest.mark.slow_after_first
async def test_a_durable_timeout_keeps_its_length_though_its_body_loads_during_the_step(
    app, clock, noticed, step, monkeypatch
):
    @app.durable
    async def review() -> dict:
        async with asyncio.timeout(600):
            return await current().wait_for_signal("verdict") | await current().wait_for_signal("reason")

    run = await review.dispatch()
    await app.worker().flush()
    await run.signal("verdict", {"fine": True})
    load, steps = Host.load, [step]

    async def step_and_load(host, request):
        if steps:
            await asyncio.sleep(0.1)  # The worker is now idle, so the load is the first to see the step.
            clock.step(steps.pop())
        return await load(host, request)

    monkeypatch.setattr(Host, "load", step_and_load)
    async with app.worker():
        await eventually(lambda: not steps)
        await asyncio.sleep(0.1)
        await noticed()
        await run.signal("reason", {"why": "short"})
        assert await run.result(10) == {"fine": True, "why": "short"}


@slow
@either_way
async def test_a_durable_sleep_keeps_its_length(env, app, clock, noticed, step):
    @app.durable
    async def nap() -> None:
        await asyncio.sleep(600)

    async with app.worker():
        run = await nap.dispatch()
        await eventually(lambda: app.db.fetch("SELECT FROM queuety.runs WHERE wake_at IS NOT NULL"))
        clock.step(step)
        await noticed()
        await env.advance(540)
        await noticed()
        assert (await run.status()).finished_at is None
        await env.advance(61)
        await run.result(10)
