"""Callers that are cancelled, and events that race on one run."""

import asyncio
import random
from contextlib import suppress

import anyio
import pytest
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from queuety_async import InvalidTransition, State, WorkflowFailed
from tests.support.waiting import eventually, reaches

BUSY = """
SELECT count(*) FROM pg_stat_activity WHERE application_name = 'queuety' AND state <> 'idle'
"""


async def test_a_dispatch_that_opens_a_sqlalchemy_session_rolls_back_with_it(app, env, conn):
    @app.job
    async def nothing() -> None: ...

    engine = create_async_engine(env.dsn.replace("postgresql:", "postgresql+asyncpg:"))
    async with AsyncSession(engine) as session:
        await nothing.options(connection=session).dispatch()
        await session.rollback()
    await engine.dispose()
    assert await conn.fetchval("SELECT count(*) FROM job_status") == 0


async def cut_short_by_asyncio(call, seconds):
    with suppress(TimeoutError):
        await asyncio.wait_for(call(), seconds)


async def cut_short_by_anyio(call, seconds):
    with anyio.move_on_after(seconds):
        await call()


@pytest.mark.parametrize("cut_short", [cut_short_by_asyncio, cut_short_by_anyio])
async def test_cancelled_callers_leak_nothing_and_harm_nobody(app, conn, cut_short):
    @app.job
    async def nothing(number: int) -> int:
        return number

    @app.step
    async def finish(state: State) -> None: ...

    flow = app.workflow("flow").wait_for_signal("go").then(finish)
    runs = [await flow.dispatch({}) for _ in range(40)]
    patient = asyncio.gather(*(run.result(timeout=60) for run in runs))
    kept = []
    for number, run in enumerate(runs):
        calls = [
            lambda: nothing.dispatch(-1),
            lambda number=number: flow.idempotency_key(f"key:{number}").dispatch({}),
            lambda run=run: run.signal("go", idempotency_key="once"),
            lambda run=run: run.signal("go", idempotency_key="once"),
            run.result,
        ]
        job, *_ = await asyncio.gather(
            nothing.dispatch(number), *(cut_short(call, 0.0001 * 1.15**number) for call in calls)
        )
        kept.append(job)

    pool = app.db.session.pool
    await eventually(lambda: pool.get_idle_size() == pool.get_size())
    await eventually(lambda: conn.fetchval(f"SELECT ({BUSY}) = 0"))
    for run in runs:
        await run.signal("go", idempotency_key="once")
    await app.worker().flush()
    await patient
    assert [await job.result(timeout=0) for job in kept] == list(range(40))
    assert {(await run.status()).budget.transitions for run in runs} == {2}
    keyed = "SELECT array_agg(workflow_id ORDER BY workflow_id) FROM workflow_dispatch_keys"
    whole = "SELECT array_agg(id ORDER BY id) FROM workflow_status WHERE status = 'waiting_for_signal'"
    assert await conn.fetchval(keyed) == await conn.fetchval(whole)


async def test_signals_completions_cancels_and_deadlines_agree_on_one_order(app, conn):
    chance = random.Random(1)

    @app.step
    async def work(state: State, item: int) -> None:
        await asyncio.sleep(item / 200)

    @app.step
    async def undo(state: State) -> None: ...

    flow = app.workflow("race").for_each("items", work).wait_for_signal("go").on_cancel(undo)

    async def after(seconds, call):
        await asyncio.sleep(seconds)
        with suppress(InvalidTransition):
            await call()
            return True

    async def race(is_cancelled, deadline, pauses):
        definition = flow.must_complete_within(deadline) if deadline else flow
        run = await definition.dispatch({"items": [0, 1, 2]})
        calls = [lambda: run.signal("go"), lambda: run.signal("go"), *([run.cancel] * is_cancelled)]
        accepted = await asyncio.gather(*map(after, pauses, calls))
        with suppress(WorkflowFailed):
            await run.result(timeout=30)
        status = await run.status()
        if is_cancelled and accepted[2]:
            assert status.status in ("cancelled", *(["failed"] if deadline else []))
        else:
            assert status.status in ("completed", *(["failed"] if deadline else []))
        assert (status.budget.transitions == 2) == (status.status == "completed")

    def draw():
        return chance.random() < 0.4, chance.choice([None, 0.02, 0.1]), [chance.random() / 10 for _ in "abc"]

    async with app.worker(), app.worker():
        for _ in range(5):
            await asyncio.gather(*(race(*draw()) for _ in range(15)))
        await eventually(lambda: conn.fetchval("SELECT count(*) = 0 FROM jobs"))


@pytest.mark.parametrize("ending", ["deadline", "cancel", "budget"])
async def test_whoever_waits_on_a_child_is_woken_however_it_ends(app, env, conn, ending):
    @app.step(cost_units=2)
    async def spend(state: State) -> None: ...

    child = app.workflow("child").must_complete_within(3600).max_cost_units(3)
    child = child.wait_for_signal("go").then(spend).then(spend)
    async with app.worker():
        parent = await app.workflow("parent").run_workflow(child).dispatch({})
        found = "SELECT id FROM workflow_status WHERE name = 'child'"
        run = app.workflows.get(await eventually(lambda: conn.fetchval(found)))
        watcher = await app.workflow("watcher").wait_for_workflows([run.id], "settled").dispatch({})
        await reaches(watcher, "waiting_for_workflows")
        ends = {
            "deadline": lambda: env.advance(3601),
            "cancel": run.cancel,
            "budget": lambda: run.signal("go"),
        }
        await ends[ending]()
        await reaches(parent, "failed")
        await reaches(watcher, "completed")
