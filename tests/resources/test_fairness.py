"""Never blocked by another's limit, never starved by lighter work, and everyone gets a turn."""

import asyncio
import random
from collections import Counter

import pytest

from queuety_async import Rate
from tests.resources.gates import waits_for
from tests.support.waiting import eventually


@pytest.mark.parametrize("held_by", ["budget", "concurrency_limit", "rate", "pause"])
@pytest.mark.slow_after_first
async def test_a_held_back_backlog_delays_no_other_group(app, gates, start_worker, no_polls, held_by):
    options = {"concurrency_limit": 1} if held_by == "concurrency_limit" else {}
    if held_by == "budget":
        await app.groups.set_budget("full", 1)
    elif held_by == "rate":
        await app.groups.set_rate("full", Rate(1, per=3600))
    elif held_by == "pause":
        await app.groups.pause("full")
    await gates.dispatch_many("backlog", 5000, concurrency_group="full", priority="urgent", **options)
    await start_worker(concurrency=3)
    await gates.start("grouped", concurrency_group="other", priority="low")
    await gates.start("ungrouped")
    assert gates.started.count("backlog") == (held_by != "pause")


async def test_a_backlog_of_a_handler_that_the_worker_lacks_delays_nothing(
    gates, open_app, start_worker, no_polls
):
    other = await open_app()

    @other.job(priority="urgent")
    async def foreign(): ...

    await other.jobs.dispatch_many(foreign.bind() for _ in range(3000))
    await start_worker()
    await gates.start("own")


@pytest.mark.parametrize("workers", ["one worker", "a worker for each queue"])
@pytest.mark.parametrize("limit", ["budget", "rate"])
@pytest.mark.slow_after_first
async def test_light_jobs_of_another_queue_dont_starve_a_heavy_one(app, start_worker, workers, limit):
    started = []

    @app.job(concurrency_group="g")
    async def work(name, seconds):
        started.append(name)
        await asyncio.sleep(seconds)

    await (app.groups.set_budget("g", 6) if limit == "budget" else app.groups.set_rate("g", Rate(6, per=0.1)))
    await app.jobs.dispatch_many(
        work.options(queue="a").bind("light", 0.02 + n % 7 / 100) for n in range(2000)
    )
    for queues in [None] if workers == "one worker" else [["a"], ["b"]]:
        await start_worker(queues=queues)
    await eventually(lambda: len(started) > 12)
    heavy = await work.options(queue="b", cost_units=6).dispatch("heavy", 0)
    before = len(started)
    await heavy.result(20)
    assert started.index("heavy") - before < 100


async def test_a_heavy_job_starts_as_soon_as_the_running_ones_end(app, gates, start_worker, no_polls):
    await app.groups.set_budget("g", 4)
    await start_worker(queues=["a"])
    await start_worker(queues=["b"])
    for name in ("first", "second"):
        await gates.start(name, queue="a", concurrency_group="g")
    await gates.dispatch("heavy", queue="b", concurrency_group="g", cost_units=4)
    await gates.start("bystander", queue="b")
    [light, *_] = await gates.dispatch_many("light", 10, queue="a", concurrency_group="g")
    assert (await light.explain()).reserved == 4
    gates.open("first", "second")
    await gates.running("heavy")
    assert "light" not in gates.started
    gates.open("heavy")
    await gates.running("light", 4)


async def test_light_jobs_of_other_groups_leave_a_queues_reserved_units_free(app, gates, start_worker):
    await app.queues.set_budget("default", 4)
    await start_worker()
    await gates.start("first", concurrency_group="a")
    await gates.dispatch("heavy", concurrency_group="m", cost_units=4)
    await gates.start("bystander", queue="other")
    for group in "az":
        await gates.dispatch_many("light", 5, concurrency_group=group)
    await gates.start("second bystander", queue="other")
    gates.open("first")
    await gates.running("heavy")
    assert "light" not in gates.started


async def test_a_job_that_its_group_refuses_reserves_nothing_of_its_queue(app, gates, start_worker):
    await app.queues.set_budget("default", 6)
    await app.groups.set_budget("g", 4)
    await start_worker()
    await gates.start("first", concurrency_group="g", cost_units=3)
    await gates.dispatch("heavy", concurrency_group="g", cost_units=4)
    await gates.start("bystander", queue="other")
    await gates.dispatch_many("light", 3)
    await gates.running("light", 3)


async def test_a_higher_priority_may_take_reserved_units(app, gates, start_worker):
    await app.groups.set_budget("g", 4)
    await start_worker()
    await gates.start("first", concurrency_group="g")
    await gates.dispatch("heavy", concurrency_group="g", cost_units=4)
    await gates.start("bystander")
    await gates.start("urgent", concurrency_group="g", priority="urgent")


async def test_a_reservation_that_nobody_renews_expires(env, app, gates, start_worker):
    await app.groups.set_budget("g", 4)
    await start_worker(queues=["a"])
    await gates.start("first", queue="a", concurrency_group="g")
    await start_worker(queues=["b"], concurrency=2)
    await gates.dispatch("heavy", queue="b", concurrency_group="g", cost_units=4)
    for name in ("fills a slot", "fills the other"):
        await gates.start(name, queue="b")
    light = await gates.dispatch("light", queue="a", concurrency_group="g")
    await waits_for(light, "group_budget")
    await env.advance(4)
    await gates.running("light")


@pytest.mark.parametrize("bound", ["a slot", "the queue's budget", "the queue's rate"])
async def test_groups_take_turns_and_each_goes_oldest_first(app, gates, start_worker, bound):
    gates.open_all()
    if bound == "the queue's budget":
        await app.queues.set_budget("default", 1)
    elif bound == "the queue's rate":
        await app.queues.set_rate("default", Rate(1, per=0.02))
    await app.jobs.dispatch_many(
        gates.job.options(concurrency_group=group).bind(f"{group}{n}") for group in "abc" for n in range(6)
    )
    await start_worker(concurrency=1 if bound == "a slot" else 100)
    await eventually(lambda: len(gates.started) == 18)
    for group in "abc":
        assert [name for name in gates.started if name[0] == group] == [f"{group}{n}" for n in range(6)]
    for end in range(18):
        turns = Counter(name[0] for name in gates.started[:end])
        assert max(turns[group] for group in "abc") - min(turns[group] for group in "abc") <= 1, gates.started


async def test_queues_that_share_a_groups_budget_take_turns(app, gates):
    gates.open_all()
    await app.groups.set_budget("g", 1)
    for queue in "abc":
        await gates.dispatch_many(queue, 10, queue=queue, concurrency_group="g")
    await app.worker().flush()
    assert set(gates.started[:6]) == set("abc"), gates.started


def spread(gates, kind, names, each):
    option = "queue" if kind == "queues" else "concurrency_group"
    return (gates.job.options(**{option: name}).bind(name) for name in names for _ in range(each))


@pytest.mark.parametrize(
    ("kind", "count"),
    [("groups", 700), ("queues", 500), pytest.param("groups", 10_000, marks=pytest.mark.slow)],
)
@pytest.mark.slow_after_first
async def test_every_one_of_many_scopes_starts_before_any_backlog_is_done(app, gates, kind, count):
    gates.open_all()
    names = [f"tenant:{n}" for n in range(count)]
    await getattr(app, kind).set_budget("tenant:*", 2)
    await app.jobs.dispatch_many(spread(gates, kind, names, 4))
    assert await app.worker(system_memory_awareness=False).flush() == 4 * count
    assert set(gates.started[: 3 * count]) == set(names)


@pytest.mark.parametrize("kind", ["groups", "queues"])
@pytest.mark.parametrize("most_are", ["full", "paused"])
@pytest.mark.slow_after_first
async def test_the_few_free_scopes_among_hundreds_make_progress_without_a_poll(
    app, gates, start_worker, no_polls, kind, most_are
):
    held = [f"{letter}:held:{n}" for letter in "bd" for n in range(300)]
    free = ["a:free", "c:free", "e:free"]
    for pattern in ("b:*", "d:*"):
        scopes = getattr(app, kind)
        await (scopes.pause(pattern) if most_are == "paused" else scopes.set_budget(pattern, 1))
    await app.jobs.dispatch_many(spread(gates, kind, held, 2))
    await start_worker(concurrency=700)
    await eventually(lambda: len(gates.started) == (600 if most_are == "full" else 0))
    gates.open(*free)
    for round in (1, 2):
        for name in free:
            await app.jobs.dispatch_many(spread(gates, kind, [name], 3))
            await gates.running(name, 3 * round)


@pytest.mark.parametrize("kind", ["groups", "queues"])
async def test_flush_finds_the_one_free_scope_among_hundreds_and_then_ends(app, gates, kind):
    gates.open_all()
    await getattr(app, kind).pause("held:*")
    await app.jobs.dispatch_many(spread(gates, kind, [*(f"held:{n}" for n in range(600)), "last"], 2))
    assert await app.worker().flush() == 2


@pytest.mark.slow
async def test_hundreds_of_groups_all_get_turns_at_a_full_queues_budget(app, gates):
    gates.open_all()
    names = [f"tenant:{n}" for n in range(200)]
    await app.queues.set_budget("default", 5)
    await app.jobs.dispatch_many(spread(gates, "groups", names, 3))
    assert await app.worker(system_memory_awareness=False).flush() == 600
    assert set(gates.started[:300]) == set(names)


@pytest.mark.parametrize(("kind", "count"), [("groups", 5), ("groups", 150), ("queues", 250)])
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow_after_first
async def test_mixed_costs_of_many_scopes_share_one_budget_and_never_stall(
    app, start_worker, no_polls, kind, count, workers
):
    ended = []

    @app.job
    async def work(seconds):
        await asyncio.sleep(seconds)
        ended.append(seconds)

    def call(n):
        place = {"queue": f"q{n % count}", "concurrency_group": "all"}
        if kind == "groups":
            place = {"queue": "all", "concurrency_group": f"g{n % count}"}
        return work.options(cost_units=chance.choice([1, 1, 1, 1, 3, 20]), **place).bind(
            chance.random() / 200
        )

    chance = random.Random(count)
    await app.queues.set_budget("all", 20)
    await app.groups.set_budget("all", 20)
    await app.jobs.dispatch_many(call(n) for n in range(300))
    for _ in range(workers):
        await start_worker()
    await eventually(lambda: len(ended) == 300, 12)


@pytest.mark.slow
async def test_overlapping_queue_and_group_budgets_never_hold_each_other_up(app, start_worker, no_polls):
    ended = []

    @app.job
    async def work(seconds):
        await asyncio.sleep(seconds)
        ended.append(seconds)

    chance = random.Random(1)
    await app.queues.set_budget("*", 8)
    await app.groups.set_budget("*", 8)
    await app.jobs.dispatch_many(
        work.options(
            queue=chance.choice("abc"),
            concurrency_group=chance.choice("xyz"),
            cost_units=chance.choice([1, 1, 2, 5, 8]),
            priority=chance.choice(["normal", "normal", "high"]),
        ).bind(chance.random() / 200)
        for _ in range(200)
    )
    for queues in (None, ["a", "b"], ["c"]):
        await start_worker(queues=queues)
    await eventually(lambda: len(ended) == 200, 12)
