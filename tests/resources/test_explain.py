"""Every reason that a job can wait, from `explain()` and from `waiting_jobs` alike."""

import asyncio

import pytest

from queuety_async import Rate
from tests.resources.gates import waits_for


@pytest.fixture
def explained(conn):
    async def explain(job, reason):
        why = await waits_for(job, reason)
        row = await conn.fetchrow("SELECT * FROM waiting_jobs WHERE id = $1", job.id)
        for column in ("reason", "scope", "used", "reserved", "allowed", "needed"):
            assert row[column] == getattr(why, column)
        return why

    return explain


async def test_a_concurrency_limit(gates, start_worker, explained):
    await start_worker()
    await gates.start("first", concurrency_group="g")
    why = await explained(
        await gates.dispatch("next", concurrency_group="g", concurrency_limit=1), "group_limit"
    )
    assert str(why) == "group g has 1 of 1 jobs running"


@pytest.mark.parametrize("kind", ["queue", "group"])
async def test_a_budget(app, gates, start_worker, explained, kind):
    place = {"queue": "openai", "concurrency_group": "openai"}
    await getattr(app, f"{kind}s").set_budget("openai", 12)
    await start_worker()
    await gates.start("first", cost_units=10, **place)
    why = await explained(await gates.dispatch("next", cost_units=5, **place), f"{kind}_budget")
    assert str(why) == f"{kind} openai has 10 of 12 units in use; this job needs 5"
    assert (why.used, why.allowed, why.needed) == (10, 12, 5)


async def test_a_reservation(app, gates, start_worker, explained):
    await app.queues.set_budget("default", 12)
    await start_worker()
    await gates.start("first", cost_units=10)
    await gates.dispatch("heavy", cost_units=5)
    await gates.start("bystander", queue="other")
    why = await explained(await gates.dispatch("light", concurrency_group="g"), "queue_budget")
    assert "5 reserved" in str(why)


@pytest.mark.parametrize("kind", ["queue", "group", "handler"])
async def test_a_rate(env, app, explained, kind):
    units, allowed = (1, 1) if kind == "handler" else (7, 10)
    rate = Rate(allowed, per=600)

    @app.job(
        queue="it",
        concurrency_group="it",
        **({"rate_limit": rate} if kind == "handler" else {"rate_units": 7}),
    )
    async def it(): ...

    if kind != "handler":
        await getattr(app, f"{kind}s").set_rate("it", rate)
    _, job = await app.jobs.dispatch_many([it.bind(), it.bind()])
    await app.worker().flush()
    why = await explained(job, f"{kind}_rate")
    assert (
        str(why)
        == f"{kind} it has started {units} of {allowed} units in the last 600 seconds; this job needs {units}"
    )
    assert 550 < (why.until - await env.now()).total_seconds() <= 600


@pytest.mark.parametrize("kind", ["queue", "group"])
async def test_a_pause(app, gates, explained, kind):
    await getattr(app, f"{kind}s").pause("it")
    job = await gates.dispatch("job", queue="it", concurrency_group="it")
    assert str(await explained(job, f"{kind}_paused")) == f"{kind} it is paused"


async def test_a_job_too_big_for_its_rate(app, gates, explained):
    job = await gates.dispatch("job", rate_units=50)
    await app.queues.set_rate("default", Rate(10, per=60))
    assert await app.worker().flush() == 0
    assert (await explained(job, "oversized")).allowed == 10


async def test_a_delay_a_backoff_and_a_dependency(app, gates, explained):
    @app.job(backoff=[600])
    async def failing():
        raise RuntimeError

    delayed = await gates.dispatch("delayed", delay=600)
    dependent = await gates.dispatch("dependent", after=delayed)
    failed = await failing.dispatch()
    await app.worker().flush()
    assert (await explained(delayed, "scheduled")).until
    assert (await explained(failed, "backoff")).until
    assert str(delayed.id) in str(await explained(dependent, "after"))


async def test_no_worker_and_no_slot(gates, start_worker, explained):
    await start_worker(queues=["default"], concurrency=1)
    await gates.start("first")
    assert "other" in str(await explained(await gates.dispatch("job", queue="other"), "no_worker"))
    assert "1 of 1" in str(await explained(await gates.dispatch("job"), "no_slot"))


async def test_a_workers_memory_and_time(app, gates, conn, explained):
    @app.job(memory_mb=10_000_000)
    async def huge(): ...

    @app.job
    async def long(): ...

    await long.dispatch()
    await app.worker().flush()
    await conn.execute("UPDATE handler_minutes SET longest_seconds = 600")
    await gates.dispatch("keeps it busy")
    jobs = {"system_memory": await huge.dispatch(), "time": await long.dispatch()}
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(app.worker().once(time_budget=60))
        assert "10000000 MB" in str(await explained(jobs["system_memory"], "system_memory"))
        assert "about 600.0" in str(await explained(jobs["time"], "time"))
        gates.open_all()
