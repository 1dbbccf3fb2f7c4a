"""Plans that were made while the tables were small."""

import asyncio

import pytest

from queuety_async import current
from queuety_async.monitoring.ledger import LedgerFilter
from queuety_async.worker.maintenance.retention import BEGINNING, FIND_RUNS

# A backend reports its counters as it exits, at the latest.
END_OTHERS = """
SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
WHERE pid <> pg_backend_pid() AND strpos(query, current_schema()) > 0
"""
ROWS_SCANNED = "SELECT sum(seq_tup_read) FROM pg_stat_user_tables WHERE schemaname = current_schema()"
ROWS_READ = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relid = $1::text::regclass"


async def count_rows_read(conn, table):
    await conn.execute(END_OTHERS)
    return await conn.fetchval(ROWS_READ, table)


async def test_results_and_checkpoints_read_no_backlog_that_came_after_their_plans(app, conn):
    @app.job
    async def save() -> None:
        await current().progress({})

    flow = app.workflow("flow").delay(0.001)

    async def work():
        for _ in range(8):
            await asyncio.gather((await save.dispatch()).result(20), (await flow.dispatch({})).result(20))

    await conn.execute("ALTER TABLE jobs SET (autovacuum_enabled = off)")
    await conn.execute("ALTER TABLE runs SET (autovacuum_enabled = off)")
    await save.dispatch()
    await flow.dispatch({})
    await conn.execute("ANALYZE jobs, runs")
    async with app.worker():
        await work()
        await app.jobs.dispatch_many(save.options(delay=3600).bind() for _ in range(1000))
        await app.workflows.dispatch_many(
            app.workflow("waiting").wait_for_signal("go").bind({}) for _ in range(1000)
        )
        await work()
    await conn.execute(END_OTHERS)
    assert await conn.fetchval(ROWS_SCANNED + " AND relname IN ('jobs', 'runs')") < 1000


async def test_lookups_by_id_read_no_backlog_that_came_after_their_plans(app, conn):
    @app.job
    async def save(text: str = "") -> None:
        await current().checkpoint("key", lambda: 1)

    async def work():
        for _ in range(8):
            first = await save.options(delay=3600).dispatch()
            await save.options(after=first).dispatch()
            await first.cancel()
            await (await save.dispatch("x" * 70_000)).result(20)

    tables = ("jobs", "finished_jobs", "attachments")
    for table in tables:
        await conn.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
    await save.dispatch()
    await app.worker().flush()
    await save.dispatch()
    await conn.execute(f"ANALYZE {', '.join(tables)}")
    async with app.worker():
        await work()
        await app.jobs.dispatch_many(save.options(delay=3600).bind() for _ in range(1000))
        await conn.execute(
            "INSERT INTO attachments SELECT -n, 'progress', '', '' FROM generate_series(1, 1000) n"
        )
        await work()
    await conn.execute(END_OTHERS)
    assert await conn.fetchval(ROWS_SCANNED + " AND relname = ANY ($1)", tables) < 1000


@pytest.mark.slow
@pytest.mark.parametrize(("action", "table"), [("cancel_all", "jobs"), ("retry_all", "finished_jobs")])
async def test_an_action_on_many_reads_each_job_a_few_times(app, open_app, conn, action, table):
    @app.job
    async def flood() -> None:
        pass

    size = 40_000
    await conn.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
    await app.jobs.dispatch_many([flood.bind()] * size)
    filters = {"name": "flood"}
    if action == "retry_all":
        await app.jobs.cancel_all()
        filters["status"] = "cancelled"
    before = await count_rows_read(conn, table)
    assert await getattr((await open_app()).jobs, action)(**filters) == size
    assert size <= await count_rows_read(conn, table) - before < 7 * size


async def test_the_charges_of_a_tree_are_found_without_reading_other_runs(app, open_app, conn):
    await conn.execute("ALTER TABLE runs SET (autovacuum_enabled = off)")
    runs = await app.workflows.dispatch_many([app.workflow("waiting").wait_for_signal("go").bind()] * 2000)
    before = await count_rows_read(conn, "runs")
    assert (await LedgerFilter((await open_app()).db).of_tree(runs[0].id)).run_ids == [runs[0].id]
    assert await count_rows_read(conn, "runs") - before < 100


async def test_a_page_of_expired_runs_reads_no_more_than_its_own(app, open_app, conn, env):
    waiting = app.workflow("waiting").wait_for_signal("go").bind()
    await conn.execute("ALTER TABLE runs SET (autovacuum_enabled = off)")
    await app.workflows.dispatch_many([waiting] * 20)
    await app.db.fetch("UPDATE queuety.runs SET status = 'completed', finished_at = now() WHERE id % 4 = 0")
    await conn.execute("ANALYZE runs")
    await app.workflows.dispatch_many([waiting] * 3000)
    await app.db.fetch("UPDATE queuety.runs SET status = 'completed', finished_at = clock_timestamp()")
    now, before = await env.now(), await count_rows_read(conn, "runs")
    [page] = await (await open_app()).db.fetch(FIND_RUNS, now, now, BEGINNING, 0)
    assert len(page["expired"]) == 200
    assert await count_rows_read(conn, "runs") - before < 1000
