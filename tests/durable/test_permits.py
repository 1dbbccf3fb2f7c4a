"""Permits, charges and other waits inside steps."""

import asyncio

import pytest

from queuety_async import BudgetExceeded, JobFailed, Rate, WorkflowFailed, current
from tests.support.waiting import eventually


async def test_a_permit_is_refused_in_a_body_and_takes_nothing(app, conn, flush):
    @app.durable
    async def asks() -> None:
        async with app.permit(uses={"model": 1}, spend=5):
            pass

    run = await asks.dispatch()
    await flush()
    with pytest.raises(WorkflowFailed, match=r"can't take a permit.*test_permits.py, line \d+.*step\("):
        await run.result()
    assert await conn.fetchval("SELECT count(*) FROM spend_ledger") == 0


@pytest.mark.parametrize("where", ["a job", "a step"])
@pytest.mark.parametrize(
    ("group", "budget"), [("tokens", "group_rate_limit"), ("model", "group_cost_budget")]
)
async def test_a_permit_that_could_never_fit_is_tried_once(app, flush, made, where, group, budget):
    await app.groups.set_rate("tokens", Rate(10, per=60))
    await app.groups.set_budget("model", 10)

    @app.job(backoff=[0])
    async def ask() -> None:
        made.append(current().attempt)
        async with app.permit(uses={group: 11}):
            pass

    @app.durable
    async def asks() -> list[object]:
        try:
            await (ask() if where == "a job" else current().step("ask", ask.function, backoff=[0]))
        except BudgetExceeded as refusal:
            return [refusal.budget, refusal.limit, refusal.needed, f"group {group!r}" in str(refusal)]
        return []

    run, job = await asks.dispatch(), await ask.dispatch()
    await flush()
    assert await run.result(timeout=0) == [budget, 10, 11, True]
    assert ((await job.status()).status, made) == ("buried", [1, 1])


async def test_steps_side_by_side_keep_to_a_budget_and_spend_for_their_run(app, conn, flush):
    await app.groups.set_budget("model", 2)
    inside, most = set(), []

    async def ask(number):
        async with app.permit(uses={"model": 1}, spend=10) as permit:
            inside.add(number)
            most.append(len(inside))
            await asyncio.sleep(0.05)
            inside.remove(number)
            permit.settle(spend=number)

    @app.durable
    async def asks() -> None:
        await asyncio.gather(*(current().step("ask", lambda n=n: ask(n)) for n in range(6)))
        await current().wait_for_signal("end")

    run = await asks.options(account="acme").dispatch()
    await flush()
    await run.signal("end")
    await flush()
    await run.result()
    assert (len(most), max(most)) == (6, 2)
    spent = "SELECT sum(amount) FROM spend_ledger WHERE account = 'acme' AND workflow_id = $1"
    assert await conn.fetchval(spent, run.id) == sum(range(6))


@pytest.mark.parametrize("wait", ["permit", "charge"])
async def test_waiting_does_not_count_against_a_steps_timeout(app, env, made, wait):
    await app.groups.set_budget("model", 1)
    has_taken, may_end = asyncio.Event(), asyncio.Event()
    terms = {"uses": {"model": 1}} if wait == "permit" else {"spend": 8}

    async def first():
        async with app.permit(**terms) as permit:
            has_taken.set()
            await may_end.wait()
            permit.settle(spend=0)

    async def second():
        made.append("waits")
        await has_taken.wait()
        if wait == "charge":
            return (await current().charge(8)).amount
        async with app.permit(**terms):
            return 8

    @app.durable(max_spend=10)
    async def both() -> int:
        hurried = current().step("second", second, timeout=0.4, max_attempts=1)
        return (await asyncio.gather(current().step("first", first), hurried))[1]

    async with app.worker(drain_timeout=0):
        run = await both.dispatch()
        await eventually(lambda: made and has_taken.is_set())
        await asyncio.sleep(0.6)
        await env.advance(10)
        may_end.set()
        assert await run.result(timeout=20) == 8


@pytest.mark.slow
@pytest.mark.parametrize("where", ["steps", "one step", "a job"])
async def test_calls_that_wait_for_each_others_permits_are_no_deadlock(app, where):
    await app.groups.set_budget("model", 1)

    async def ask():
        async with app.permit(uses={"model": 1}):
            await asyncio.sleep(0.7)

    @app.job(max_attempts=1)
    async def ask_all() -> None:
        await asyncio.gather(ask(), ask(), ask())

    @app.durable
    async def asks() -> None:
        if where == "a job":
            await ask_all()
        elif where == "one step":
            await current().step("ask", ask_all.function, max_attempts=1)
        else:
            await asyncio.gather(*(current().step("ask", ask, max_attempts=1) for _ in range(3)))

    async with app.worker(drain_timeout=0):
        assert await (await asks.dispatch()).result(timeout=20) is None


async def test_steps_that_each_hold_what_the_other_needs_are_told_so(app):
    holding = asyncio.Barrier(2)
    for group in "ab":
        await app.groups.set_budget(group, 1)

    async def both(first, second):
        async with app.permit(uses={first: 1}):
            await holding.wait()
            async with app.permit(uses={second: 1}):
                pass

    @app.durable
    async def crossed() -> str:
        try:
            await asyncio.gather(
                current().step("ab", lambda: both("a", "b"), max_attempts=1),
                current().step("ba", lambda: both("b", "a"), max_attempts=1),
            )
        except JobFailed as error:
            return str(error)
        return ""

    async with app.worker(drain_timeout=0):
        assert "would never end" in await (await crossed.dispatch()).result(timeout=10)


async def test_steps_that_await_results_lend_the_one_slot_of_their_body(app):
    inside, most = set(), []

    @app.job
    async def work(number: int) -> int:
        inside.add(number)
        most.append(len(inside))
        await asyncio.sleep(0.05)
        inside.remove(number)
        return number

    async def delegate(number):
        return await (await work.dispatch(number)).result()

    @app.durable
    async def delegates() -> list[int]:
        return await asyncio.gather(*(current().step("work", lambda n=n: delegate(n)) for n in range(4)))

    async with app.worker(drain_timeout=0, concurrency=1):
        assert await (await delegates.dispatch()).result(timeout=20) == [0, 1, 2, 3]
    assert max(most) == 1
