"""Completions that join a transaction of a stricter isolation level."""

import asyncio

import pytest
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from queuety_async import current
from tests.support.waiting import eventually


@pytest.fixture(params=["REPEATABLE READ", "SERIALIZABLE"])
async def begin(request, env):
    url = make_url(env.dsn).set(drivername="postgresql+asyncpg")
    engine = create_async_engine(url, isolation_level=request.param)
    yield lambda: current().transaction(AsyncSession(engine))
    await engine.dispose()


async def test_branches_spend_no_attempt_on_conflicts_over_their_run(app, env, conn, begin):
    await conn.execute("CREATE TABLE written (item integer)")
    begun, all_have_begun = set(), asyncio.Event()

    @app.step(max_attempts=2, memory_mb=1)
    async def write(state, item):
        await (await begin()).execute(text(f"INSERT INTO {env.schema}.written VALUES ({item})"))
        begun.add(item)
        if len(begun) == 5:
            all_have_begun.set()
        await all_have_begun.wait()

    run = await app.workflow("w").for_each("items", write).dispatch({"items": list(range(5))})
    async with app.worker():
        await run.result(30)
    assert await conn.fetchval("SELECT array_agg(item ORDER BY item) FROM written") == list(range(5))
    assert [job.attempts for job in await app.jobs.list(workflow_id=run.id)] == [1] * 5


async def test_a_dispatch_under_a_tree_limit_does_not_conflict_with_its_own_step(app, begin):
    calls = []

    @app.step(max_attempts=1)
    async def spawn(state):
        calls.append(await app.workflow("leaf").end().dispatch(connection=await begin()))

    run = await app.workflow("w").max_tree_workflows(1).then(spawn).dispatch()
    async with app.worker():
        await run.result(20)
    assert (len(calls), (await run.status()).budget.tree_workflows) == (1, 1)


@pytest.mark.parametrize(("max_attempts", "starts"), [(1, 1), (2, 12)])
@pytest.mark.slow_after_first
async def test_a_step_that_always_conflicts_with_itself_fails_in_the_end(
    app, env, begin, max_attempts, starts
):
    attempts = []

    @app.step(max_attempts=max_attempts)
    async def meddle(state):
        attempts.append(current().attempt)
        await begin()
        await app.signal(current().workflow_id, "hello")

    async def error():
        await app.worker().flush()
        await env.advance(3600)
        return (await run.status()).error

    run = await app.workflow("w").then(meddle).dispatch()
    assert "could not serialize" in await eventually(error)
    assert len(attempts) == starts
