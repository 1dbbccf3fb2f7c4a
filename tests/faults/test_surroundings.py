"""Databases that are not set up as ours are: a pooler, a stricter default, a plain role, stale statistics."""

import asyncio
import secrets
from contextlib import AsyncExitStack

import asyncpg
import pytest

from queuety_async import Queuety, SchemaMismatch, State, current
from tests.support.pgbouncer import pgbouncer
from tests.support.waiting import eventually

BUDGET = 4


@pytest.fixture
async def database(server, conn):
    name = f"db_{secrets.token_hex(4)}"
    await conn.execute(f"CREATE DATABASE {name}")
    yield name
    await conn.execute(f"DROP DATABASE {name} WITH (FORCE)")


def dsn_of(server, database, user="postgres"):
    return server.dsn.replace("postgres@/postgres", f"{user}@/{database}")


async def everything_works(dsn, **options):
    """Three workers share a budget, and run jobs and a workflow that uses most of what there is."""
    app = Queuety(dsn, group_cost_budgets={"scarce": BUDGET}, **options)
    use = [0]

    async def hold():
        use.append(use[-1] + 1)
        await asyncio.sleep(0.02)
        use.append(use[-1] - 1)

    @app.job(concurrency_group="scarce", max_attempts=1)
    async def job(number: int) -> int:
        await hold()
        return number

    @app.step(concurrency_group="scarce", max_attempts=1)
    async def branch(state: State, item: int) -> None:
        await (await current().charge(2)).settle(1)
        await hold()

    @app.step(max_attempts=1)
    async def write(state: State) -> State:
        await current().emit("written")
        await job.options(connection=await current().transaction(), unique=True).dispatch(-1)
        return {"is_written": True}

    flow = app.workflow("flow").max_tree_spend(100).for_each("items", branch).wait_for_signal("go")
    flow = flow.run_workflow(app.workflow("child").then(write), result_key="child")
    async with app, app.worker(lease=4), app.worker(lease=4), app.worker(lease=4):
        jobs = await asyncio.gather(*(job.dispatch(number) for number in range(60)))
        keyed = flow.idempotency_key("one")
        [run] = set(await asyncio.gather(*(keyed.dispatch({"items": list(range(12))}) for _ in range(4))))
        await asyncio.gather(*(run.signal("go", idempotency_key="go") for _ in range(4)))
        assert await asyncio.gather(*(job.result(timeout=40) for job in jobs)) == list(range(60))
        assert (await run.result(timeout=40))["child"] == {"is_written": True}
        assert (await run.status()).budget.spend == 12
        assert [chunk.data async for chunk in run.stream(descendants=True)] == ["written"]
        assert await run.export()
    assert 1 < max(use) <= BUDGET


@pytest.mark.parametrize("listens", [True, pytest.param(False, marks=pytest.mark.slow)])
async def test_everything_works_through_pgbouncer(server, database, listens):
    with pgbouncer(server, database, pool_size=4) as pooler:
        await everything_works(pooler.dsn, listen_dsn=dsn_of(server, database) if listens else None)


@pytest.mark.parametrize("route", ["direct", "pgbouncer", "own pool"])
@pytest.mark.slow_after_first
async def test_everything_works_where_the_default_is_serializable(server, conn, database, route, caplog):
    await conn.execute(f"ALTER DATABASE {database} SET default_transaction_isolation = serializable")
    dsn = dsn_of(server, database)
    async with AsyncExitStack() as stack:
        if route == "pgbouncer":
            await everything_works(stack.enter_context(pgbouncer(server, database)).dsn, listen_dsn=dsn)
        elif route == "own pool":
            await everything_works(None, pool=await stack.enter_async_context(asyncpg.create_pool(dsn)))
        else:
            await everything_works(dsn)
    assert "serialize" not in caplog.text


@pytest.mark.slow
async def test_everything_works_for_a_role_that_owns_only_its_schema(server, database, caplog):
    role = f"role_{secrets.token_hex(4)}"
    admin = await asyncpg.connect(dsn_of(server, database))
    await admin.execute(f"""
        CREATE ROLE {role} LOGIN; CREATE SCHEMA own AUTHORIZATION {role};
        REVOKE ALL ON SCHEMA public FROM PUBLIC; REVOKE TEMPORARY ON DATABASE {database} FROM PUBLIC
    """)
    await admin.close()
    dsn = dsn_of(server, database, role)

    await everything_works(dsn, schema="own")
    assert "permission denied" not in caplog.text
    with pytest.raises(SchemaMismatch, match=r"'other'.*permission denied"):
        async with Queuety(dsn, schema="other"):
            pass


@pytest.mark.parametrize("statistics", ["missing", "stale"])
@pytest.mark.parametrize("backlog", [30_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
async def test_the_claim_reads_no_backlog_whatever_the_statistics(env, conn, statistics, backlog):
    app = Queuety(env.dsn, schema=env.schema, group_cost_budgets={"scarce": 50})

    @app.job(concurrency_group="scarce")
    async def nothing() -> None: ...

    await conn.execute("ALTER TABLE jobs SET (autovacuum_enabled = false)")
    if statistics == "stale":
        await conn.execute("VACUUM ANALYZE jobs")
    async with app:
        await app.jobs.dispatch_many([nothing.bind()] * backlog)
        assert await app.worker(max_jobs=300).run() == 300

    # A backend has reported its counts by the time it is gone.
    read = """
    SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = t.relid)
    FROM pg_stat_user_tables AS t WHERE relid = 'jobs'::regclass AND n_tup_del >= 300
    """
    assert await eventually(lambda: conn.fetchval(read)) < 20_000
