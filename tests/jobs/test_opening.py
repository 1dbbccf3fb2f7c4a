import asyncio
import gc
from contextlib import asynccontextmanager

import asyncpg
import pytest

from queuety_async import DatabaseUnavailable, InvalidDefinition, NotFound, Queuety, SchemaMismatch, current
from tests.support.waiting import eventually

BACKENDS = "SELECT array_agg(pid) FROM pg_stat_activity WHERE backend_type = 'client backend'"


async def double(n: int) -> int:
    return n * 2


async def run_one(app, job):
    async with app, app.worker():
        return await (await job.dispatch(21)).result(20)


@pytest.fixture
async def other_schema(env, conn):
    yield f"{env.schema}_other"
    await conn.execute(f"DROP SCHEMA IF EXISTS {env.schema}_other CASCADE")


async def test_an_app_that_is_not_open_says_how_to_open_it():
    with pytest.raises(DatabaseUnavailable, match="async with app"):
        await Queuety().job(double).dispatch(1)


async def test_the_dsn_is_read_from_the_environment_when_the_app_opens(env, monkeypatch):
    monkeypatch.delenv("QUEUETY_DSN", raising=False)
    app = Queuety(schema=env.schema)
    monkeypatch.setenv("QUEUETY_DSN", env.dsn)
    assert await run_one(app, app.job(double)) == 42


async def test_an_app_opens_again_on_another_loop(env):
    app = Queuety(env.dsn, schema=env.schema)
    job = app.job(double)
    assert await run_one(app, job) == 42
    assert await asyncio.to_thread(asyncio.run, run_one(app, job)) == 42
    assert await run_one(app, job) == 42


async def test_an_app_is_open_on_two_loops_at_once(app):
    job = app.job(double)
    assert await asyncio.to_thread(asyncio.run, run_one(app, job)) == 42
    assert await run_one(app, job) == 42


async def test_closing_leaves_no_task_or_connection(env, conn):
    async def backends():
        return set(await conn.fetchval(BACKENDS))

    async def none_is_left():
        return await backends() <= before

    app, tasks, before = Queuety(env.dsn, schema=env.schema), asyncio.all_tasks(), await backends()
    async with app:
        await run_one(app, app.job(double))
        assert not await none_is_left()
    assert asyncio.all_tasks() == tasks
    await eventually(none_is_left)
    gc.collect()


async def test_an_app_entered_twice_stays_open_until_the_last_exit(app, note):
    async with app:
        pass
    assert (await (await note.dispatch()).status()).status == "pending"


async def test_schemas_keep_their_jobs_apart(env, note, other_schema):
    job = await note.dispatch()
    async with Queuety(env.dsn, schema=other_schema) as other:
        assert await other.jobs.list() == []
        with pytest.raises(NotFound):
            await other.jobs.get(job.id).status()


async def test_apps_that_open_together_install_the_schema_once(env, other_schema):
    apps = [Queuety(env.dsn, schema=other_schema) for _ in range(3)]
    assert await asyncio.gather(*(run_one(app, app.job(double)) for app in apps)) == [42] * 3


async def test_migrate_false_refuses_a_missing_schema_and_creates_nothing(env, conn, other_schema):
    with pytest.raises(SchemaMismatch, match="queuety migrate"):
        await Queuety(env.dsn, schema=other_schema, migrate=False).__aenter__()
    assert await conn.fetchval("SELECT to_regnamespace($1)", other_schema) is None


async def test_migrate_false_opens_an_installed_schema(env):
    app = Queuety(env.dsn, schema=env.schema, migrate=False)
    assert await run_one(app, app.job(double)) == 42


async def test_a_given_pool_is_used_and_left_open(env, monkeypatch):
    monkeypatch.delenv("QUEUETY_DSN", raising=False)
    async with asyncpg.create_pool(env.dsn, min_size=1, max_size=1) as pool:
        app = Queuety(pool=pool, schema=env.schema)
        assert await run_one(app, app.job(double)) == 42
        assert await pool.fetchval("SELECT 1") == 1


async def test_resources_last_as_long_as_the_app_and_reach_handlers(env):
    events = []

    @asynccontextmanager
    async def clients():
        events.append("opened")
        yield {"factor": 3}
        events.append("closed")

    app = Queuety(env.dsn, schema=env.schema, resources=clients)

    @app.job
    async def scale(n: int) -> int:
        events.append("ran")
        return n * current().resources["factor"]

    assert await run_one(app, scale) == 63
    assert events == ["opened", "ran", "closed"]


async def test_resources_that_fail_to_open_leave_the_app_closed(env):
    @asynccontextmanager
    async def clients():
        raise ConnectionError("no provider")
        yield

    app = Queuety(env.dsn, schema=env.schema, resources=clients)
    with pytest.raises(ConnectionError, match="no provider"):
        await app.__aenter__()
    with pytest.raises(DatabaseUnavailable, match="not open"):
        await app.jobs.list()


async def test_opening_deletes_no_handler_that_the_app_does_not_declare(env, open_app):
    first = Queuety(env.dsn, schema=env.schema)
    first.job(double, queue="math")
    async with first:
        pass
    job = await (await open_app()).jobs.dispatch("double", {"n": 1})
    assert (await job.status()).queue == "math"


async def undecorated():
    yield


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ({"schema": 'a"; --'}, "schema"),
        ({"dsn": object()}, "dsn"),
        ({"resources": {}}, "resources"),
        ({"resources": undecorated}, "@asynccontextmanager"),
        ({"migrate": "false"}, "migrate"),
        ({"pool": "postgresql:///shop"}, "pool"),
        ({"pool_size": 0}, "pool_size"),
        ({"retention": -1}, "retention"),
        ({"queue_cost_budgets": {"mail": 0}}, "mail"),
        ({"group_rate_limits": {"openai": 5}}, "openai"),
    ],
)
def test_a_wrong_setting_is_refused_by_name_when_the_app_is_built(options, culprit):
    with pytest.raises(InvalidDefinition, match=culprit):
        Queuety(**options)
