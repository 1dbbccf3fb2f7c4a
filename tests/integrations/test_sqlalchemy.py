import httpx
import pytest
from fastapi import FastAPI, HTTPException
from sqlalchemy import func, make_url, select, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from queuety_async import InvalidDefinition, Queuety, current


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture
def url(env):
    return make_url(env.dsn).set(drivername="postgresql+asyncpg")


@pytest.fixture
async def engine(env, url):
    engine = create_async_engine(url, connect_args={"server_settings": {"search_path": env.schema}})
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    yield engine
    assert engine.pool.checkedout() == 0
    await engine.dispose()


@pytest.fixture(params=["session", "connection"])
def connect(request, engine):
    return async_sessionmaker(engine) if request.param == "session" else engine.connect


@pytest.fixture
def ping(app):
    @app.job
    async def ping(): ...

    return ping


async def count_notes(engine):
    async with engine.connect() as connection:
        return await connection.scalar(select(func.count(Note.id)))


@pytest.mark.parametrize(("ending", "left"), [("commit", 1), ("rollback", 0), ("close", 0)])
async def test_a_dispatch_that_is_the_first_statement_ends_with_the_transaction(
    app, connect, ping, ending, left
):
    flow = app.workflow("flow").wait_for_signal("go")
    async with connect() as given:
        await ping.options(connection=given).dispatch()
        await flow.idempotency_key("key").dispatch(connection=given)
        assert await app.jobs.list() == []
        await getattr(given, ending)()

    assert len(await app.jobs.list()) == len(await app.workflows.list()) == left
    assert (await flow.idempotency_key("key").dispatch()).created == (left == 0)


async def test_each_transaction_of_a_reused_session_stands_alone(app, connect, ping):
    async with connect() as given:
        kept = await ping.options(connection=given).dispatch()
        await given.commit()
        await app.jobs.dispatch_many([ping.bind()] * 3, connection=given)
        await given.rollback()

    assert [job.id for job in await app.jobs.list()] == [kept.id]


async def test_a_savepoint_that_rolls_back_takes_its_dispatch_along(app, connect, ping):
    async with connect() as given, given.begin():
        savepoint = await given.begin_nested()
        await ping.options(connection=given).dispatch()
        await savepoint.rollback()
        kept = await ping.options(connection=given).dispatch()

    assert [job.id for job in await app.jobs.list()] == [kept.id]


@pytest.mark.parametrize(("ending", "status"), [("commit", "completed"), ("rollback", "waiting_for_signal")])
async def test_a_signal_ends_with_the_transaction(app, connect, ending, status):
    run = await app.workflow("flow").wait_for_signal("go").tags(tenant="acme").dispatch()
    async with connect() as given:
        await run.signal("go", {"by": "ana"}, connection=given)
        await getattr(given, ending)()

    assert (await run.status()).status == status


async def test_a_request_that_rolls_back_leaves_no_job_and_one_that_commits_leaves_one(app, engine, ping):
    api = FastAPI()

    @api.post("/notes/{id}")
    async def add_note(id: int):
        async with AsyncSession(engine) as session, session.begin():
            session.add(Note(id=id))
            await ping.options(connection=session).dispatch()
            if id < 0:
                raise HTTPException(422)

    async with httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://test") as client:
        assert (await client.post("/notes/-1")).status_code == 422
        assert (len(await app.jobs.list()), await count_notes(engine)) == (0, 0)
        assert (await client.post("/notes/1")).status_code == 200
        assert (len(await app.jobs.list()), await count_notes(engine)) == (1, 1)


async def test_a_handlers_writes_commit_only_with_its_completion(app, engine, connect, ping):
    @app.job(backoff=[0])
    async def write():
        given = connect()
        given = await current().transaction(given if isinstance(given, AsyncSession) else await given)
        await given.execute(text("INSERT INTO notes VALUES (:id)"), {"id": current().attempt})
        await ping.options(connection=given).dispatch()
        if current().attempt == 1:
            raise ConnectionError

    job = await write.dispatch()
    async with app.worker():
        await job.result(timeout=20)

    assert await count_notes(engine) == 1
    assert len(await app.jobs.list(name="ping")) == 1


async def test_objects_added_by_a_step_are_flushed_and_one_that_is_refused_fails_it(app, engine):
    @app.step(max_attempts=1)
    async def write(state):
        session = await current().transaction(AsyncSession(engine))
        session.add(Note(id=1))
        return {"written": True}

    run = await app.workflow("flow").then(write).then(write).dispatch()
    await app.worker().flush()

    status = await run.status()
    assert (status.status, status.state, await count_notes(engine)) == ("failed", {"written": True}, 1)
    assert "IntegrityError" in status.error


@pytest.mark.parametrize("writes_again", [False, True])
async def test_a_handler_that_commits_the_session_itself_is_told_to_leave_it_open(app, engine, writes_again):
    @app.job(max_attempts=1)
    async def write():
        session = await current().transaction(AsyncSession(engine))
        await session.commit()
        if writes_again:
            await session.execute(text("INSERT INTO notes VALUES (1)"))

    job = await write.dispatch()
    await app.worker().flush()

    assert "Leave it open" in (await job.status()).error
    assert await count_notes(engine) == 0


async def test_an_autocommit_session_is_refused_before_the_handler_writes(app, engine):
    @app.job(max_attempts=1)
    async def write():
        session = AsyncSession(engine.execution_options(isolation_level="AUTOCOMMIT"))
        await current().transaction(session)
        await session.execute(text("INSERT INTO notes VALUES (1)"))

    job = await write.dispatch()
    await app.worker().flush()

    assert await count_notes(engine) == 0
    assert "AUTOCOMMIT" in (await job.status()).error


async def test_a_session_that_binds_its_models_joins_through_their_engine(app, engine, ping):
    async with AsyncSession(binds={Note: engine}) as session:
        await ping.options(connection=session).dispatch()
        await session.rollback()
        session.add(Note(id=1))
        kept = await ping.options(connection=session).dispatch()
        await session.commit()
    assert ([job.id for job in await app.jobs.list()], await count_notes(engine)) == ([kept.id], 1)

    async with AsyncSession(binds={Note: engine, Base: engine.execution_options()}) as session:
        with pytest.raises(InvalidDefinition, match="no single engine"):
            await ping.options(connection=session).dispatch()


async def test_an_engine_is_not_taken_for_a_connection(engine, ping):
    with pytest.raises(InvalidDefinition, match="AsyncSession or AsyncConnection"):
        await ping.options(connection=engine).dispatch()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ssl": "disable"},
        {"ssl": "prefer", "prepared_statement_cache_size": "0"},
        {"target_session_attrs": "read-write"},
        {"command_timeout": "5"},
    ],
    ids=lambda options: "+".join(options),
)
async def test_an_engines_url_opens_the_app(env, url, options):
    dsn = url.update_query_dict(options).render_as_string(hide_password=False)

    async with Queuety(dsn, schema=env.schema) as app:
        assert await app.jobs.list() == []
