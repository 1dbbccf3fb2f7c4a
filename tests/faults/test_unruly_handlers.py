"""Handlers that raise odd things, won't stop, hog the pool, or are missing."""

import asyncio
from contextlib import suppress

import pytest

from queuety_async import State, current
from tests.support.waiting import eventually, reaches
from tests.support.workers import worker_processes


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")

    __repr__ = __str__


ERRORS = {
    "cancelled": (asyncio.CancelledError, "CancelledError"),
    "exit": (lambda: SystemExit(3), "SystemExit: 3"),
    "interrupt": (KeyboardInterrupt, "KeyboardInterrupt"),
    "stop iteration": (StopIteration, "StopIteration"),
    "group": (lambda: BaseExceptionGroup("two", [KeyError("a"), SystemExit(4)]), "KeyError: 'a'"),
    "huge": (lambda: ValueError("begins " + "x" * 5_000_000), "ValueError: begins x"),
    "nul": (lambda: ValueError("a\0b"), r"a\x00b"),
    "surrogate": (lambda: ValueError("a\ud800b"), r"a\ud800b"),
    "unprintable": (Unprintable, "Unprintable"),
}


@pytest.mark.parametrize("kind", ["async", "thread", "step"])
async def test_whatever_a_handler_raises_fails_only_that_attempt(app, kind):
    may_end = asyncio.Event()

    @app.job
    async def neighbour() -> str:
        await may_end.wait()
        return "unharmed"

    @app.job(max_attempts=1)
    async def in_task(name: str) -> None:
        raise ERRORS[name][0]()

    @app.job(max_attempts=1)
    def in_thread(name: str) -> None:
        raise ERRORS[name][0]()

    @app.step(max_attempts=1)
    async def in_step(state: State) -> None:
        raise ERRORS[state["name"]][0]()

    dispatch, ending = {
        "async": (in_task.dispatch, "buried"),
        "thread": (in_thread.dispatch, "buried"),
        "step": (lambda name: app.workflow("raises").then(in_step).dispatch({"name": name}), "failed"),
    }[kind]
    beside = await neighbour.dispatch()
    async with app.worker(drain_timeout=0):
        for name, (_, text) in ERRORS.items():
            error = (await reaches(await dispatch(name), ending)).error
            assert text in error
            assert len(error) < 5000
        may_end.set()
        assert await beside.result(timeout=20) == "unharmed"


async def test_an_exit_in_a_handlers_subtask_does_not_end_the_worker(env, app):
    source = """
    import sys

    async def leave():
        sys.exit(3)

    @app.job(max_attempts=1)
    async def exits() -> None:
        await asyncio.gather(leave())
    """
    async with worker_processes(env.dsn, env.schema, source=source) as workers:
        worker = await workers.start()
        await eventually(lambda: app.db.fetch("SELECT FROM queuety.workers"))
        assert "SystemExit" in (await reaches(await app.jobs.dispatch("exits", {}), "buried")).error
        assert await worker.terminate() == 0


async def test_a_handler_that_swallows_its_cancellation_keeps_its_units_and_is_named(app, caplog):
    may_end, started = asyncio.Event(), []

    @app.job(concurrency_group="one", concurrency_limit=1)
    async def stubborn() -> None:
        started.append(current().job_id)
        while not may_end.is_set():
            with suppress(asyncio.CancelledError):
                await may_end.wait()

    first, second = await stubborn.dispatch(), await stubborn.dispatch()
    async with app.worker():
        try:
            await eventually(lambda: started)
            await first.cancel()
            await eventually(lambda: "('stubborn') was told to stop" in caplog.text)
            assert started == [first.id]
        finally:
            may_end.set()
        await second.result(timeout=20)
    assert (await first.status()).status == "cancelled"


async def test_claims_settles_and_the_lease_go_on_when_handlers_hold_the_whole_pool(app, open_app, conn):
    busy, may_end = await open_app(pool_size=2), asyncio.Event()

    @busy.job
    async def hog() -> None:
        async with busy.db.session.pool.acquire():
            await may_end.wait()

    @busy.job
    async def light() -> str:
        await current().charge(1)
        return "through"

    hogs = await busy.jobs.dispatch_many(hog.bind() for _ in range(5))
    async with busy.worker(lease=2):
        try:
            pool = busy.db.session.pool
            await eventually(lambda: (pool.get_size(), pool.get_idle_size()) == (2, 0))
            lease = await conn.fetchval("SELECT lease_until FROM workers")
            assert await (await app.jobs.dispatch("light", {})).result(timeout=20) == "through"
            await eventually(lambda: conn.fetchval("SELECT lease_until > $1 FROM workers", lease))
        finally:
            may_end.set()
        await asyncio.gather(*(job.result(timeout=20) for job in hogs))


async def test_more_transactions_than_connections_all_get_their_turn(open_app):
    app = await open_app(pool_size=2)

    @app.job
    async def write() -> None:
        await current().transaction()
        await current().charge(1)
        await app.jobs.get(current().job_id).status()

    jobs = await app.jobs.dispatch_many(write.bind() for _ in range(20))
    await app.worker().flush()
    assert {(await job.status()).status for job in jobs} == {"completed"}


async def test_a_job_waits_for_a_worker_that_has_its_handler_and_blocks_nobody(open_app):
    old, new = await open_app(), await open_app()
    in_line = {"concurrency_group": "one", "concurrency_limit": 1}

    @new.job(**in_line)
    async def novel() -> str:
        return "new"

    @old.job(**in_line)
    async def familiar() -> str:
        return "old"

    [waiting, *_] = await new.jobs.dispatch_many(novel.bind() for _ in range(3))
    async with old.worker():
        assert await (await familiar.dispatch()).result(timeout=20) == "old"
        status = await waiting.status()
        assert (status.status, status.attempts) == ("pending", 0)
        assert "novel" in str(await waiting.explain())
    await new.worker().flush()
    assert await waiting.result(timeout=0) == "new"
