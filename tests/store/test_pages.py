"""What is read in pages is bounded in bytes, and open streams share a query."""

import asyncio
from contextlib import aclosing

import pytest

from queuety_async import current
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.paging import PAGE_BYTES
from tests.support.waiting import eventually

MEGABYTE = "x" * 2**20
COUNT = 14


@pytest.fixture
def replies(monkeypatch):
    """Each statement that the app has sent, with the size of the text in its reply."""
    seen = []
    fetch = SchemaConnection.fetch

    async def measured(self, sql, *args, **options):
        rows = await fetch(self, sql, *args, **options)
        seen.append((sql, sum(len(value) for row in rows for value in row if isinstance(value, str))))
        return rows

    monkeypatch.setattr(SchemaConnection, "fetch", measured)
    return seen


def assert_in_pages(replies):
    assert len(MEGABYTE) < max(size for _, size in replies) < PAGE_BYTES + 2 * len(MEGABYTE)


async def test_large_chunks_and_artifacts_come_in_pages(app, replies):
    @app.job
    async def talk() -> None:
        for number in range(COUNT):
            await current().emit([number, MEGABYTE])
            await current().put_artifact(f"part {number}", MEGABYTE)

    job = await talk.dispatch()
    await app.worker().flush()

    assert [chunk.data async for chunk in job.stream()] == [[number, MEGABYTE] for number in range(COUNT)]
    assert await job.artifacts() == {f"part {number}": MEGABYTE for number in range(COUNT)}
    assert_in_pages(replies)


async def test_the_large_results_of_many_waiters_come_in_pages(app, replies):
    @app.job
    async def large(number: int) -> str:
        return f"{number}{MEGABYTE}"

    @app.step
    async def grow(state):
        return {"text": MEGABYTE}

    flow = app.workflow("flow").then(grow)
    jobs = [await large.dispatch(number) for number in range(COUNT)]
    runs = [await flow.dispatch({"number": number}) for number in range(COUNT)]
    await app.worker().flush()
    replies.clear()

    results = await asyncio.gather(*(each.result(20) for each in (*jobs, *runs)))

    assert results[:COUNT] == [f"{number}{MEGABYTE}" for number in range(COUNT)]
    assert results[COUNT:] == [{"number": number, "text": MEGABYTE} for number in range(COUNT)]
    assert_in_pages(replies)


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.slow)])
async def test_silent_streams_share_one_query_that_finds_what_no_notification_told(
    app, replies, monkeypatch, count
):
    monkeypatch.setattr("queuety_async.store.listener.Listener._tell", lambda *_: None)
    monkeypatch.setattr("queuety_async.store.waiters.POLL", 0.1)

    @app.job
    async def talk() -> None:
        await current().emit("hello")
        await asyncio.Event().wait()

    def sent(name):
        return sum(name in sql for sql, _ in replies)

    jobs = await app.jobs.dispatch_many([talk.bind()] * count)
    readers = [asyncio.ensure_future(anext(job.stream(), "ended")) for job in jobs]
    await eventually(lambda: sent("read_chunks") == count, 60)
    polls = sent("find_changed_streams")
    await eventually(lambda: sent("find_changed_streams") >= polls + 3)
    assert sent("read_chunks") == count

    await jobs[-1].cancel()
    async with app.worker(concurrency=1, max_jobs=1, drain_timeout=0):
        assert (await asyncio.wait_for(readers[0], 20)).data == "hello"
    assert await asyncio.wait_for(readers[-1], 20) == "ended"
    assert sent("read_chunks") == count + 2
    for reader in readers:
        reader.cancel()
    await asyncio.wait(readers)


async def test_a_job_and_a_run_with_one_id_keep_their_chunks_apart(app, conn):
    @app.job
    async def lone() -> None:
        await current().emit("job")

    @app.step
    async def step(state):
        await current().emit("run")

    job, run = await lone.dispatch(), await app.workflow("flow").then(step).dispatch()
    await app.worker().flush()
    await conn.execute("UPDATE finished_jobs SET id = id + 1000000 WHERE run_id IS NOT NULL")
    await conn.execute("UPDATE finished_jobs SET id = $1 WHERE id = $2", run.id, job.id)
    await conn.execute("UPDATE chunks SET stream_id = $1, job_id = $1 WHERE run_id IS NULL", run.id)

    async def data(stream):
        async with aclosing(stream):
            return [chunk.data async for chunk in stream]

    assert await data(app.jobs.get(run.id).stream()) == ["job"]
    assert await data(run.stream(descendants=True)) == ["run"]
    assert await app.jobs.purge(status="completed") == 1
    assert await data(run.stream()) == ["run"]
