import asyncio

import pytest

from queuety_async import Abort, NotFound, Rate
from queuety_async.monitoring import Count, Monitor
from tests.support.waiting import eventually


@pytest.fixture
def monitor(app):
    return Monitor(app)


@pytest.fixture
def nothing(app):
    @app.job(queue="mail")
    async def nothing(fails: bool = False):
        if fails:
            raise Abort("no")

    return nothing


async def test_an_empty_schema_reads_as_empty(monitor):
    for read in (monitor.queues, monitor.budgets, monitor.waiting, monitor.workers, monitor.stats):
        assert await read() == []
    with pytest.raises(NotFound, match="no run 7"):
        await monitor.definition(7)


async def test_a_queue_counts_its_jobs_by_status(app, env, monitor, nothing):
    await nothing.dispatch(fails=True)
    await app.worker().flush()
    first, *_ = await app.jobs.dispatch_many(nothing.bind() for _ in range(3))
    await nothing.options(after=first).dispatch()
    await nothing.options(delay=60).dispatch()
    await app.queues.pause("mail")

    [queue] = await monitor.queues()
    assert (queue.queue, queue.is_paused, queue.workers) == ("mail", True, 0)
    assert (queue.pending, queue.scheduled, queue.buried) == (Count(3), Count(2), Count(1))
    assert queue.pending_since == (await first.status()).created_at
    reasons = {waiting.reason: waiting.jobs.value for waiting in await monitor.waiting()}
    assert reasons == {"queue_paused": 3, "after": 1, "scheduled": 1}

    await env.advance(61)
    [queue] = await monitor.queues()
    assert (queue.pending, queue.scheduled) == (Count(4), Count(1))


async def test_a_budget_shows_who_holds_it_and_who_waits(app, monitor):
    release = asyncio.Event()

    @app.job(concurrency_group="tenant:a", cost_units=5)
    async def hold():
        await release.wait()

    await app.groups.set_budget("tenant:*", 12)
    await app.groups.set_rate("tenant:*", Rate(100, per=600))
    jobs = await app.jobs.dispatch_many(hold.bind() for _ in range(5))

    async def is_reserved():
        return any(budget.reserved_units for budget in await monitor.budgets())

    async with app.worker():
        try:
            await eventually(is_reserved)
            pattern, group = await monitor.budgets("group")
            [waiting] = await monitor.waiting()
            [worker] = await monitor.workers()
        finally:
            release.set()

    assert (pattern.name, pattern.is_pattern, pattern.budget, pattern.active_units) == (
        "tenant:*",
        True,
        12,
        0,
    )
    assert (group.name, group.budget, group.active_units, group.rate_used) == ("tenant:a", 12, 10, 10)
    assert (group.reserved_units, group.reserved_for) == (5, [jobs[2].id])
    assert [(holder.name, holder.jobs, holder.units) for holder in group.holders] == [("hold", 2, 10)]
    assert (waiting.reason, waiting.jobs, waiting.job_id) == ("group_budget", Count(3), jobs[2].id)
    assert (worker.running, worker.job_ids) == (2, [jobs[0].id, jobs[1].id])
    assert await monitor.workers() == []


async def test_a_large_count_is_capped_and_says_so(app, monitor, nothing):
    await app.jobs.dispatch_many(nothing.bind() for _ in range(10_001))
    [queue] = await monitor.queues()
    [waiting] = await monitor.waiting()
    assert (str(queue.pending), str(waiting.jobs), str(queue.scheduled)) == ("10,000+", "10,000+", "0")


async def test_groups_too_many_to_list_are_still_counted(app, monitor, nothing):
    await app.jobs.dispatch_many(nothing.options(concurrency_group=f"g{n}").bind() for n in range(250))
    *listed, rest = await monitor.waiting()
    assert (len(listed), rest.reason, rest.jobs) == (100, "more", Count(150))
    assert (await monitor.queues())[0].pending == Count(250)


async def test_statistics_count_each_attempt(app, monitor, nothing):
    await app.jobs.dispatch_many(nothing.bind(fails=n == 0) for n in range(4))
    await app.worker().flush()
    [stats] = await monitor.stats()
    assert (stats.name, stats.minute, stats.completed, stats.failed) == ("nothing", None, 3, 1)
    assert sum(minute.completed for minute in await monitor.stats(by="minute")) == 3
    [handler] = await monitor.handlers()
    assert (handler.name, handler.options["queue"], handler.workers) == ("nothing", "mail", 0)
