"""An id that a failover or a restore has lost is never given out again."""

import asyncio
import re
import subprocess
from types import SimpleNamespace

import asyncpg
import pytest

from queuety_async import NotFound, Queuety, current
from queuety_async.store.sql_source import PACKAGE, SQL
from tests.support.replica import replica_of

LARGEST_ID = 2**53 - 1
# These only tell the rows of one table apart, and no number from them is kept outside the database.
NOT_HELD_BY_ANY_PROCESS = {
    "clock_steps_id_seq",
    "inbox_id_seq",
    "keys_to_pass_id_seq",
    "safe_fingerprint",
    "uncommitted_descendants_id_seq",
}
ID_SEQUENCES = f"""
SELECT sequencename, last_value FROM pg_sequences
WHERE schemaname = current_schema() AND max_value = {LARGEST_ID}
"""


def declare(app):
    @app.job
    async def echo(text: str = "") -> str:
        await current().emit(text)
        await current().charge(1)
        return text

    @app.step
    async def step(state): ...

    flow = app.workflow("flow").then(step)
    return SimpleNamespace(app=app, echo=echo, flow=flow, parent=app.workflow("parent").run_workflow(flow))


async def use_every_kind_of_id(work):
    # More than the 32 ids by which a replica's copy of a sequence runs ahead.
    jobs = await work.app.jobs.dispatch_many(work.echo.bind("lost") for _ in range(50))
    runs = await work.app.workflows.dispatch_many(work.parent.bind({}) for _ in range(25))
    await work.app.worker().flush()
    return jobs, runs


@pytest.fixture
def backup(server, env):
    """Takes a dump, and returns the function that restores it in place."""

    def backup():
        dump = subprocess.check_output(
            [server.binaries / "pg_dump", "-Fc", f"--schema={env.schema}", env.dsn]
        )
        command = [server.binaries / "pg_restore", "--clean", "--single-transaction", f"--dbname={env.dsn}"]
        return lambda: subprocess.run(command, input=dump, check=True)

    return backup


async def first(handles):
    return (await handles)[0]


FIRST_DISPATCHES = {
    "one": lambda work: work.echo.dispatch(),
    "many": lambda work: first(work.app.jobs.dispatch_many([work.echo.bind(), work.echo.bind()])),
    "delayed": lambda work: work.echo.options(delay=5).dispatch(),
    "unique": lambda work: work.echo.options(unique=True).dispatch(),
    "run": lambda work: work.flow.dispatch({}),
    "run with a key": lambda work: work.flow.idempotency_key("key").dispatch({}),
    "run with a child": lambda work: work.parent.dispatch({}),
}


@pytest.mark.slow
async def test_after_a_restore_the_first_dispatch_of_any_kind_has_a_new_id(app, backup):
    work = declare(app)
    await use_every_kind_of_id(work)
    restore = backup()
    jobs, runs = await use_every_kind_of_id(work)
    highest = max(handle.id for handle in (*jobs, *runs))
    for kind, dispatch in FIRST_DISPATCHES.items():
        restore()
        handle = await dispatch(work)
        assert highest < handle.id <= LARGEST_ID, kind
        highest = handle.id
    await use_every_kind_of_id(work)
    for handle in (*jobs, *runs):
        with pytest.raises(NotFound):
            await handle.status()


async def test_after_a_restore_a_worker_draws_only_new_ids(app, conn, backup):
    work = declare(app)
    job = await work.echo.dispatch("kept")
    restore = backup()
    await use_every_kind_of_id(work)
    lost = dict(await conn.fetch(ID_SEQUENCES))
    restore()
    async with app.worker():
        assert await job.result(timeout=20) == "kept"
        assert await conn.fetchval("SELECT id FROM worker_status") > lost["worker_ids"]
    [chunk] = [chunk async for chunk in job.stream()]
    assert chunk.id > lost["chunk_ids"]
    assert await conn.fetchval("SELECT id FROM charges") > lost["charge_ids"]
    assert all(last_id > lost[name] for name, last_id in await conn.fetch(ID_SEQUENCES))


async def test_a_running_worker_goes_on_after_a_restore(app, backup):
    work = declare(app)
    async with app.worker():
        await (await work.echo.dispatch()).result(timeout=20)
        restore = backup()
        lost = await work.echo.dispatch("lost")
        await lost.result(timeout=20)
        await asyncio.to_thread(restore)
        assert await (await work.echo.dispatch("new")).result(timeout=20) == "new"
        await (await work.parent.dispatch({})).result(timeout=20)
    with pytest.raises(NotFound):
        await lost.result(timeout=0)


@pytest.mark.slow
async def test_after_a_lagging_failover_old_handles_find_nothing(server, env, conn):
    work = declare(env.app)
    async with replica_of(server) as replica:
        await use_every_kind_of_id(work)
        kept = await work.echo.dispatch("kept")
        await replica.catch_up()
        await replica.fall_behind()
        jobs, runs = await use_every_kind_of_id(work)
        highest = max(last_id for _, last_id in await conn.fetch(ID_SEQUENCES))
        await replica.promote()

        # The very first statements come from SQL, on many connections at once.
        async with asyncpg.create_pool(replica.dsn, min_size=8, max_size=8) as pool:
            dispatch = f"SELECT {env.schema}.dispatch('echo')"
            ids = await asyncio.gather(*(pool.fetchval(dispatch) for _ in range(40)))
        assert len(set(ids)) == 40
        assert highest < min(ids) == max(ids) - 39 <= LARGEST_ID

        async with Queuety(replica.dsn, schema=env.schema) as app:
            await use_every_kind_of_id(declare(app))
            assert await app.jobs.get(kept.id).result(timeout=0) == "kept"
            for handle in (
                *(app.jobs.get(job.id) for job in jobs),
                *(app.workflows.get(run.id) for run in runs),
            ):
                with pytest.raises(NotFound):
                    await handle.result(timeout=0)


@pytest.mark.slow
async def test_an_open_transaction_that_moved_the_ids_holds_nobody_up(app, conn, backup):
    work = declare(app)
    lost = await work.echo.dispatch()
    backup()()
    async with conn.transaction():
        first = await work.echo.options(connection=conn).dispatch()
        assert await conn.fetchval("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == 0
        second = await work.echo.dispatch()
    assert lost.id + 1 < first.id == second.id - 1


@pytest.mark.slow
async def test_a_clock_that_is_behind_the_ids_does_not_bring_them_back(app, conn, backup):
    work = declare(app)
    await conn.execute("SELECT setval('job_ids', 4e15::bigint)")
    restore = backup()
    seen = [(await work.echo.dispatch()).id]
    for _ in range(2):
        restore()
        seen.append((await work.echo.dispatch()).id)
    assert seen[0] < min(seen[1:])
    assert seen[1] != seen[2]


async def test_a_users_own_sequence_in_the_schema_is_left_alone(app, conn, backup):
    await conn.execute("CREATE TABLE orders (id serial PRIMARY KEY)")
    backup()()
    await declare(app).echo.dispatch()
    assert await conn.fetchval("INSERT INTO orders DEFAULT VALUES RETURNING id") == 1


async def test_every_sequence_of_ours_is_moved(conn):
    sequences = (
        "SELECT sequencename FROM pg_sequences WHERE schemaname = current_schema() AND max_value <> $1"
    )
    assert {name for (name,) in await conn.fetch(sequences, LARGEST_ID)} <= NOT_HELD_BY_ANY_PROCESS


def test_whatever_draws_ids_makes_them_safe_first():
    paths = [*PACKAGE.rglob("*.py"), *(SQL / "internal").rglob("*.sql"), *(SQL / "public").rglob("*.sql")]
    statements = [each for path in paths for each in re.split(r'\nCREATE |"""', path.read_text())]
    assert [each for each in statements if "nextval(" in each and "make_ids_safe()" not in each] == []
