import asyncio
import sys
import threading
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from queuety_async import Abort, InvalidDefinition, JobFailed, JobStatus, RetryLater, current
from queuety_async.jobs.backoff import delay_after
from tests.support.waiting import eventually, reaches


def raising(app, error, **options):
    async def fail():
        raise error

    return app.job(fail, **options)


@pytest.mark.parametrize(
    ("backoff", "waits"),
    [("linear", [10, 20, 30]), ("fixed", [10, 10, 10]), ([60, timedelta(hours=1)], [60, 3600, 3600])],
)
async def test_a_failing_job_backs_off_until_it_is_buried(app, env, backoff, waits):
    job = await raising(app, KeyError("sku"), backoff=backoff, max_attempts=4).dispatch()
    for attempt, wait in enumerate(waits, 1):
        before = await env.now()
        assert await app.worker().flush() == 1
        status = await job.status()
        assert (status.status, status.attempts, status.error) == ("scheduled", attempt, "KeyError: 'sku'")
        assert before <= status.run_at - timedelta(seconds=wait) <= await env.now()
        await env.advance(wait)
    await app.worker().flush()
    status = await job.status()
    assert (status.status, status.attempts) == ("buried", 4)
    assert "raise error" in status.traceback
    with pytest.raises(JobFailed, match="buried: KeyError: 'sku'"):
        await job.result()


async def test_a_traceback_begins_at_the_handler(app):
    job = await raising(app, KeyError("sku"), max_attempts=1).dispatch()
    await app.worker().flush()
    assert (await job.status()).traceback.splitlines()[1].startswith(f'  File "{__file__}"')


async def test_outcomes_that_are_stored_together_each_keep_their_own_fate(app, env):
    has_cancelled = asyncio.Event()

    @app.job(backoff=[100], memory_mb=1)
    async def end(how: str) -> None:
        if how == "cancelled":
            try:
                await app.jobs.get(current().job_id).cancel()
            finally:
                has_cancelled.set()
        await has_cancelled.wait()
        raise RetryLater(500) if how == "later" else KeyError(how)

    jobs = await app.jobs.dispatch_many(map(end.bind, ["first", "cancelled", "later", "last"]))
    before = await env.now()
    await app.worker().flush()
    first, cancelled, later, last = [await job.status() for job in jobs]
    assert (first.status, first.attempts, first.error) == ("scheduled", 1, "KeyError: 'first'")
    assert (last.status, last.attempts, last.error) == ("scheduled", 1, "KeyError: 'last'")
    assert (later.status, later.attempts, later.error) == ("scheduled", 0, None)
    assert last.run_at < before + timedelta(seconds=500) <= later.run_at
    assert cancelled.status == "cancelled"


@given(st.integers(1, 2**31))
def test_the_default_backoff_doubles_with_jitter_up_to_an_hour(attempt):
    longest = min(2 ** min(attempt, 20), 3600)
    delays = {delay_after(attempt, "exponential") for _ in range(5)}
    assert len(delays) > 1
    assert all(longest / 2 < delay <= longest for delay in delays)


async def test_a_job_that_succeeds_on_a_later_attempt_shows_no_error(app, env):
    @app.job
    async def flaky():
        return 1 / (current().attempt - 1)

    job = await flaky.dispatch()
    await app.worker().flush()
    await env.advance(2)
    await app.worker().flush()
    status = await job.status()
    assert (status.status, status.attempts, status.result, status.error) == ("completed", 2, 1, None)


@pytest.mark.parametrize("error", [Abort("no customer"), ExceptionGroup("tasks", [Abort("no customer")])])
async def test_abort_buries_with_no_retry(app, error):
    job = await raising(app, error).dispatch()
    await app.worker().flush()
    status = await job.status()
    assert (status.status, status.attempts, status.error) == ("buried", 1, "Abort: no customer")


async def test_retry_later_spends_no_attempt(app, env, ran):
    @app.job(max_attempts=1)
    async def patient():
        ran.append(current().attempt)
        if len(ran) < 3:
            raise RetryLater(timedelta(minutes=5))

    job = await patient.dispatch()
    for _ in range(3):
        assert await app.worker().flush() == 1
        await env.advance(300)
    assert (ran, (await job.status()).status) == ([1, 1, 1], "completed")


@pytest.mark.parametrize(("pause", "spared"), [("group", ["same queue"]), ("queue", ["same group"])])
async def test_retry_later_can_hold_its_group_or_queue(app, env, note, ran, pause, spared):
    limited = await raising(app, RetryLater(300, pause=pause), concurrency_group="api").dispatch()
    await app.worker().flush()
    await limited.cancel()
    await note.options(concurrency_group="api", queue="other").dispatch("same group")
    await note.dispatch("same queue")
    await app.worker().flush()
    assert ran == spared
    await env.advance(300)
    assert await app.worker().flush() == 1


async def test_a_wrong_retry_later_is_a_failure_that_says_so(app):
    jobs = [
        await raising(app, RetryLater(-1), name="negative").dispatch(),
        await raising(app, RetryLater(1, pause="group"), name="groupless").dispatch(),
    ]
    await app.worker().flush()
    assert ["RetryLater" in (await job.status()).error for job in jobs] == [True, True]
    with pytest.raises(InvalidDefinition, match="pause"):
        RetryLater(1, pause="world")


async def test_whatever_a_handler_raises_fails_only_its_job(app, note):
    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    errors = [asyncio.CancelledError(), SystemExit(1), Unprintable(), ValueError("\0\ud800" + "x" * 10**6)]
    jobs = [await raising(app, e, name=f"fail{n}", max_attempts=1).dispatch() for n, e in enumerate(errors)]
    jobs.append(await app.job(lambda: sys.exit(1), name="exit", max_attempts=1).dispatch())
    fine = await note.dispatch("fine")
    await app.worker().flush()
    statuses = [await job.status() for job in jobs]
    assert all(status.status == "buried" and 0 < len(status.error) < 5000 for status in statuses)
    assert await fine.result(0) == "fine"


async def test_a_timeout_stops_the_handler_and_spends_an_attempt(app, ran):
    @app.job(timeout=0.05, max_attempts=2, backoff=[0])
    async def slow():
        try:
            await asyncio.Event().wait()
        finally:
            ran.append("stopped")

    job = await slow.dispatch()
    await app.worker().flush()
    with pytest.raises(JobFailed, match=r"timeout of 0\.05 seconds"):
        await job.result(0)
    assert (await job.status()).attempts == 2
    assert ran == ["stopped", "stopped"]


async def test_the_default_timeout_is_five_minutes_on_the_databases_clock(app, env, note):
    job = await app.job(asyncio.Event().wait, max_attempts=1).dispatch()
    async with app.worker():
        await reaches(job, "processing")
        await env.advance(270)
        await (await note.options(delay=0.01).dispatch()).result(20)
        assert (await job.status()).status == "processing"
        await env.advance(31)
        assert "300 seconds" in (await reaches(job, "buried")).error


async def test_a_thread_past_its_timeout_keeps_its_slot_until_it_returns(app, env, note):
    release, one = threading.Event(), {"concurrency_group": "g", "concurrency_limit": 1}
    stuck = await app.job(
        lambda: release.wait(20), name="stuck", timeout=60, max_attempts=1, **one
    ).dispatch()
    async with app.worker():
        await reaches(stuck, "processing")
        next_in_group = await note.options(**one).dispatch()
        await env.advance(61)
        await (await note.options(delay=0.01).dispatch()).result(20)
        assert (await next_in_group.status()).status == "pending"
        release.set()
        await next_in_group.result(20)
    assert "timeout" in (await stuck.status()).error


async def test_on_buried_runs_once_as_a_job_with_the_status(app, ran):
    @app.job(queue="mail", max_attempts=2, backoff=[0])
    async def send(to: str):
        raise OSError("refused")

    @send.on_buried
    async def alert(job: JobStatus):
        ran.append((job.id, job.status, job.payload, job.error, current().job_id != job.id))

    job, cancelled = await send.dispatch("ana"), await send.dispatch("bo")
    await cancelled.cancel()
    await app.worker(queues=["mail"]).flush()
    assert ran == [(job.id, "buried", {"to": "ana"}, "OSError: refused", True)]


async def test_a_failing_on_buried_hook_is_retried_like_any_job(app, env, doomed, ran):
    @doomed.on_buried
    async def alert(job):
        ran.append(current().attempt)
        assert len(ran) == 2

    await doomed.dispatch()
    async with app.worker():
        await eventually(lambda: app.jobs.list(status="scheduled"))
        await env.advance(2)
        await eventually(lambda: app.jobs.list(status="completed"))
    assert ran == [1, 2]
