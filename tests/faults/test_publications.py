"""Where all tables are published, PostgreSQL refuses to change rows that it can't identify."""

import secrets

import asyncpg
import pytest

from queuety_async import Queuety, current, testing


async def test_every_table_has_a_replica_identity(conn):
    without = await conn.fetch("""
        SELECT relname FROM pg_class AS c
        WHERE relnamespace = current_schema()::regnamespace AND relkind IN ('r', 'p') AND NOT (
            relreplident = 'd'
            AND EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate))
    """)
    assert without == []


@pytest.fixture
async def published_dsn(server, conn):
    name = f"published_{secrets.token_hex(4)}"
    await conn.execute(f"CREATE DATABASE {name}")
    dsn = server.dsn.replace("/postgres?", f"/{name}?")
    connection = await asyncpg.connect(dsn)
    await connection.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    await connection.close()
    yield dsn
    await conn.execute(f"DROP DATABASE {name} WITH (FORCE)")


async def test_the_schema_installs_and_works_under_a_publication(published_dsn):
    app = Queuety()

    @app.step
    async def nothing(state): ...

    @app.step
    async def start_child(state):
        connection = await current().transaction()
        return {"child": (await app.workflow("child").then(nothing).dispatch({}, connection=connection)).id}

    async with testing.isolated(app, published_dsn), app.worker():
        for _ in range(2):
            run = await app.workflow("parent").max_tree_workflows(5).then(start_child).dispatch({})
            await app.workflows.get((await run.result(timeout=20))["child"]).result(timeout=20)
