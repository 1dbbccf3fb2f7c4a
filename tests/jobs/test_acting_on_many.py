"""Retrying, cancelling and deleting all the jobs or runs that match a filter."""

import asyncio
from collections import Counter

import pytest

from queuety_async import Abort, InvalidDefinition
from tests.support.waiting import eventually, holds_someone_up
from tests.workflows.scenes import step_of


async def statuses(things, **filters):
    return Counter(str(each.status) for each in await things.list(limit=10_000, **filters))


@pytest.fixture
def broken():
    return {"yes"}


@pytest.fixture
def job(app, broken):
    @app.job
    async def work():
        if broken:
            raise Abort("no")

    return work


@pytest.fixture
def flow(app, broken):
    @app.step
    async def check(state):
        if broken:
            raise Abort("no")

    return app.workflow("flow").then(check)


@pytest.mark.parametrize(
    ("options", "filters"),
    [
        ({"queue": "mail"}, {"queue": "mail"}),
        ({"concurrency_group": "acme"}, {"concurrency_group": "acme"}),
        ({"uses": {"acme": 1}}, {"group": "acme"}),
        ({"account": "acme"}, {"account": "acme"}),
        ({"tags": {"tenant": "acme"}}, {"tags": {"tenant": "acme"}, "name": "work"}),
    ],
)
async def test_each_action_touches_only_the_jobs_that_match(app, job, options, filters):
    await app.jobs.dispatch_many([job.bind(), *[job.options(**options).bind()] * 2, job.bind()])

    assert (await app.jobs.count(**filters), await app.jobs.count(limit=3)) == (2, 3)
    assert await app.jobs.cancel_all(**filters) == 2
    assert await app.jobs.retry_all(**filters) == 0
    assert await app.jobs.retry_all(status="cancelled", **filters) == 2
    await app.worker().flush()
    assert await app.jobs.retry_all(**filters) == 2
    assert await statuses(app.jobs) == {"pending": 2, "buried": 2}
    await app.worker().flush()
    assert await app.jobs.purge(status="buried", **filters) == 2
    assert (await app.jobs.count(), await app.jobs.count(**filters)) == (2, 0)


async def test_cancelling_goes_in_batches_and_spares_steps_and_newer_jobs(app, job, flow):
    await flow.dispatch()
    jobs = await app.jobs.dispatch_many(job.bind() for _ in range(1200))
    counts = []

    assert await app.jobs.cancel_all(before=jobs[-1].id, on_progress=counts.append) == 1199
    assert counts == [500, 1000, 1199]
    assert await statuses(app.jobs) == {"cancelled": 1199, "pending": 2}


@pytest.mark.parametrize("ids_at_once", [700, 50_000])
async def test_a_later_batch_takes_only_what_still_matches(app, conn, job, monkeypatch, ids_at_once):
    monkeypatch.setattr("queuety_async.store.paging.IDS_AT_ONCE", ids_at_once)
    jobs = await app.jobs.dispatch_many(job.options(delay=3600).bind() for _ in range(1500))

    async with conn.transaction():
        await conn.execute("SELECT FROM jobs WHERE id = $1 FOR UPDATE", jobs[0].id)
        cancelling = asyncio.ensure_future(app.jobs.cancel_all(status="scheduled"))
        await holds_someone_up(conn)
        await conn.execute("UPDATE jobs SET run_at = now() WHERE id >= $1 AND id % 2 = 0", jobs[600].id)
        await job.options(delay=3600).dispatch()

    assert await cancelling == 1050
    assert await statuses(app.jobs) == {"cancelled": 1050, "pending": 450, "scheduled": 1}


async def test_running_jobs_are_stopped(app):
    started = []

    @app.job
    async def endless():
        started.append(1)
        await asyncio.Event().wait()

    await app.jobs.dispatch_many(endless.bind() for _ in range(3))
    async with app.worker(concurrency=2):
        await eventually(lambda: len(started) == 2)
        assert await app.jobs.cancel_all(status="processing") == 2
        await eventually(lambda: len(started) == 3)
        assert await app.jobs.cancel_all() == 1


async def test_a_job_or_run_that_is_locked_holds_up_no_other_and_is_not_missed(app, conn, job):
    await app.jobs.dispatch_many(job.bind() for _ in range(3))
    await app.workflows.dispatch_many([app.workflow("waits").wait_for_signal("go").bind()] * 3)
    for things, table in ((app.jobs, "jobs"), (app.workflows, "runs")):
        async with conn.transaction():
            await conn.execute(f"SELECT FROM {table} ORDER BY id LIMIT 1 FOR UPDATE")
            cancelling = asyncio.create_task(things.cancel_all())
            await holds_someone_up(conn)
            assert await things.count(status="cancelled") == 2
        assert await cancelling == 3


async def test_each_action_touches_only_the_runs_that_match(app, flow, broken):
    undone = (
        app.workflow("undone")
        .then(step_of(app, "book"), compensate=step_of(app, "refund"))
        .run_workflow(flow)
    )
    await app.workflows.dispatch_many([flow.bind(), *[flow.tags(tenant="acme").bind()] * 250])
    await undone.dispatch()
    await app.worker().flush()
    broken.clear()

    assert await app.workflows.retry_all(name="undone") == 0
    assert await app.workflows.retry_all(tags={"tenant": "acme"}) == 250
    assert await app.workflows.cancel_all(status="running") == 250
    assert await app.workflows.cancel_all() == 0
    assert await app.workflows.purge(status="cancelled", tags={"tenant": "other"}) == 0
    assert await app.workflows.purge(status="cancelled", tags={"tenant": "acme"}) == 250
    assert await statuses(app.workflows) == {"failed": 3}


async def test_cancelling_with_descendants_reaches_below_ended_runs(app):
    parent = app.workflow("parent").start_workflows("items", app.workflow("child").wait_for_signal("go"))
    await parent.dispatch({"items": [1, 2]})
    await parent.wait_for_signal("go").dispatch({"items": [1]})
    await app.machine("machine").state("idle").dispatch()

    assert await app.workflows.cancel_all(name="parent", descendants=True) == 1
    assert await statuses(app.workflows) == {"cancelled": 4, "completed": 1}
    assert await app.machines.cancel_all() == 1


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda app: app.jobs.cancel_all(qeue="mail"), TypeError, "no filter 'qeue'"),
        (lambda app: app.workflows.cancel_all(tag={}), TypeError, "no filter 'tag'"),
        (lambda app: app.jobs.cancel_all(name=""), InvalidDefinition, "name"),
        (lambda app: app.jobs.cancel_all(status="buried"), InvalidDefinition, "pending"),
        (lambda app: app.jobs.retry_all(status="completed"), InvalidDefinition, "buried"),
        (lambda app: app.jobs.retry_all(workflow_id=7), InvalidDefinition, "retry run 7"),
        (lambda app: app.workflows.retry_all(status="running"), InvalidDefinition, "failed"),
        (lambda app: app.workflows.cancel_all(status="failed"), InvalidDefinition, "have ended"),
        (lambda app: app.machines.retry_all(), InvalidDefinition, "can't be retried"),
    ],
)
async def test_a_filter_that_makes_no_sense_is_refused(app, call, error, text):
    with pytest.raises(error, match=text):
        await call(app)
