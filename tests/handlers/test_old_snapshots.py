"""A completion that joins a REPEATABLE READ transaction sees the database as the handler first did."""

import asyncio

import pytest
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from queuety_async import current


@pytest.fixture
async def held(app, env):
    """A job that takes its snapshot, sets `held.began`, and waits for `held.release`."""
    url = make_url(env.dsn).set(drivername="postgresql+asyncpg")
    engine = create_async_engine(url, isolation_level="REPEATABLE READ")

    @app.job(timeout=3600)
    async def held() -> None:
        await current().transaction(AsyncSession(engine))
        held.calls += 1
        held.began.set()
        await held.release.wait()

    held.calls, held.began, held.release = 0, asyncio.Event(), asyncio.Event()
    yield held
    await engine.dispose()


async def test_a_transaction_that_outlasts_a_renewed_lease_commits(app, env, held):
    job = await held.dispatch()
    async with app.worker():
        await held.began.wait()
        await env.advance(60)
        held.release.set()
        await job.result(20)
    assert held.calls == 1


async def test_a_job_dispatched_after_the_snapshot_still_follows_the_completion(app, held):
    follow = app.job(lambda: "ran", name="follow")
    first = await held.dispatch()
    async with app.worker():
        await held.began.wait()
        second = await follow.options(after=first).dispatch()
        await app.worker().flush()
        held.release.set()
        assert await second.result(5) == "ran"
