"""`connection=` with psycopg, alone or under SQLAlchemy."""

import asyncio
import inspect
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import anyio.to_thread
import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from queuety_async import DatabaseUnavailable, Debounce, InvalidDefinition, NotFound, current
from tests.support.waiting import holds_someone_up

KINDS = ["psycopg", "async psycopg", "session", "scoped session", "connection", "async session"]
TEXT = "100% 'ż' \\ $1 {a,\"b\"} \x00"


@pytest.fixture
def url(env):
    return make_url(env.dsn).set(drivername="postgresql+psycopg")


@pytest.fixture(params=KINDS)
async def given(request, env, url):
    async with AsyncExitStack() as stack:
        engine, async_engine = create_engine(url), create_async_engine(url)
        stack.callback(engine.dispose)
        stack.push_async_callback(async_engine.dispose)
        made = {
            "psycopg": lambda: psycopg.connect(env.dsn, row_factory=dict_row),
            "async psycopg": lambda: psycopg.AsyncConnection.connect(env.dsn),
            "session": lambda: Session(engine),
            "scoped session": lambda: scoped_session(sessionmaker(engine), scopefunc=lambda: "request"),
            "connection": engine.connect,
            "async session": lambda: AsyncSession(async_engine),
        }[request.param]()
        given = await made if inspect.iscoroutine(made) else made
        yield given
        await done(given.close())


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def test_every_kind_of_write_ends_with_the_transaction(app, given):
    @app.job(backoff=[1, 2.5], concurrency_group="grüppe")
    async def echo(text: str) -> str:
        return text

    flow = app.workflow("flow").max_tree_spend(5).wait_for_signal("go", result_key="said")
    later = datetime.now(UTC) + timedelta(days=1)

    async def write_all():
        first = await echo.options(connection=given).dispatch(TEXT)
        await echo.options(connection=given, unique=True).dispatch("unique")
        await echo.options(connection=given, after=first).dispatch("after")
        await echo.options(connection=given, run_at=later).dispatch("later")
        await app.jobs.dispatch_many([echo.bind(TEXT), echo.bind("")], connection=given)
        run = await flow.idempotency_key("key").dispatch({"text": TEXT}, connection=given)
        await run.signal("go", {"text": TEXT}, connection=given)
        assert await app.jobs.list() == await app.workflows.list() == []
        return first, run

    await write_all()
    await done(given.rollback())
    first, run = await write_all()
    await done(given.commit())

    assert await app.worker().flush() == 5
    assert await first.result(0) == TEXT
    assert await run.result(0) == {"text": TEXT, "said": {"text": TEXT}}
    assert [job.run_at for job in await app.jobs.list(status="scheduled")] == [later]


async def test_keys_and_items_end_with_the_transaction(app, env, given):
    ran = []
    note = app.job(lambda text: ran.append(text), name="note")
    items = app.batch(size=2, name="items")(lambda texts: ran.append(texts))
    ordered = note.options(ordered_by='{{a,"b"}}', connection=given)
    debounced = note.options(debounce=Debounce(30, key="k"), connection=given)

    async def write_all(last):
        await ordered.dispatch("first")
        await debounced.dispatch("replaced")
        await debounced.dispatch(last)
        calls = [ordered.bind("second"), items.bind("a"), items.bind("b")]
        await app.jobs.dispatch_many(calls, connection=given)

    await write_all("rolled back")
    await done(given.rollback())
    await write_all("last")
    await done(given.commit())
    await app.worker().flush()
    await env.advance(30)
    await app.worker().flush()
    assert ["a", "b"] in ran
    assert [text for text in ran if text != ["a", "b"]] == ["first", "second", "last"]


async def test_in_autocommit_a_large_dispatch_is_still_all_or_none(app, env):
    job = app.job(lambda: None, name="nothing")
    with psycopg.connect(env.dsn, autocommit=True) as connection:
        with pytest.raises(NotFound):
            calls = [job.bind()] * 5000 + [job.options(after=app.jobs.get(2**62)).bind()]
            await app.jobs.dispatch_many(calls, connection=connection)
        assert await app.jobs.list() == []
        kept = await job.options(connection=connection).dispatch()
        assert [each.id for each in await app.jobs.list()] == [kept.id]


async def test_a_lost_connection_raises_our_error(app, env, conn):
    job = app.job(lambda: None, name="nothing")
    connection = psycopg.connect(env.dsn)
    await conn.execute("SELECT pg_terminate_backend($1, 5000)", connection.info.backend_pid)
    for _ in range(2):
        with pytest.raises(DatabaseUnavailable, match="Lost the connection"):
            await job.options(connection=connection).dispatch()


async def test_a_thread_that_waits_for_a_lock_holds_up_no_other_caller(app, env, conn):
    job = app.job(lambda: None, name="nothing")

    def dispatch():
        with psycopg.connect(env.dsn) as connection:
            return app.blocking(job.options(connection=connection, unique=True).dispatch())

    async with conn.transaction():
        first = await job.options(connection=conn, unique=True).dispatch()
        second = asyncio.ensure_future(anyio.to_thread.run_sync(dispatch))
        await holds_someone_up(conn)
    assert await second == first


async def test_a_session_in_autocommit_is_refused(app, url):
    engine = create_engine(url, isolation_level="AUTOCOMMIT")
    with Session(engine) as session, pytest.raises(InvalidDefinition, match="AUTOCOMMIT"):
        await app.job(lambda: None, name="nothing").options(connection=session).dispatch()
    engine.dispose()


async def test_transaction_joins_an_async_session_on_psycopg(app, env, url, conn):
    await conn.execute("CREATE TABLE notes (attempt integer)")
    async_engine = create_async_engine(url)

    @app.step(backoff=[0])
    async def write(state):
        session = await current().transaction(AsyncSession(async_engine))
        await session.execute(text(f'INSERT INTO "{env.schema}".notes VALUES ({current().attempt})'))
        if current().attempt == 1:
            raise ConnectionError

    run = await app.workflow("flow").then(write).dispatch()
    await app.worker().flush()
    await async_engine.dispose()

    assert await run.result(0) == {}
    assert await conn.fetchval("SELECT array_agg(attempt) FROM notes") == [2]
