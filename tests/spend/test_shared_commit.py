"""What handlers store shares statements and commits, and no write holds up the others."""

import asyncio

import pytest

from queuety_async import InvalidPayload, current
from tests.support.waiting import eventually


async def test_the_writes_of_many_handlers_share_commits(app, conn):
    everyone = asyncio.Barrier(50)

    @app.step
    async def ask(state, item):
        await everyone.wait()
        context = current()
        await asyncio.gather(context.charge(3), context.progress(item), context.emit(item))

    await app.workflow("flow").account("acme").for_each("items", ask).dispatch({"items": list(range(50))})
    await app.worker(concurrency=50).flush()
    writes, commits = await conn.fetchrow("""
        SELECT count(*), count(DISTINCT xmin::text) FROM (
            SELECT xmin FROM charges UNION ALL SELECT xmin FROM attachments UNION ALL SELECT xmin FROM chunks
        ) AS written""")
    assert writes == 150
    assert commits <= 5


@pytest.mark.parametrize("uses_transaction", [False, True])
async def test_emit_does_not_wait_for_each_commit_and_all_is_stored_before_the_completion(
    app, conn, uses_transaction
):
    has_emitted = asyncio.Event()

    @app.job
    async def talk():
        if uses_transaction:
            await current().transaction()
        for number in range(500):
            await current().emit(number)
        has_emitted.set()

    job = await talk.dispatch()
    async with app.worker():
        async with conn.transaction():
            await conn.execute("LOCK chunks IN SHARE MODE")
            await asyncio.wait_for(has_emitted.wait(), 20)
            await asyncio.sleep(0.1)
            assert (await job.status()).status == "processing"
        assert [chunk.data async for chunk in job.stream()] == list(range(500))


async def test_a_handler_that_emits_faster_than_the_database_stores_is_held_back(app, conn):
    emitted = []

    @app.job
    async def talk():
        for number in range(30):
            await current().emit("x" * 100_000)
            emitted.append(number)

    job = await talk.dispatch()
    async with conn.transaction():
        await conn.execute("LOCK chunks IN SHARE MODE")
        flushed = asyncio.create_task(app.worker().flush())
        await eventually(lambda: len(emitted) >= 10)
        await asyncio.sleep(0.1)
        assert len(emitted) == 10
    await flushed
    assert len([chunk async for chunk in job.stream()]) == 30


async def test_an_amount_that_overflows_a_meter_fails_alone(app):
    everyone, refused = asyncio.Barrier(8), []

    @app.job(account="{account}")
    async def ask(account: str, amount: int):
        charge = await current().charge(1)
        await current().charge(1)
        for store in (current().charge, charge.settle):
            await everyone.wait()
            try:
                await store(amount)
            except InvalidPayload as error:
                refused.append((account, str(error)))

    await app.jobs.dispatch_many([ask.bind("huge", 2**63 - 1), *(ask.bind("small", 10) for _ in range(7))])
    await app.worker().flush()
    assert [account for account, _ in refused] == ["huge", "huge"]
    assert all("total spend" in error for _, error in refused)
    assert (await app.accounts.balance("small")).spent == 7 * 21


async def test_a_meter_that_somebody_holds_stops_no_other_charge(app, conn):
    has_charged, is_locked = asyncio.Event(), asyncio.Event()

    @app.job(account="held")
    async def held():
        charge = await current().charge(10)
        has_charged.set()
        await is_locked.wait()
        await asyncio.gather(charge.settle(1), current().charge(2))

    @app.job(account="free")
    async def free():
        await (await current().charge(10)).settle(4)

    async with app.worker():
        job = await held.dispatch()
        await has_charged.wait()
        async with conn.transaction():
            await conn.execute("UPDATE meters SET spend = spend")
            is_locked.set()
            await (await free.dispatch()).result(timeout=20)
        await job.result(timeout=20)
    assert [each.spent for each in await app.accounts.list()] == [4, 3]


async def test_a_large_checkpoint_is_read_back_whole(app):
    @app.job
    async def twice() -> int:
        await current().checkpoint("big", lambda: "x" * 100_000)
        return len(await current().checkpoint("big", lambda: ""))

    job = await twice.dispatch()
    await app.worker().flush()
    assert await job.result(timeout=0) == 100_000
