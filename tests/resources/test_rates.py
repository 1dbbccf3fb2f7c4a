"""Rates and pauses."""

import random
from datetime import timedelta

import pytest

from queuety_async import InvalidDefinition, Rate, RetryLater
from queuety_async.testing.environment import CLOCK
from tests.resources.gates import waits_for
from tests.support.waiting import eventually, reaches


@pytest.mark.parametrize("kind", ["queue", "group", "uses"])
@pytest.mark.slow_after_first
async def test_no_window_holds_more_than_the_rate_on_several_workers(app, conn, start_worker, kind):
    rate = Rate(100, per=0.15)

    @app.job(
        rate_units="{tokens}",
        **({"uses": {"g": "{tokens}"}} if kind == "uses" else {"concurrency_group": "g"}),
    )
    async def embed(tokens: int): ...

    await (app.queues.set_rate("default", rate) if kind == "queue" else app.groups.set_rate("g", rate))
    for _ in range(3):
        await start_worker(concurrency=2)
    chance = random.Random(5)
    for job in await app.jobs.dispatch_many(embed.bind(chance.randint(1, 25)) for _ in range(45)):
        await job.result(20)
    starts = await conn.fetch("SELECT started_at, rate_units FROM job_status")
    window = timedelta(seconds=rate.per)
    fullest = max(sum(units for at, units in starts if first <= at < first + window) for first, _ in starts)
    assert 75 < fullest <= 100


async def test_a_handlers_rate_counts_starts_whatever_they_cost(app):
    @app.job(rate_limit=Rate(3, per=600), cost_units=5)
    async def call(): ...

    await app.jobs.dispatch_many([call.bind()] * 5)
    assert await app.worker().flush() == 3


def test_a_handlers_rate_is_refused_beside_rate_units(app):
    def call(state): ...

    rate = Rate(5)
    for declare in (
        lambda: app.job(call, rate_limit=rate, rate_units=2),
        lambda: app.job(call, name="job", rate_limit=rate).options(rate_units=2),
        lambda: app.workflow("w").then(app.step(call, name="step", rate_limit=rate), rate_units=2),
    ):
        with pytest.raises(InvalidDefinition, match=r"counts starts.*uses"):
            declare()


async def test_every_one_of_several_rates_holds(env, open_app):
    app = await open_app(group_rate_limits={"api": [Rate(5, per=3600), Rate(2, per=60)]})

    @app.job(uses={"api": 1})
    async def call(): ...

    *_, last = await app.jobs.dispatch_many([call.bind()] * 9)
    for starts, allowed in ((2, 2), (2, 2), (1, 5), (0, 5)):
        assert await app.worker().flush() == starts
        assert (await last.explain()).allowed == allowed
        await env.advance(61)
    await env.advance(3600)
    assert await app.worker().flush() == 2


async def test_a_long_window_beside_a_short_one_stays_small_and_loses_no_start(env, app, conn, gates):
    gates.open_all()
    await app.groups.set_rate("api", [Rate(100, per=1), Rate(1005, per=86_400)])
    await conn.execute(
        """INSERT INTO rate_spans SELECT 'group:api', at, at, 1, at + interval '1 day'
        FROM generate_series(1, 1000) AS n,
            LATERAL (SELECT now() - n * interval '1 minute' AS at) AS started"""
    )
    await gates.dispatch_many("call", 10, uses={"api": 1})
    assert await app.worker().flush() == 5
    rows, units = await conn.fetchrow("SELECT count(*), sum(units) FROM rate_spans")
    assert (rows < 128, units) == (True, 1005)


async def test_a_rate_holds_when_the_clock_steps_back(env, app, gates):
    gates.open_all()
    await app.queues.set_rate("default", Rate(10, per=60))
    await gates.dispatch_many("first", 4)
    assert await app.worker().flush() == 4
    async with app.db.session.borrow() as connection:
        await connection.run_script(CLOCK.format(offset=-2.0))
    await gates.dispatch_many("later", 50)
    assert await app.worker(concurrency=2).flush() == 6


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
