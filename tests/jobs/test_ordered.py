"""Jobs with one `ordered_by` key run one at a time, in the order of their dispatch."""

import asyncio
import json

import asyncpg
import pytest

from queuety_async import Abort, Debounce, InvalidDefinition, InvalidPayload, current
from tests.support.waiting import eventually


async def test_order_holds_through_retries_priorities_and_handlers(app, ran):
    async def record(key: str, n: int):
        ran.append((key, n))
        await asyncio.sleep(0.002)
        ran.append((key, n))
        if n % 2 and current().attempt == 1:
            raise ValueError("once")

    first, second = (app.job(record, name=name, ordered_by="k:{key}", backoff=[0.005]) for name in "ab")
    calls = [
        (first if n % 3 else second).options(priority="urgent" if n > 3 else "low").bind(key, n)
        for n in range(6)
        for key in "xyz"
    ]
    async with app.worker(), app.worker():
        for job in await app.jobs.dispatch_many(calls):
            await job.result(10)
    for key in "xyz":
        assert [n for each, n in ran if each == key] == [
            n for n in range(6) for _ in range(4 if n % 2 else 2)
        ]


async def test_a_deep_backlog_delays_no_other_key_and_leaves_nothing_behind(app, conn, note, ran):
    await app.jobs.dispatch_many(note.options(ordered_by="deep").bind(n) for n in range(50))
    await note.options(ordered_by="other").dispatch("other")
    assert await app.worker(concurrency=1).flush() == 51
    assert ran.index("other") <= 1
    assert [n for n in ran if n != "other"] == list(range(50))
    assert await conn.fetchval("SELECT (SELECT count(*) FROM order_keys) + count(*) FROM keys_to_pass") == 0


@pytest.mark.parametrize("cure", ["retry", "cancel", "purge"])
async def test_a_buried_job_holds_its_key_and_those_behind_it_say_so(app, ran, cure):
    is_broken = True

    @app.job(ordered_by="k")
    async def work(n: int):
        if n == 0 and is_broken:
            raise Abort("broken")
        ran.append(n)

    buried, _, last = await app.jobs.dispatch_many(work.bind(n) for n in range(3))
    assert str(await last.explain()) == f"job {buried.id} is ahead of it with the key k"
    assert await app.worker().flush() == 1
    why = await last.explain()
    assert why.reason == "behind_buried"
    assert str(why) == f"job {buried.id} holds the key k and is buried; retry or cancel that job"

    is_broken = False
    await (app.jobs.purge(status="buried") if cure == "purge" else getattr(buried, cure)())
    await app.worker().flush()
    assert ran == ([0, 1, 2] if cure == "retry" else [1, 2])


async def test_a_cancelled_job_holds_its_key_until_its_handler_has_stopped(app, ran):
    may_stop = asyncio.Event()

    @app.job(ordered_by="k")
    async def work(n: int):
        ran.append(n)
        if n == 0:
            try:
                await asyncio.Event().wait()
            finally:
                ran.append("stopping")
                await may_stop.wait()

    running, skipped, last = await app.jobs.dispatch_many(work.bind(n) for n in range(3))
    async with app.worker():
        await eventually(lambda: ran)
        await skipped.cancel()
        await running.cancel()
        await eventually(lambda: "stopping" in ran)
        assert (await last.explain()).reason == "ordered"
        may_stop.set()
        await last.result(10)
    assert ran == [0, "stopping", 2]


async def test_a_delayed_job_keeps_its_place(app, env, note, ran):
    await note.options(ordered_by="k", delay=600).dispatch("delayed")
    await note.options(ordered_by="k").dispatch("behind")
    assert await app.worker().flush() == 0
    await env.advance(600)
    await app.worker().flush()
    assert ran == ["delayed", "behind"]


async def test_an_open_transaction_holds_up_no_key(app, conn, note, ran):
    ordered = note.options(ordered_by="k")
    async with app.worker():
        async with conn.transaction():
            late = await ordered.options(connection=conn).dispatch("late")
            await (await ordered.dispatch("committed")).result(10)
        await late.result(10)
    assert ran == ["committed", "late"]


async def test_a_completion_in_the_handlers_transaction_passes_the_key_on(app, ran):
    @app.job(ordered_by="k")
    async def work(n: int):
        await current().transaction()
        ran.append(n)

    await app.jobs.dispatch_many(work.bind(n) for n in range(3))
    await app.worker().flush()
    assert ran == [0, 1, 2]


async def test_dispatches_from_sql_and_by_name_share_the_key(app, open_app, conn, ran):
    @app.job(ordered_by="{{{order.customer}}}:{region}", concurrency_group="tenant:{n}")
    async def work(order: dict, n: int, region: str = "eu"):
        ran.append(n)
        await asyncio.sleep(0.01 * (3 - n))
        ran.append(n)

    await app.worker().flush()
    await conn.execute("SELECT dispatch('work', $1::text)", json.dumps({"order": {"customer": 7}, "n": 0}))
    await (await open_app()).jobs.dispatch("work", {"order": {"customer": 7}, "n": 1})
    await work.dispatch({"customer": "7"}, 2, "eu")
    await app.worker().flush()
    assert ran == [0, 0, 1, 1, 2, 2]
    with pytest.raises(asyncpg.InvalidParameterValueError, match=r"order\.customer"):
        await conn.execute("""SELECT dispatch('work', '{"order": {}, "n": 0}')""")
    with pytest.raises(InvalidPayload, match=r"order\.customer"):
        await work.dispatch({}, 0)


async def test_the_calls_of_a_durable_function_keep_their_order_and_a_failed_one_frees_its_key(app, ran):
    @app.job(ordered_by="k", max_attempts=2, backoff=[0])
    async def work(n: int) -> None:
        ran.append(n)
        if n == 1:
            raise ValueError("always")

    @app.durable
    async def body() -> None:
        await asyncio.gather(*(work(n) for n in range(3)), return_exceptions=True)

    run = await body.dispatch()
    await app.worker().flush()
    await run.result(1)
    assert ran == [0, 1, 1, 2]


def test_what_makes_no_sense_is_refused_by_name(app):
    def work(state): ...

    for declare, names in [
        (lambda: app.step(work, ordered_by="k"), "ordered_by"),
        (lambda: app.step(work, debounce=Debounce(1)), "debounce"),
        (lambda: app.job(work, ordered_by="k", debounce=Debounce(1)), "debounce.*ordered_by"),
        (lambda: app.job(work, ordered_by="{nobody}"), "nobody"),
        (lambda: app.job(work, ordered_by=7), "ordered_by"),
        (lambda: app.batch(size=2, ordered_by="k")(work), "ordered_by"),
    ]:
        with pytest.raises(InvalidDefinition, match=names):
            declare()


async def test_it_works_with_budgets_unique_after_and_schedules(app, env, ran):
    await app.groups.set_budget("model", 1)

    @app.job(ordered_by="{key}", uses={"model": 1})
    async def work(key: str, name: str):
        ran.append(name)

    gate = await work.options(delay=5).dispatch("other", "gate")
    await app.jobs.dispatch_many(
        [
            work.options(after=gate).bind("k", "after"),
            work.options(unique="u").bind("k", "unique"),
            work.options(unique="u").bind("k", "twin"),
            work.options(unique="v").bind("free", "free"),
            work.bind("k", "plain"),
        ]
    )
    await app.schedules.set("tick", work.bind("k", "tick"), every=4)
    await env.advance(4)
    await app.worker().flush()
    assert ran == ["free"]
    await env.advance(1)
    await app.worker().flush()
    assert ran == ["free", "gate", "after", "unique", "plain", "tick"]
