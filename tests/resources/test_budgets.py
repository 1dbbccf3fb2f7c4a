"""Never over, never idle, and work that is too big."""

import asyncio
import random
import threading
from contextlib import suppress

import pytest

from queuety_async import BudgetExceeded, Rate
from tests.resources.gates import waits_for
from tests.resources.overlap import peak
from tests.support.waiting import eventually, reaches
from tests.support.workers import worker_processes

WEIGHED = """
app = Queuety(
    schema=os.environ["QUEUETY_SCHEMA"],
    queue_cost_budgets={"a": 10, "b": 8},
    group_cost_budgets={"x": 7, "tenant:*": 6},
)

@app.job
async def weighed(queue, group, cost, seconds):
    began = time.monotonic()
    await asyncio.sleep(seconds)
    note("ran", queue=queue, group=group, cost=cost, began=began, ended=time.monotonic())
"""


async def test_four_processes_reach_every_budget_and_pass_none(env, app, conn):
    chance = random.Random(3)
    groups = ["x", "tenant:1", "tenant:2", "limited"]
    jobs = [
        (chance.choice("ab"), chance.choice(groups), chance.choice([1, 1, 2, 3]), chance.uniform(0.002, 0.02))
        for _ in range(400)
    ]
    # Alone at the end, each group and each queue has the room to reach its own limit.
    alone = [[("a", group, 1, 0.1)] * 8 for group in groups]
    alone += [[(queue, f"free:{n}", 1, 0.1) for n in range(24)] for queue in "ab"]

    @app.job
    async def weighed(queue, group, cost, seconds): ...

    def call(queue, group, cost, seconds):
        limit = {"concurrency_limit": 2} if group == "limited" else {}
        options = weighed.options(queue=queue, concurrency_group=group, cost_units=cost, **limit)
        return options.bind(queue, group, cost, seconds)

    async with worker_processes(env.dsn, env.schema, source=WEIGHED) as workers:
        for _ in range(4):
            await workers.start("--concurrency", 3)
        await eventually(lambda: conn.fetchval("SELECT count(*) = 4 FROM worker_status"))
        count = 0
        for batch in (jobs, *alone):
            count += len(await app.jobs.dispatch_many(call(*job) for job in batch))
            ran = await workers.ledger.wait_for("ran", count)

    def units(**scope):
        return peak([each for each in ran if scope.items() <= vars(each).items()], lambda each: each.cost)

    assert len({each.pid for each in ran}) == 4
    assert [units(queue="a"), units(queue="b")] == [10, 8]
    assert [units(group=group) for group in groups[:3]] == [7, 6, 6]
    assert peak([each for each in ran if each.group == "limited"]) == 2


async def test_a_job_that_is_not_admitted_stays_pending_and_spends_no_attempt(app, gates, start_worker):
    await app.queues.set_budget("default", 3)
    await start_worker()
    await gates.start("first", cost_units=2)
    job = await gates.dispatch("second", cost_units=2)
    await gates.start("bystander", queue="other")
    status = await job.status()
    assert (status.status, status.attempts) == ("pending", 0)
    gates.open_all()
    assert (await reaches(job, "completed")).attempts == 1


@pytest.mark.parametrize("limit", ["budget", "concurrency_limit"])
async def test_another_worker_reuses_freed_units_without_a_poll(app, gates, start_worker, no_polls, limit):
    options = {"concurrency_group": "g"} | ({} if limit == "budget" else {limit: 1})
    if limit == "budget":
        await app.groups.set_budget("g", 1)
    await start_worker(queues=["a"])
    await start_worker(queues=["b"])
    for round, queue in enumerate("ababab"):
        await gates.dispatch(f"job {round}", queue=queue, **options)
        await gates.start(f"bystander {round}", queue=queue)
        gates.open(f"job {round - 1}")
        await gates.running(f"job {round}")


async def test_units_that_a_worker_has_no_slot_for_go_to_another_without_a_poll(
    app, gates, start_worker, no_polls
):
    await app.groups.set_budget("g", 4)
    await start_worker(concurrency=1)
    await gates.start("heavy", concurrency_group="g", cost_units=4)
    await gates.dispatch_many("light", 4, concurrency_group="g")
    await start_worker()
    await gates.start("bystander")
    gates.open("heavy")
    await gates.running("light", 4)


async def test_units_reserved_for_a_cancelled_job_are_reused(app, gates, start_worker):
    await app.groups.set_budget("g", 4)
    await start_worker()
    await gates.start("first", concurrency_group="g")
    heavy = await gates.dispatch("heavy", concurrency_group="g", cost_units=4)
    await gates.start("bystander")
    await gates.dispatch("light", concurrency_group="g", queue="other")
    await heavy.cancel()
    await gates.running("light")


@pytest.mark.parametrize("stopped_by", ["cancel", "timeout"])
@pytest.mark.parametrize("kind", ["async", "plain"])
@pytest.mark.slow_after_first
async def test_units_are_held_until_the_handler_has_really_stopped(
    env, app, gates, start_worker, caplog, kind, stopped_by
):
    began, may_end = threading.Event(), threading.Event()

    async def stubborn():
        began.set()
        while not may_end.is_set():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)

    def threaded():
        began.set()
        may_end.wait(20)

    handler = app.job(stubborn if kind == "async" else threaded, concurrency_group="g", max_attempts=1)
    await app.groups.set_budget("g", 1)
    await start_worker()
    await start_worker()
    try:
        job = await handler.dispatch()
        await eventually(began.is_set)
        following = await gates.dispatch("following", concurrency_group="g")
        await (job.cancel() if stopped_by == "cancel" else env.advance(301))
        await eventually(lambda: "was told to stop, but goes on" in caplog.text)
        assert (await following.explain()).reason == "group_budget"
        assert not gates.started
    finally:
        may_end.set()
    await gates.running("following")


async def test_units_of_a_superseded_branch_are_held_until_it_has_stopped(app, gates, start_worker, caplog):
    began, may_end = threading.Event(), threading.Event()

    @app.step(concurrency_group="g")
    def race(state, item):
        if item == "slow":
            began.set()
        (may_end if item == "slow" else began).wait(20)

    await app.groups.set_budget("g", 2)
    await start_worker()
    try:
        racing = app.workflow("racing").for_each("items", race, "results", mode="first_success")
        await (await racing.dispatch({"items": ["slow", "quick"]})).result(20)
        following = await gates.dispatch("following", concurrency_group="g", cost_units=2)
        await gates.start("bystander")
        assert (await following.explain()).used == 1
    finally:
        may_end.set()
    await gates.running("following")


async def test_a_group_budget_counts_all_queues(app, gates, start_worker):
    await app.groups.set_budget("g", 5)
    await start_worker()
    await gates.start("a", queue="a", concurrency_group="g", cost_units=3)
    job = await gates.dispatch("b", queue="b", concurrency_group="g", cost_units=3)
    await gates.start("bystander", queue="b")
    assert (await job.status()).status == "pending"


async def test_a_step_of_no_cost_skips_a_full_budget_but_takes_a_group_slot(app, gates, start_worker):
    @app.step
    async def free(state): ...

    await app.groups.set_budget("g", 1)
    await start_worker()
    await gates.start("holder", concurrency_group="g")
    unlimited = app.workflow("unlimited").then(free, cost_units=0, concurrency_group="g")
    await (await unlimited.dispatch({})).result(20)
    limited = app.workflow("limited").then(free, cost_units=0, concurrency_group="g", concurrency_limit=1)
    run = await limited.dispatch({})
    [step] = await app.jobs.list(workflow_id=run.id)
    await waits_for(app.jobs.get(step.id), "group_limit")
    gates.open_all()
    await run.result(20)


@pytest.mark.parametrize("kind", ["queue", "group"])
async def test_work_bigger_than_a_whole_budget_or_rate_is_refused_at_dispatch(app, gates, kind):
    scopes = getattr(app, f"{kind}s")
    await scopes.set_budget("it*", 5)
    await scopes.set_rate("its", Rate(50, per=60))
    place = {"queue": "its", "concurrency_group": "its"}
    for units, budget, limit in (("cost_units", "cost_budget", 5), ("rate_units", "rate_limit", 50)):
        with pytest.raises(BudgetExceeded, match="'its'") as refused:
            await gates.dispatch("big", **place, **{units: limit + 1})
        error = refused.value
        assert (error.budget, error.limit, error.needed) == (f"{kind}_{budget}", limit, limit + 1)
    assert not await app.jobs.list()
    await gates.dispatch("whole", **place, cost_units=5, rate_units=50)
    gates.open_all()
    assert await app.worker().flush() == 1


async def test_a_workflow_with_a_step_bigger_than_its_budget_is_refused_at_dispatch(app):
    @app.step
    async def step(state): ...

    await app.groups.set_budget("g", 5)
    with pytest.raises(BudgetExceeded):
        await app.workflow("big").then(step).then(step, concurrency_group="g", cost_units=6).dispatch({})
    assert not await app.workflows.list()


async def test_a_job_that_a_lowered_budget_made_too_big_waits_and_blocks_nobody(app, gates):
    gates.open_all()
    big = await gates.dispatch_many("big", 3, concurrency_group="g", cost_units=8)
    await gates.dispatch_many("small", 5, concurrency_group="g", cost_units=2)
    await app.groups.set_budget("g", 4)
    assert await app.worker().flush() == 5
    assert (await big[0].status()).status == "pending"
    assert str(await big[0].explain()) == "group g has a whole budget of 4 units; this job needs 8"
    await app.groups.set_budget("g", 8)
    assert await app.worker().flush() == 3
