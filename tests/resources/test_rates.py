"""Rates and pauses."""

import random
from datetime import timedelta

import pytest

from queuety_async import Rate, RetryLater
from tests.resources.gates import waits_for
from tests.support.waiting import eventually, reaches


@pytest.mark.parametrize("kind", ["queue", "group", "handler"])
async def test_no_window_holds_more_than_the_rate_on_several_workers(app, conn, start_worker, kind):
    rate = Rate(100, per=0.15)

    @app.job(
        concurrency_group="g", rate_units="{tokens}", **({"rate_limit": rate} if kind == "handler" else {})
    )
    async def embed(tokens: int): ...

    if kind != "handler":
        await getattr(app, f"{kind}s").set_rate({"queue": "default", "group": "g"}[kind], rate)
    for _ in range(3):
        await start_worker(concurrency=2)
    chance = random.Random(5)
    for job in await app.jobs.dispatch_many(embed.bind(chance.randint(1, 25)) for _ in range(45)):
        await job.result(20)
    starts = await conn.fetch("SELECT started_at, rate_units FROM job_status")
    window = timedelta(seconds=rate.per)
    fullest = max(sum(units for at, units in starts if first <= at < first + window) for first, _ in starts)
    assert 75 < fullest <= 100


async def test_a_rates_window_slides(env, app, gates):
    gates.open_all()
    await app.queues.set_rate("default", Rate(10, per=600))
    await gates.dispatch("early", rate_units=4)
    assert await app.worker().flush() == 1
    await env.advance(400)
    await gates.dispatch_many("later", 10, rate_units=2)
    for seconds, starts in ((0, 3), (150, 0), (100, 2), (300, 0), (100, 3)):
        await env.advance(seconds)
        assert await app.worker().flush() == starts


async def test_rate_units_default_to_the_cost(app, gates):
    gates.open_all()
    await app.groups.set_rate("tenant:*", Rate(10, per=600))
    for group in ("tenant:a", "tenant:b"):
        await gates.dispatch_many(group, 5, concurrency_group=group, cost_units=4)
    await app.worker().flush()
    assert sorted(gates.started) == ["tenant:a", "tenant:a", "tenant:b", "tenant:b"]


async def test_a_changed_rate_counts_what_has_started_under_the_old_one(app, gates):
    gates.open_all()
    await gates.dispatch_many("job", 10)
    for units, starts in ((3, 3), (5, 2), (4, 0)):
        await app.queues.set_rate("default", Rate(units, per=600))
        assert await app.worker().flush() == starts


async def test_a_rate_that_frees_is_used_without_a_poll(app, gates, start_worker, no_polls):
    await app.queues.set_rate("default", Rate(2, per=0.05))
    await gates.dispatch_many("job", 10)
    await start_worker()
    await gates.running("job", 10)


@pytest.mark.parametrize("kind", ["queues", "groups"])
async def test_a_pause_holds_new_jobs_until_resume_and_lets_running_ones_end(
    app, gates, start_worker, no_polls, kind
):
    place = {"queue": "it", "concurrency_group": "it"}
    await start_worker()
    running = await gates.start("running", **place)
    await getattr(app, kind).pause("it")
    await gates.dispatch("held", **place)
    gates.open("running")
    await running.result(20)
    await gates.start("bystander")
    assert "held" not in gates.started
    await getattr(app, kind).resume("it")
    await gates.running("held")


@pytest.mark.parametrize("pause", ["group", "queue"])
async def test_one_retry_later_holds_the_whole_scope_on_every_worker(env, app, gates, start_worker, pause):
    calls = []

    @app.job(queue="provider", concurrency_group="provider", max_attempts=1)
    async def ask():
        calls.append(1)
        if len(calls) == 1:
            raise RetryLater(600, pause=pause)

    await start_worker()
    await start_worker()
    refused = await ask.dispatch()
    await eventually(lambda: calls)
    assert (await reaches(refused, "scheduled")).attempts == 0
    place = {"queue": "provider"} if pause == "queue" else {"concurrency_group": "provider"}
    held = await gates.dispatch("held", **place)
    await gates.start("bystander")
    why = await waits_for(held, f"{pause}_paused")
    assert timedelta(seconds=500) < why.until - await env.now() <= timedelta(seconds=600)
    assert "held" not in gates.started
    await env.advance(600)
    await gates.running("held")
    await refused.result(20)


async def test_the_slot_that_a_retry_later_frees_is_not_refilled_from_the_paused_group(app):
    @app.job(concurrency_group="provider")
    async def ask():
        raise RetryLater(600, pause="group")

    await app.jobs.dispatch_many(ask.bind() for _ in range(20))
    assert await app.worker(concurrency=1).flush() == 1


async def test_retry_later_never_shortens_an_operators_pause(env, app):
    @app.job(concurrency_group="provider")
    async def ask():
        await app.groups.pause("provider")
        raise RetryLater(5, pause="group")

    job = await ask.dispatch()
    await app.worker().flush()
    await env.advance(60)
    assert await app.worker().flush() == 0
    assert (await job.explain()).reason == "group_paused"
