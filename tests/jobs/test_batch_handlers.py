"""`@app.batch`: each item is a job, and the handler gets many at once."""

import asyncio
from dataclasses import dataclass

import pytest

from queuety_async import Abort, InvalidDefinition, JobFailed, Rate, RetryLater, current
from tests.support.waiting import eventually


@dataclass
class Vector:
    length: int


@pytest.fixture
def embed(app, ran):
    @app.batch(size=3, wait=60, backoff=[0])
    async def embed(texts: list[str]) -> list[Vector | Exception]:
        ran.append(texts)
        if "poison" in texts:
            raise Abort("poisoned")
        return [ValueError("bad text") if text == "bad" else Vector(len(text)) for text in texts]

    return embed


async def test_full_batches_start_at_once_and_the_rest_after_the_wait(app, env, embed, ran):
    jobs = await app.jobs.dispatch_many(embed.bind("x" * n) for n in range(7))
    assert await app.worker(concurrency=1).flush() == 6
    why = await jobs[-1].explain()
    assert why.reason == "batch" and str(why).startswith("its batch has 1 of 3 items")
    await env.advance(60)
    await app.worker().flush()
    assert [len(batch) for batch in ran] == [3, 3, 1]
    assert [await job.result() for job in jobs] == [Vector(n) for n in range(7)]


async def test_a_running_worker_wakes_when_a_batch_fills_or_its_wait_ends(app, embed, ran, monkeypatch):
    monkeypatch.setattr("queuety_async.worker.claiming.claim_planner.POLL", 3600)

    @app.batch(size=10, wait=0.05)
    def brief(items: list[int]) -> None: ...

    await app.jobs.dispatch_many(embed.options(concurrency_group=f"g{n}").bind("first") for n in range(40))
    async with app.worker():
        assert await (await brief.dispatch(1)).result(10) is None
        await embed.options(concurrency_group="g20").dispatch("second")
        await (await embed.options(concurrency_group="g20").dispatch("third")).result(10)
    assert ran == [["first", "second", "third"]]


async def test_a_batch_is_admitted_once(app, conn, ran):
    may_end = asyncio.Event()

    @app.batch(size=5, uses={"api": 1}, rate_limit=Rate(3, per=600))
    async def call(items: list[int]) -> None:
        ran.append(items)
        await may_end.wait()

    await app.groups.set_budget("api", 2)
    jobs = await app.jobs.dispatch_many(call.bind(n) for n in range(20))
    async with app.worker(system_memory_awareness=False):
        await eventually(lambda: len(ran) == 2)
        assert str(await jobs[10].explain()) == "group api has 2 of 2 units in use; this job needs 1"
        assert (await jobs[9].status()).status == "processing"
        may_end.set()
        await jobs[14].result(10)
        assert (await jobs[15].explain()).reason == "handler_rate"
    assert ran == [list(range(first, first + 5)) for first in (0, 5, 10)]


async def test_a_batch_never_mixes_accounts_groups_or_trees(app, ran):
    @app.batch(size=10)
    async def call(items: list[str]) -> None:
        ran.append((current().account, items))
        await current().charge(len(items))

    @app.step
    async def start(state):
        await app.jobs.dispatch_many([call.bind(state["name"])] * 2)

    await app.queues.pause("default")
    for _ in range(2):
        for account in "ab":
            with app.acting_for(account):
                await call.dispatch(account)
        await call.options(concurrency_group="g").dispatch("g")
    runs = [await app.workflow("w").then(start, queue="runs").dispatch({"name": name}) for name in "xy"]
    await app.worker().flush()
    await app.queues.resume("default")
    await app.worker().flush()
    assert sorted(ran, key=lambda batch: batch[1]) == [
        (name if name in "ab" else None, [name] * 2) for name in "abgxy"
    ]
    assert [(await run.status()).budget.spend for run in runs] == [2, 2]


async def test_a_returned_exception_fails_one_item(app, embed, ran):
    good, bad, other = await app.jobs.dispatch_many(embed.bind(text) for text in ("good", "bad", "other"))
    await app.worker().flush()
    assert ran == [["good", "bad", "other"], ["bad"], ["bad"]]
    assert (await good.result(), await other.result()) == (Vector(4), Vector(5))
    with pytest.raises(JobFailed, match="bad text"):
        await bad.result()


async def test_a_raised_exception_spends_an_attempt_of_each_and_they_retry_singly(app, embed, ran):
    jobs = await app.jobs.dispatch_many(embed.bind(text) for text in ("a", "poison", "b"))
    await app.worker().flush()
    assert sorted(ran[1:]) == [["a"], ["b"], ["poison"]]
    statuses = [await job.status() for job in jobs]
    assert [(job.status, job.attempts) for job in statuses] == [
        ("completed", 2),
        ("buried", 2),
        ("completed", 2),
    ]


async def test_retry_later_keeps_the_batch_together(app, env, ran):
    @app.batch(size=3)
    async def call(items: list[int]) -> None:
        ran.append(items)
        if len(ran) == 1:
            raise RetryLater(60)

    await app.jobs.dispatch_many(call.bind(n) for n in range(3))
    await app.worker().flush()
    await env.advance(60)
    await app.worker().flush()
    assert ran == [[0, 1, 2]] * 2


async def test_items_by_name_and_from_sql_join_in_and_one_that_does_not_fit_fails_alone(
    app, open_app, conn, embed, ran
):
    await app.worker().flush()
    await (await open_app()).jobs.dispatch("embed", {"texts": "named"})
    unfit = await conn.fetchval("""SELECT dispatch('embed', '{"texts": 7}')""")
    await conn.execute("""SELECT dispatch('embed', '{"texts": "sql"}')""")
    await app.worker().flush()
    assert ran == [["named", "sql"]]
    assert (await app.jobs.get(unfit).status()).status == "buried"


async def test_a_wrong_number_of_results_fails_the_batch(app):
    @app.batch(size=2, max_attempts=1)
    async def call(items: list[int]) -> list[int]:
        return [1]

    jobs = await app.jobs.dispatch_many(call.bind(n) for n in range(2))
    await app.worker().flush()
    for job in jobs:
        with pytest.raises(JobFailed, match="got 2 items, but returned 1"):
            await job.result()


async def test_cancelling_one_item_spares_the_others_and_cancelling_all_stops_the_handler(app, ran):
    may_end = asyncio.Event()

    @app.batch(size=2)
    async def call(items: list[int]) -> list[int]:
        context = current()
        ran.append(context)
        try:
            await may_end.wait()
        except asyncio.CancelledError:
            ran.append("stopped")
            raise
        await context.charge(1)
        return items

    jobs = await app.jobs.dispatch_many(call.bind(n) for n in range(4))
    async with app.worker(system_memory_awareness=False):
        await eventually(lambda: len(ran) == 2)
        for job in (jobs[0], *jobs[2:]):
            await job.cancel()
        await eventually(lambda: "stopped" in ran)
        may_end.set()
        assert await jobs[1].result(10) == 1
    assert [(await job.status()).status for job in jobs] == [
        "cancelled",
        "completed",
        "cancelled",
        "cancelled",
    ]
    assert (await jobs[1].status()).attempts == 1


async def test_all_items_complete_in_the_handlers_transaction(app, env, conn):
    await conn.execute("CREATE TABLE effects (n integer)")

    @app.batch(size=3, backoff=[0])
    async def store(items: list[int]) -> None:
        connection = await current().transaction()
        await connection.execute(f'INSERT INTO "{env.schema}".effects SELECT unnest($1::integer[])', items)
        if 4 in items and len(items) > 1:
            raise ValueError("rolled back")

    await app.jobs.dispatch_many(store.bind(n) for n in range(6))
    await app.worker().flush()
    assert await conn.fetchval("SELECT array_agg(n ORDER BY n) FROM effects") == list(range(6))
    assert len(await app.jobs.list(status="completed")) == 6


async def test_a_stopping_worker_releases_the_whole_batch(app, ran):
    @app.batch(size=3)
    async def call(items: list[int]) -> None:
        ran.append(items)
        if len(ran) == 1:
            await asyncio.Event().wait()

    await app.jobs.dispatch_many(call.bind(n) for n in range(3))
    async with app.worker(drain_timeout=0):
        await eventually(lambda: ran)
    await app.worker().flush()
    assert ran == [[0, 1, 2]] * 2


async def test_calling_it_runs_the_function(embed):
    assert await embed(["ab"]) == [Vector(2)]


async def test_what_makes_no_sense_is_refused_by_name(app, embed):
    def one(items: list[int]): ...
    def two(items: list[int], other: int): ...
    def single(item: int): ...

    for declare, problem in [
        (lambda: app.batch()(one), "size"),
        (lambda: app.batch(one), "size"),
        (lambda: app.batch(size=0)(one), "size"),
        (lambda: app.batch(size=2, wait=-1)(one), "wait"),
        (lambda: app.batch(size=2)(two), "one parameter"),
        (lambda: app.batch(size=2)(single).bind("x"), "a list"),
        (lambda: app.batch(size=2, uses={"tokens": "{items}"})(one), "admitted once"),
        (lambda: embed.options(cost_units="{texts}"), "admitted once"),
        (lambda: embed.options(ordered_by="k"), "ordered_by"),
    ]:
        with pytest.raises(InvalidDefinition, match=problem):
            declare()


async def test_the_calls_of_a_durable_function_share_batches(app, ran):
    @app.batch(size=3, max_attempts=1)
    async def double(items: list[int]) -> list[int | Exception]:
        ran.append(items)
        if 4 in items:
            await current().transaction()
        return [ValueError("two") if item == 2 else item * 2 for item in items]

    @app.durable
    async def body() -> list[int | str]:
        results = await asyncio.gather(*(double(n) for n in range(6)), return_exceptions=True)
        return [type(each).__name__ if isinstance(each, Exception) else each for each in results] + [
            await double(6)
        ]

    run = await body.dispatch()
    await app.worker().flush()
    assert await run.result(1) == [0, 2, "JobFailed", 6, 8, 10, 12]
    assert ran == [[0, 1, 2], [3, 4, 5], [6]]


async def test_a_timeout_fails_every_item_and_each_gets_its_hook(app, ran):
    @app.batch(size=2, timeout=0.05, max_attempts=1)
    async def hang(numbers: list[int]) -> None:
        await asyncio.Event().wait()

    @hang.on_buried
    async def hook(status):
        ran.append(status.payload["numbers"])

    await app.jobs.dispatch_many(map(hang.bind, range(2)))
    await app.worker().flush()
    assert sorted(ran) == [0, 1]


async def test_a_permit_in_a_batch_is_charged_to_its_account(app):
    await app.groups.set_budget("tokens", 100)

    @app.batch(size=3, account="tenant:{rows.tenant}")
    async def count(rows: list[dict]) -> None:
        async with app.permit(uses={"tokens": len(rows)}, spend=100) as permit:
            permit.settle(spend=len(rows))

    await app.jobs.dispatch_many(count.bind({"tenant": tenant}) for tenant in "abaab")
    await app.worker().flush()
    assert [(await app.accounts.balance(f"tenant:{name}")).spent for name in "ab"] == [3, 2]
