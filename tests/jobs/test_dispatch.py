import asyncio
import json
from datetime import UTC, datetime

import asyncpg
import pytest
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from queuety_async import InvalidDefinition, InvalidPayload, NotFound
from tests.support.waiting import eventually

MORE_THAN_A_CHUNK = 5001


async def stored(conn):
    return await conn.fetchval("SELECT count(*) FROM job_status")


async def test_dispatch_many_returns_handles_in_the_order_given(app, note):
    variants = [note, note.options(queue="other"), note.options(unique=True), note.options(delay=0)]
    jobs = await app.jobs.dispatch_many(variants[n % 4].bind(n) for n in range(20))
    await app.worker().flush()
    assert [await job.result() for job in jobs] == list(range(20))
    assert await app.jobs.dispatch_many([]) == []


async def test_dispatch_many_stores_all_or_none(app, note, conn):
    values = [*range(MORE_THAN_A_CHUNK * 2), float("inf")]
    with pytest.raises(InvalidPayload):
        await app.jobs.dispatch_many(map(note.bind, values))
    assert await stored(conn) == 0
    jobs = await app.jobs.dispatch_many(map(note.bind, values[:MORE_THAN_A_CHUNK]))
    assert await stored(conn) == len(set(jobs)) == MORE_THAN_A_CHUNK
    assert (await jobs[-1].status()).payload == {"value": MORE_THAN_A_CHUNK - 1}


async def test_dispatch_many_says_that_it_takes_bound_jobs(app, note):
    with pytest.raises(InvalidDefinition, match="bind"):
        await app.jobs.dispatch_many([note])


async def test_a_job_is_dispatched_by_name_without_its_handler(app, note, ran, open_app):
    await app.worker().flush()
    job = await (await open_app()).jobs.dispatch("note", {"value": "hi"}, priority="high")
    await app.worker().flush()
    assert (await job.result(), (await job.status()).priority, ran) == ("hi", "high", ["hi"])


async def test_a_wrong_dispatch_by_name_is_refused(app, note, open_app):
    app.step(lambda state: None, name="step")
    await app.worker().flush()
    for sender in (app, await open_app()):
        for name in ("nope", "step"):
            with pytest.raises(NotFound, match=name):
                await sender.jobs.dispatch(name)
        with pytest.raises(InvalidPayload, match="names"):
            await sender.jobs.dispatch("note", [1])
        with pytest.raises(InvalidPayload, match=r"\$\.value.*datetime"):
            await sender.jobs.dispatch("note", {"value": datetime.now(UTC)})


async def test_a_job_commits_or_rolls_back_with_the_connection(app, note, ran, conn):
    with pytest.raises(ZeroDivisionError):
        async with conn.transaction():
            await note.options(connection=conn).dispatch("lost")
            await app.jobs.dispatch_many([note.bind("lost too")], connection=conn)
            raise ZeroDivisionError
    async with conn.transaction():
        await note.options(connection=conn).dispatch("kept")
        await app.jobs.dispatch("note", {"value": "kept too"}, connection=conn)
        assert await app.worker().flush() == 0
    await app.worker().flush()
    assert ran == ["kept", "kept too"]


async def test_a_job_committed_late_runs_on_a_worker_that_has_passed_its_id(app, note, conn):
    async with app.worker():
        async with conn.transaction():
            late = await note.options(connection=conn).dispatch("late")
            await (await note.dispatch()).result(20)
        assert await late.result(20) == "late"


async def test_a_job_commits_or_rolls_back_with_a_sqlalchemy_session(app, env, note, ran):
    engine = create_async_engine("postgresql+asyncpg://", async_creator=lambda: asyncpg.connect(env.dsn))
    for opened in (AsyncSession(engine), engine.connect()):
        async with opened as session:
            await note.options(connection=session).dispatch("lost")
            await session.rollback()
            await note.options(connection=session).dispatch("kept")
            await session.commit()
    await engine.dispose()
    await app.worker().flush()
    assert ran == ["kept", "kept"]


async def test_a_refused_dispatch_leaves_the_callers_transaction_usable(app, note, conn):
    async with conn.transaction():
        await note.options(connection=conn).dispatch()
        with pytest.raises(NotFound):
            await note.options(connection=conn, after=999).dispatch()
        with pytest.raises(InvalidPayload):
            values = [*range(MORE_THAN_A_CHUNK * 2), object()]
            await app.jobs.dispatch_many(map(note.bind, values), connection=conn)
    assert await stored(conn) == 1


async def test_what_is_not_one_connection_is_refused(app, env, note, conn):
    with pytest.raises(InvalidDefinition, match="not a str"):
        await note.options(connection=env.dsn).dispatch()
    with pytest.raises(InvalidDefinition, match="one connection"):
        await app.jobs.dispatch_many([note.options(connection=object()).bind()], connection=conn)


async def test_concurrent_dispatches_share_an_insert_and_each_gets_its_own_job(note, conn):
    jobs = await asyncio.gather(*(note.options(queue=f"q{n % 3}").dispatch(n) for n in range(60)))
    assert [(await job.status()).payload["value"] for job in jobs] == list(range(60))
    assert await conn.fetchval("SELECT count(DISTINCT xmin::text) FROM jobs") <= 2


async def test_a_cancelled_caller_does_not_touch_those_who_share_its_insert(note, conn):
    async with conn.transaction():
        await conn.execute("LOCK jobs")
        callers = [asyncio.create_task(note.dispatch(n)) for n in range(5)]
        await eventually(
            lambda: conn.fetchval("SELECT 1 FROM pg_locks WHERE relation = 'jobs'::regclass AND NOT granted")
        )
        callers[0].cancel()
    jobs = await asyncio.gather(*callers[1:])
    assert [(await job.status()).payload["value"] for job in jobs] == [1, 2, 3, 4]


async def test_a_bad_value_does_not_touch_those_who_share_its_insert(note, conn):
    await conn.execute("ALTER TABLE jobs ADD CHECK (payload NOT LIKE '%poison%')")
    values = [0, "poison", 2, float("nan"), 4]
    answers = await asyncio.gather(*map(note.dispatch, values), return_exceptions=True)
    assert [type(answer) for answer in answers[1::2]] == [asyncpg.CheckViolationError, InvalidPayload]
    assert [(await job.status()).payload["value"] for job in answers[::2]] == [0, 2, 4]
    assert await stored(conn) == 3


async def test_sql_dispatches_text_json_and_jsonb_with_the_handlers_options(app, conn):
    app.job(
        lambda n=0: n, name="echo", queue="sql", priority="high", max_attempts=7, backoff=[1], cost_units=2
    )
    payloads = ["", """, '{"n": 1}'""", ", json_build_object('n', 2)", ", jsonb_build_object('n', 3)"]
    async with app.worker():
        jobs = [app.jobs.get(await conn.fetchval(f"SELECT dispatch('echo'{rest})")) for rest in payloads]
        assert [await job.result(20) for job in jobs] == [0, 1, 2, 3]
    status = await jobs[0].status()
    assert (status.queue, status.priority, status.max_attempts, status.rate_units) == ("sql", "high", 7, 2)


async def test_a_trigger_dispatches(app, note, ran, conn):
    await app.worker().flush()
    await conn.execute("""
        CREATE TABLE orders (value int);
        CREATE FUNCTION placed() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM dispatch('note', to_jsonb(NEW)); RETURN NULL; END $$;
        CREATE TRIGGER placed AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION placed();
        INSERT INTO orders VALUES (1), (2)""")
    await app.worker().flush()
    assert ran == [1, 2]


async def test_sql_refuses_an_unknown_handler_and_what_is_not_json(app, note, conn):
    await app.worker().flush()
    with pytest.raises(asyncpg.UndefinedObjectError, match="nope"):
        await conn.execute("SELECT dispatch('nope')")
    with pytest.raises(asyncpg.InvalidTextRepresentationError):
        await conn.execute("SELECT dispatch('note', '{value')")


@pytest.mark.parametrize("group", ["fixed", "t:{n}"])
async def test_a_malformed_payload_from_sql_is_buried_and_the_rest_go_on(app, conn, group):
    @app.job(concurrency_group=group)
    async def count(n: int, extra=None):
        return n

    alerts = []
    count.on_buried(lambda job: alerts.append(job.id))
    await app.worker().flush()
    extras = ["1e999", "9" * 5000, r'"\ud800"', "[" * 11_000 + "]" * 11_000]
    payloads = [None, "[]", "7", "{}", '{"n": null}', '{"n": 1, "m": 2}']
    payloads += [f'{{"n": 1, "extra": {extra}}}' for extra in extras]
    *bad, good = [
        await conn.fetchval("SELECT dispatch('count', $1::text)", p) for p in [*payloads, '{"n": 1}']
    ]
    await app.worker().flush()
    statuses = [await app.jobs.get(id).status() for id in bad]
    assert [status.status for status in statuses] == ["buried"] * len(bad)
    assert all(status.attempts <= 1 and status.error for status in statuses)
    assert sorted(alerts) == bad
    assert await app.jobs.get(good).result(0) == 1


@pytest.mark.parametrize(("template", "group"), [("t:{tenant}", "t:acme"), ("a}}", "a}")])
async def test_a_job_from_sql_is_held_by_the_group_that_its_template_names(app, conn, template, group):
    app.job(lambda tenant: tenant, name="bill", concurrency_group=template)
    await app.groups.pause(group)
    await app.worker().flush()
    job = app.jobs.get(await conn.fetchval("SELECT dispatch('bill', $1)", json.dumps({"tenant": "acme"})))
    await job.cancel()
    await job.retry()
    assert await app.worker().flush() == 0
    await app.groups.resume(group)
    await app.worker().flush()
    assert (await job.result(0), (await job.status()).concurrency_group) == ("acme", group)


async def test_jobs_that_share_an_insert_keep_their_control_characters(app, note):
    values = ["\x01", {"a\x01b": ["\x01\x01"]}, "", '"}\x01{"value":"']
    jobs = await app.jobs.dispatch_many(map(note.bind, values))
    await app.worker().flush()
    assert [await job.result() for job in jobs] == values


async def test_arguments_that_fit_once_do_not_let_others_through(app):
    @app.job
    async def send(to, *, subject):
        pass

    send.bind("ada", subject="hello")
    for args, kwargs in [(("ada",), {}), (("ada", "hello"), {}), (("ada",), {"to": "bo", "subject": "hi"})]:
        for _ in range(2):
            with pytest.raises(InvalidPayload, match="The arguments of 'send' are wrong"):
                send.bind(*args, **kwargs)
