"""Plans that were made while the tables were small."""

import asyncio

from queuety_async import current

# A backend reports its counters as it exits, at the latest.
END_OTHERS = """
SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
WHERE pid <> pg_backend_pid() AND strpos(query, current_schema()) > 0
"""
ROWS_SCANNED = "SELECT sum(seq_tup_read) FROM pg_stat_user_tables WHERE schemaname = current_schema()"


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
