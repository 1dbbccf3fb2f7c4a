import asyncio

import pytest

from queuety_async import InvalidTransition, JobFailed, NotFound
from tests.support.waiting import holds_someone_up, reaches


async def test_unique_compares_arguments_however_they_are_written(app, open_app):
    once = app.job(lambda a, b=2: None, name="pair").options(unique=True)
    await app.worker().flush()
    job = await once.dispatch({"x": 1, "y": 2})
    assert await once.dispatch(b=2, a={"y": 2, "x": 1}) == job
    assert await (await open_app()).jobs.dispatch("pair", {"a": {"x": 1, "y": 2}}, unique=True) == job
    assert await once.dispatch({"x": 1, "y": 2}, 3) != job


async def test_a_unique_key_belongs_to_its_handler(note, doomed):
    job = await note.options(unique="k").dispatch(1)
    assert await note.options(unique="k").dispatch(2) == job
    assert await doomed.options(unique="k").dispatch() != job
    assert await note.options(unique=False).dispatch(1) != job


async def test_a_job_is_unique_while_it_runs_and_no_longer_once_finished(app):
    release = asyncio.Event()
    once = app.job(release.wait).options(unique=True)
    job = await once.dispatch()
    async with app.worker():
        await reaches(job, "processing")
        assert await once.dispatch() == job
        release.set()
        await job.result(20)
        assert await once.dispatch() != job


async def test_concurrent_unique_dispatches_make_one_job(app, note, open_app):
    await app.worker().flush()
    senders = [app, await open_app()] * 10
    jobs = await asyncio.gather(*(sender.jobs.dispatch("note", unique="k") for sender in senders))
    assert len(set(jobs)) == len(await app.jobs.list()) == 1


async def test_repeats_within_one_dispatch_many_make_one_job(app, note):
    a, b, again = await app.jobs.dispatch_many(note.options(unique=True).bind(value) for value in "aba")
    assert a == again != b


async def test_concurrent_batches_with_the_same_keys_in_any_order_agree(app, note):
    calls = [note.options(unique=True).bind(n) for n in range(200)]
    await asyncio.gather(app.jobs.list(), app.jobs.list())
    up, down = await asyncio.gather(app.jobs.dispatch_many(calls), app.jobs.dispatch_many(calls[::-1]))
    assert up == down[::-1]


@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
async def test_a_unique_dispatch_waits_for_an_uncommitted_twin_and_delays_no_other(app, note, conn, ending):
    await conn.execute("BEGIN")
    first = await note.options(unique="k", connection=conn).dispatch()
    second = asyncio.create_task(note.options(unique="k").dispatch())
    await holds_someone_up(conn)
    await note.dispatch()
    await conn.execute(ending)
    assert (await second == first) is (ending == "COMMIT")
    assert len(await app.jobs.list()) == 2


async def test_a_retry_does_not_double_a_unique_job(app, doomed):
    job = await doomed.options(unique=True).dispatch()
    await app.worker().flush()
    await doomed.options(unique=True).dispatch()
    with pytest.raises(InvalidTransition, match="unique"):
        await job.retry()


async def test_a_job_runs_after_the_one_it_names(app, env, note, ran):
    job = await note.options(delay=60).dispatch(0)
    for n in range(1, 4):
        job = await note.options(after=job, priority="urgent").dispatch(n)
    assert await app.worker().flush() == 0
    assert (await job.status()).status == "scheduled"
    await env.advance(60)
    await app.worker().flush()
    assert ran == [0, 1, 2, 3]


async def test_after_a_completed_job_only_the_delay_is_waited_for(app, env, note, ran):
    first = await note.dispatch("first")
    await app.worker().flush()
    await note.options(after=first.id).dispatch("now")
    await note.options(after=first, delay=60).dispatch("later")
    await app.worker().flush()
    assert ran == ["first", "now"]
    await env.advance(60)
    assert await app.worker().flush() == 1


@pytest.mark.parametrize("fate", ["buried", "cancelled"])
async def test_jobs_after_one_that_failed_are_cancelled_and_say_why(app, note, doomed, ran, fate):
    first = await doomed.dispatch()
    second = await note.options(after=first).dispatch()
    third = await note.options(after=second).dispatch()
    if fate == "cancelled":
        await first.cancel()
    await app.worker().flush()
    with pytest.raises(JobFailed, match=f"cancelled.*job {first.id}, which was {fate}"):
        await second.result(0)
    with pytest.raises(JobFailed, match=f"job {second.id}, which was cancelled"):
        await third.result(0)
    assert ran == []


async def test_a_dependent_committed_after_its_job_completed_still_runs(app, note, conn):
    first = await note.dispatch()
    async with conn.transaction():
        second = await note.options(after=first, connection=conn).dispatch("second")
        assert await app.worker().flush() == 1
    await app.worker().flush()
    assert await second.result(0) == "second"


async def test_chains_dispatched_while_workers_run_all_finish_in_order(app, note, ran):
    async def chain(name):
        job = await note.dispatch([name, 0])
        for n in range(1, 8):
            job = await note.options(after=job).dispatch([name, n])
        await job.result(20)

    async with app.worker(), app.worker():
        await asyncio.gather(*map(chain, "abcd"))
    assert [[n for each, n in ran if each == name] for name in "abcd"] == [list(range(8))] * 4


async def test_after_an_unknown_job_is_refused(note):
    with pytest.raises(NotFound, match="999"):
        await note.options(after=999).dispatch()
