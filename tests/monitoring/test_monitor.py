import asyncio
import threading

import pytest

from queuety_async import Abort, NotFound, Rate
from queuety_async.monitoring import Count, Monitor
from tests.support.waiting import eventually, reaches
from tests.support.workers import worker_processes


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


async def test_the_largest_backlog_is_listed_and_any_group_is_found_among_many(app, monitor, nothing):
    groups = [f"tenant:{n:03}" for n in range(150)] + ["tenant:149"] * 40
    await app.jobs.dispatch_many(nothing.options(concurrency_group=group).bind() for group in groups)
    waiting = await monitor.waiting()
    assert (waiting[0].concurrency_group, waiting[0].jobs) == ("tenant:149", Count(41))
    assert sum(each.jobs.value for each in waiting) == 190
    [found] = await monitor.waiting("ANT:137")
    assert (found.concurrency_group, found.jobs) == ("tenant:137", Count(1))


async def test_each_group_whose_budget_is_too_small_is_blamed_for_its_own_jobs(app, monitor, nothing):
    for group in ("tenant:a", "tenant:b", "tenant:b"):
        await nothing.options(concurrency_group=group, cost_units=5).dispatch()
    await app.groups.set_budget("tenant:*", 2)
    await app.worker().flush()
    assert [(each.reason, each.scope, each.jobs.value) for each in await monitor.waiting()] == [
        ("oversized", "group:tenant:b", 2),
        ("oversized", "group:tenant:a", 1),
    ]
    assert (await monitor.budget("group", "tenant:a")).budget == 2


async def test_jobs_in_backoff_are_counted_apart_from_delayed_ones(app, monitor):
    @app.job(backoff=[3600])
    async def flaky():
        raise OSError("no")

    await flaky.dispatch()
    await app.worker().once()
    await app.jobs.dispatch_many(flaky.options(delay=3600).bind() for _ in range(2))
    assert {each.reason: each.jobs.value for each in await monitor.waiting()} == {
        "backoff": 1,
        "scheduled": 2,
    }
    assert (await monitor.queues())[0].scheduled == Count(3)


async def test_budgets_are_searched_and_the_idle_ones_can_be_left_out(app, monitor):
    for name in ("tenant:*", "tenant:a", "tenant:b", "tenant:c", "openai"):
        await app.groups.set_budget(name, 5)
    await app.groups.pause("tenant:c")
    found = await monitor.budgets(search="Tenant", most_idle=1, also=[("group", "tenant:new")])
    assert [each.name for each in found] == ["tenant:*", "tenant:a", "tenant:c", "tenant:new"]


@pytest.mark.slow
async def test_when_the_only_worker_dies_under_a_full_budget_the_worker_is_blamed(app, env, monitor):
    source = """
    @app.job(concurrency_group="openai")
    async def hold():
        note("holding")
        await asyncio.sleep(60)
    """
    await app.groups.set_budget("openai", 1)
    async with worker_processes(env.dsn, env.schema, source=source) as workers:
        worker = await workers.start()
        await eventually(monitor.workers)
        held = await app.jobs.dispatch("hold")
        await workers.ledger.wait_for("holding")
        await app.jobs.dispatch("hold")
        assert ([each.reason for each in await monitor.waiting()], await monitor.lost_jobs()) == (
            ["group_budget"],
            {},
        )
        await worker.kill()
    await env.advance(120)
    assert ([each.reason for each in await monitor.waiting()], await monitor.lost_jobs()) == (
        ["no_worker"],
        {held.id: "default"},
    )


async def test_a_cancelled_thread_is_not_counted_as_completed(app, monitor, caplog):
    release = threading.Event()

    @app.job
    def block():
        release.wait(20)

    async with app.worker():
        job = await block.dispatch()
        await reaches(job, "processing")
        await job.cancel()
        await eventually(lambda: "told to stop" in caplog.text)
        release.set()
    assert [(each.completed, each.failed) for each in await monitor.stats()] in ([], [(0, 0)])


async def test_work_that_uses_several_groups_is_found_by_each(app, monitor):
    release = asyncio.Event()

    @app.job(uses={"tenant:{tenant}": 1, "openai": 4})
    async def ask(tenant: str):
        await release.wait()

    await app.groups.set_budget("openai", 5)
    running, waiting = await ask.dispatch("acme"), await ask.dispatch("globex")
    async with app.worker():
        try:
            assert (await reaches(running, "processing")).uses == {"tenant:acme": 1, "openai": 4}
            [holder] = (await monitor.budget("group", "openai")).holders
            assert (holder.concurrency_group, holder.units) == ("tenant:acme", 4)
            for search in ("globex", "openai"):
                [found] = await monitor.waiting(search)
                assert (found.concurrency_group, found.scope) == ("tenant:globex", "group:openai")
            assert [job.id for job in await app.jobs.list(group="tenant:globex")] == [waiting.id]
        finally:
            release.set()
    assert await monitor.names_in_use("group", "open") == ["openai"]
