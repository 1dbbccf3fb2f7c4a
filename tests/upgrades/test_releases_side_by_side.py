"""From this release on, two releases work on one schema at once."""

import asyncio
import os
import re

import asyncpg
import pytest

from queuety_async import SchemaMismatch
from queuety_async.store.schema import function_sets, upkeep
from queuety_async.store.sql_source import read_source
from tests.support.waiting import eventually
from tests.support.workers import ROOT

OURS = read_source().checksum
NEXT_WORKER = """
import asyncio, os
from queuety_async import Queuety
from tests.support.ledger import note

app = Queuety(schema=os.environ["QUEUETY_SCHEMA"])

@app.job(max_attempts=1)
async def work(number: int) -> int:
    return os.getpid()

async def main():
    async with app, app.worker(concurrency=1):
        await (await work.options(delay=600).dispatch(-1)).cancel()
        note("working")
        await asyncio.Event().wait()
asyncio.run(main())
"""
HAS_NEW_COLUMN = """
SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'handler_stats'::regclass AND attname = 'is_new')
"""


@pytest.fixture
def schema(env):
    return env.schema


@pytest.fixture
def start_next(next_release, processes):
    """Starts a release in which every function has one more parameter, and a public view one more column.

    A new parameter with a default is what makes a call ambiguous, if the old function is left behind.
    """

    def with_new_parameter(found):
        return f"{found[1]}{', ' if found[2].strip() else ''}is_new boolean DEFAULT true{found[3]}"

    declaration = re.compile(
        r"^(CREATE FUNCTION queuety\.\w+\((?![^()]*VARIADIC)([^()$]*))(\)\s+RETURNS)", re.MULTILINE
    )
    changed = 0
    for path in (next_release / "sql/internal").rglob("*.sql"):
        text, count = declaration.subn(with_new_parameter, path.read_text())
        path.write_text(text)
        changed += count
    assert changed > 20
    view = next_release / "sql/public/handler_stats.sql"
    view.write_text(view.read_text().replace("\nFROM ", ", true AS is_new\nFROM ", 1))
    release = next_release / "queuety_async-99.0.0.dist-info"
    release.mkdir()
    (release / "METADATA").write_text("Name: queuety-async\nVersion: 99.0.0\n")
    return lambda *arguments: processes.python(*arguments, PYTHONPATH=f"{next_release}{os.pathsep}{ROOT}")


@pytest.fixture
def migrate_to_next(start_next, schema):
    async def migrate():
        assert await (await start_next("-m", "queuety_async", "migrate", "--schema", schema)).wait() == 0

    return migrate


async def installed_sets(conn):
    names = await conn.fetch(
        "SELECT proname FROM pg_proc WHERE pronamespace = current_schema()::regnamespace UNION "
        "SELECT typname FROM pg_type WHERE typnamespace = current_schema()::regnamespace"
    )
    return {found[1] for (name,) in names if (found := re.search(r"_([0-9a-f]{8})$", name))}


async def test_two_releases_with_different_signatures_share_the_work(app, conn, processes, start_next):
    @app.job(max_attempts=1)
    async def work(number: int) -> int:
        return os.getpid()

    async with app.worker(concurrency=1):
        assert await (await work.dispatch(0)).result(timeout=20) == os.getpid()
        newer = await start_next("-c", NEXT_WORKER)
        await processes.ledger.wait_for("working")
        pids = set()

        async def both_have_worked():
            jobs = await app.jobs.dispatch_many(work.bind(number) for number in range(20))
            from_sql = await conn.fetchval("""SELECT dispatch('work', '{"number": 1}')""")
            pids.update([await job.result(timeout=20) for job in (*jobs, app.jobs.get(from_sql))])
            return pids == {os.getpid(), newer.pid}

        await eventually(both_have_worked)
        await (await work.options(delay=600).dispatch(-1)).cancel()
    assert len(await installed_sets(conn)) == 2
    assert await conn.fetchval(HAS_NEW_COLUMN)


@pytest.mark.slow
async def test_an_unused_set_is_dropped_and_a_rollback_brings_it_back(env, conn, open_app, migrate_to_next):
    @env.app.job
    async def work() -> str:
        return "done"

    await migrate_to_next()
    [theirs] = await installed_sets(conn) - {OURS}
    await conn.execute("UPDATE function_sets SET used_at = now() - interval '31 days'")
    await migrate_to_next()
    assert await installed_sets(conn) == {theirs}

    with pytest.raises(SchemaMismatch, match=r"lacks the functions of this release.*queuety migrate"):
        await open_app(migrate=False)
    await conn.execute("UPDATE function_sets SET used_at = now() - interval '31 days'")
    await open_app()
    job = await work.dispatch()
    await env.app.worker().flush()
    assert await job.result(timeout=0) == "done"
    # The newer release's views stay, and with them the set that they call.
    assert await conn.fetchval(HAS_NEW_COLUMN)
    assert await installed_sets(conn) == {OURS, theirs}


async def test_an_idle_web_process_keeps_its_set_in_use(conn, open_app, monkeypatch):
    monkeypatch.setattr(upkeep, "NOTE_USE_EVERY", 0.01)
    await open_app(migrate=False)
    await conn.execute("UPDATE function_sets SET used_at = now() - interval '29 days'")
    await eventually(lambda: conn.fetchval("SELECT used_at > now() - interval '1 day' FROM function_sets"))


@pytest.fixture
def lose_our_set(app, conn, migrate_to_next):
    """What a process finds that was frozen for over a month."""

    async def lose():
        await migrate_to_next()
        async with app.db.session.borrow() as connection, connection.transaction():
            await connection.fetch("DELETE FROM queuety.function_sets WHERE checksum = $1", OURS)
            await function_sets.drop(connection, OURS)

    return lose


async def test_a_process_whose_set_has_gone_installs_it_again(app, lose_our_set):
    @app.job
    async def work() -> str:
        return "done"

    @app.step
    async def step(state):
        return {"done": True}

    async def use_everything():
        flow = app.workflow("flow").then(step)
        handles = await asyncio.gather(
            work.dispatch(), work.options(unique=True).dispatch(), flow.dispatch({})
        )
        assert [await each.result(timeout=20) for each in handles] == ["done", "done", {"done": True}]

    async with app.worker():
        await use_everything()
        await lose_our_set()
        await use_everything()


async def test_a_callers_transaction_is_told_to_try_again(app, conn, lose_our_set):
    @app.job
    async def work() -> None: ...

    await work.dispatch()
    await lose_our_set()
    with pytest.raises(SchemaMismatch, match=r"installed again.*Try again"):
        async with conn.transaction():
            await work.options(connection=conn).dispatch()
    async with conn.transaction():
        await work.options(connection=conn).dispatch()


async def test_without_migrate_a_lost_set_is_named(env, open_app, lose_our_set):
    app = await open_app(migrate=False)
    await lose_our_set()
    with pytest.raises(SchemaMismatch, match=r"lacks the functions of this release.*queuety migrate"):
        await app.jobs.get(1).cancel()


async def test_a_schema_that_has_gone_is_named_and_not_made_afresh(env, conn):
    await conn.execute(f"DROP SCHEMA {env.schema} CASCADE")
    with pytest.raises(SchemaMismatch, match="is not installed"):
        await env.app.jobs.get(1).cancel()
    assert await conn.fetchval("SELECT to_regnamespace($1)", env.schema) is None


async def test_an_error_in_a_users_own_trigger_is_not_blamed_on_the_schema(app, conn):
    @app.job
    async def work() -> None: ...

    await conn.execute("""
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM misspelt(); END';
        CREATE TRIGGER audit AFTER INSERT ON jobs EXECUTE FUNCTION audit()
    """)
    with pytest.raises(asyncpg.UndefinedFunctionError, match="misspelt"):
        await work.dispatch()
