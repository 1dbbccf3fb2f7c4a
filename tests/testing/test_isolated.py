import asyncio
import os
import subprocess
import sys
from datetime import timedelta

import pytest

from queuety_async import DatabaseUnavailable, InvalidDefinition, InvalidTransition, Queuety, testing
from tests.support.waiting import reaches

USERS_TESTS = """
import pytest
from queuety_async import Queuety

app = Queuety()

@app.job
async def double(n: int) -> int:
    return n * 2

@pytest.fixture
def queuety_app():
    return app

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.mark.{plugin}
@pytest.mark.parametrize("n", [1, 2])
async def test_double(queuety_env, n):
    job = await double.options(delay=60).dispatch(n)
    await queuety_env.advance(60)
    await app.worker().flush()
    assert (job.id, await job.result(0)) == (1, n * 2)
"""


async def test_each_isolation_is_a_fresh_schema_that_is_dropped_even_after_an_error(env, conn):
    app = Queuety(schema=env.schema, migrate=False)
    job, schemas = app.job(lambda: None), []
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            async with testing.isolated(app, env.dsn) as inner:
                schemas.append(inner.schema)
                assert await app.jobs.list() == []
                await job.dispatch()
                raise ZeroDivisionError
    assert await conn.fetch("SELECT FROM pg_namespace WHERE nspname = ANY ($1)", schemas) == []
    assert await env.app.jobs.list() == []
    with pytest.raises(DatabaseUnavailable):
        await job.dispatch()


async def test_the_apps_own_database_is_never_used_and_is_its_own_again_afterwards(env, conn):
    app = Queuety(env.dsn, schema=env.schema)
    job = app.job(lambda: None)
    async with testing.isolated(app):
        await job.dispatch()
    assert await conn.fetchval("SELECT count(*) FROM job_status") == 0
    async with app:
        await job.dispatch()
    assert await conn.fetchval("SELECT count(*) FROM job_status") == 1


async def test_an_open_app_cannot_be_isolated(app):
    with pytest.raises(InvalidTransition, match="open already"):
        await testing.isolated(app).__aenter__()


async def test_advance_adds_up_and_moves_only_its_own_schema(env):
    async with testing.isolated(Queuety(), env.dsn) as inner:
        await asyncio.gather(inner.advance(timedelta(days=1)), inner.advance(86_400))
        assert abs(await inner.now() - await env.now() - timedelta(days=2)) < timedelta(minutes=1)
        with pytest.raises(InvalidDefinition):
            await inner.advance(-1)


async def test_advance_wakes_a_running_worker_and_keeps_its_lease(app, env):
    release = asyncio.Event()
    long = await app.job(release.wait, timeout=timedelta(days=9)).dispatch()
    run = await app.workflow("nap").delay(timedelta(days=3)).dispatch({})
    async with app.worker(), app.worker():
        await reaches(long, "processing")
        await env.advance(timedelta(days=3))
        assert await run.result(20) == {}
        release.set()
        assert (await reaches(long, "completed")).attempts == 1


@pytest.mark.parametrize("plugin", ["asyncio", pytest.param("anyio", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_fixtures_isolate_a_users_tests_with_no_configuration(tmp_path, queuety_dsn, plugin):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS.format(plugin=plugin))
    others = ["-p", "no:asyncio"] if plugin == "anyio" else []
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *others],
        cwd=tmp_path,
        env=os.environ | {"QUEUETY_TEST_DSN": queuety_dsn},
        capture_output=True,
        text=True,
    )
    assert "2 passed" in done.stdout, done.stdout + done.stderr
