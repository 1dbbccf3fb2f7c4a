"""Batches whose unique or idempotency keys meet those of another transaction."""

import asyncio

import pytest

from tests.support.waiting import holds_someone_up


async def test_unique_jobs_run_in_the_order_in_which_they_were_given(app, note, ran):
    await app.jobs.dispatch_many(note.options(unique=n % 3 > 0).bind(n) for n in range(30))
    await app.worker(concurrency=1).flush()
    assert ran == list(range(30))


@pytest.mark.parametrize("chunk", [20, 5000])
async def test_mixed_batches_with_the_same_keys_in_any_order_agree(app, note, monkeypatch, chunk):
    monkeypatch.setattr("queuety_async.jobs.dispatch.BATCH_ITEMS", chunk)
    calls = [note.options(unique=n % 2 == 0).bind(n) for n in range(200)]
    await asyncio.gather(app.jobs.list(), app.jobs.list())
    up, down = await asyncio.gather(app.jobs.dispatch_many(calls), app.jobs.dispatch_many(calls[::-1]))
    assert up[::2] == down[::-1][::2]
    assert len({*up, *down}) == 300


async def test_batches_of_runs_with_the_same_keys_in_any_order_agree(app, monkeypatch):
    monkeypatch.setattr("queuety_async.jobs.dispatch.BATCH_ITEMS", 20)
    flow = app.workflow("flow").wait_for_signal("go")
    calls = [flow.idempotency_key(str(n)).bind({}) for n in range(200)]
    await asyncio.gather(flow.dispatch({}), app.jobs.list(), app.jobs.list())
    up, down = await asyncio.gather(*map(app.workflows.dispatch_many, (calls, calls[::-1])))
    assert up == down[::-1]


async def test_a_batch_that_deadlocks_with_a_callers_transaction_tries_again(app, note, conn):
    await conn.execute("SET deadlock_timeout = '1min'")
    async with conn.transaction():
        b = await note.options(unique="b", connection=conn).dispatch()
        batch = asyncio.create_task(app.jobs.dispatch_many(note.options(unique=key).bind() for key in "ab"))
        await holds_someone_up(conn)
        a = await note.options(unique="a", connection=conn).dispatch()
    assert await batch == [a, b]
