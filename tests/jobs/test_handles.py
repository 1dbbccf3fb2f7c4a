import asyncio

import pytest

from queuety_async import InvalidDefinition, InvalidTransition, JobFailed, JobState, NotFound, current
from tests.support.waiting import eventually, reaches


async def test_status_follows_a_job_through_its_life(app, env):
    release = asyncio.Event()
    job = await app.job(release.wait).options(delay=60).dispatch()
    assert (await job.status()).status is JobState.SCHEDULED
    await env.advance(60)
    assert (await job.status()).status is JobState.PENDING
    async with app.worker():
        await reaches(job, "processing")
        assert (await job.explain()).reason == "processing"
        release.set()
        status = await reaches(job, "completed")
    assert (status.result, status.attempts) == (True, 1)
    assert status.created_at < status.started_at <= status.finished_at


async def test_a_result_is_awaited_by_id_from_another_app(app, note, open_app):
    job, other = await note.dispatch("done"), await open_app()
    waiters = [asyncio.create_task(other.jobs.get(job.id).result(20)) for _ in range(3)]
    await app.worker().flush()
    assert await asyncio.gather(*waiters) == ["done"] * 3


@pytest.mark.parametrize("timeout", [0, 0.05])
async def test_a_timeout_of_result_leaves_the_job_alone(note, timeout):
    job = await note.dispatch()
    with pytest.raises(TimeoutError, match=f"Job {job.id}"):
        await job.result(timeout)
    assert (await job.status()).status == "pending"


async def test_an_unknown_id_is_not_found_by_every_method(app):
    job = app.jobs.get(404)
    for call in (
        job.result,
        job.status,
        job.explain,
        job.cancel,
        job.retry,
        job.artifacts,
        job.stream().__anext__,
    ):
        with pytest.raises(NotFound, match="404"):
            await call()
    with pytest.raises(InvalidDefinition, match="id of a job"):
        app.jobs.get("404")


async def test_a_cancelled_job_never_runs_and_cancelling_again_is_harmless(app, env, note):
    jobs = [await note.dispatch(), await note.options(delay=5).dispatch()]
    for job in jobs * 2:
        await job.cancel()
    await env.advance(5)
    assert await app.worker().flush() == 0
    with pytest.raises(JobFailed, match="cancelled"):
        await jobs[0].result()


async def test_cancel_stops_a_running_handler_which_holds_its_slot_until_it_has_stopped(app, note, open_app):
    started, stopping, may_stop = asyncio.Event(), asyncio.Event(), asyncio.Event()
    one = {"concurrency_group": "g", "concurrency_limit": 1}

    @app.job(**one)
    async def stubborn():
        started.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            stopping.set()
            await may_stop.wait()
        return "too late"

    job = await stubborn.dispatch()
    async with app.worker():
        await started.wait()
        next_in_group = await note.options(**one).dispatch()
        await (await open_app()).jobs.get(job.id).cancel()
        await stopping.wait()
        await (await note.dispatch()).result(20)
        assert (await next_in_group.status()).status == "pending"
        with pytest.raises(InvalidTransition, match="still stopping"):
            await job.retry()
        may_stop.set()
        await next_in_group.result(20)
    status = await job.status()
    assert (status.status, status.result) == ("cancelled", None)


async def test_retry_gives_a_buried_job_all_its_attempts_again(app, ran):
    @app.job(max_attempts=2, backoff=[0])
    async def mended():
        ran.append(current().attempt)
        assert len(ran) == 4

    job = await mended.dispatch()
    await app.worker().flush()
    await asyncio.gather(job.retry(), job.retry(), return_exceptions=True)
    await app.worker().flush()
    assert (ran, (await job.status()).status) == ([1, 2, 1, 2], "completed")


async def test_a_completed_job_can_be_neither_cancelled_nor_retried(app, note):
    job = await note.dispatch()
    await app.worker().flush()
    for call in (job.cancel, job.retry):
        with pytest.raises(InvalidTransition, match="completed"):
            await call()


async def test_the_job_of_a_step_is_steered_through_its_run(app):
    run = await app.workflow("flow").then(app.step(lambda state: None, name="step")).dispatch({})
    [status] = await app.jobs.list(workflow_id=run.id)
    with pytest.raises(InvalidTransition, match=f"run {run.id}"):
        await app.jobs.get(status.id).cancel()


async def test_a_stream_gives_chunks_while_the_job_runs_and_ends_with_it(app):
    heard = asyncio.Event()

    @app.job
    async def talk():
        await current().emit("first")
        await heard.wait()
        await current().emit({"n": 2})

    job, data = await talk.dispatch(), []
    async with app.worker():
        async for chunk in job.stream():
            data.append(chunk.data)
            heard.set()
    assert data == ["first", {"n": 2}]


async def test_a_stream_resumes_with_no_gap_and_tells_attempts_apart(app):
    @app.job(max_attempts=2, backoff=[0])
    async def talk():
        await asyncio.gather(*map(current().emit, range(300)))
        raise RuntimeError

    job, _ = await talk.dispatch(), await talk.dispatch()
    await app.worker().flush()
    chunks = [chunk async for chunk in job.stream()]
    assert [(chunk.attempt, chunk.data) for chunk in chunks] == [(a, n) for a in (1, 2) for n in range(300)]
    assert [chunk async for chunk in job.stream(after=chunks[99].id)] == chunks[100:]


async def test_a_stream_ends_when_its_job_is_cancelled(note):
    job = await note.dispatch()
    reader = asyncio.ensure_future(anext(job.stream(), "ended"))
    await job.cancel()
    await eventually(reader.done)
    assert reader.result() == "ended"
