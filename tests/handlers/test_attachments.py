"""Checkpoints, progress and artifacts."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import anyio
import pytest

from queuety_async import Abort, InvalidTransition, current
from tests.support.workers import worker_processes


@dataclass
class Reply:
    text: str


@pytest.mark.parametrize("value", ["text", None, {"z": "\x00", "a": 2**80}])
async def test_a_retry_gets_the_checkpoint_and_does_not_ask_again(app, value):
    asked, got = [], []

    async def ask():
        asked.append(current().attempt)
        return value

    @app.job(backoff=[0])
    async def answer():
        got.append(await current().checkpoint("ask", ask))
        if current().attempt == 1:
            raise ConnectionError

    job = await answer.dispatch()
    async with app.worker():
        await job.result(timeout=20)

    assert (asked, got) == ([1], [value, value])


async def test_a_checkpoint_has_its_type_on_every_attempt_and_a_failed_one_stores_nothing(app):
    got = []

    def ask():
        if current().attempt == 1:
            raise ConnectionError
        return Reply(f"attempt {current().attempt}")

    @app.job(backoff=[0])
    async def answer():
        got.append(await current().checkpoint("ask", ask, type=Reply))
        if current().attempt == 2:
            raise ConnectionError

    job = await answer.dispatch()
    async with app.worker():
        await job.result(timeout=20)

    assert got == [Reply("attempt 2")] * 2


async def test_each_branch_and_each_pass_of_a_loop_has_its_own_checkpoints(app):
    got = []

    @app.step
    async def ask(state, item):
        got.append(await current().checkpoint("ask", lambda: current().job_id))

    flow = app.workflow("flow").for_each("items", ask).repeat_until("ask", "never", max_iterations=1)
    await flow.dispatch({"items": [1, 2]})
    await app.worker().flush()

    assert len(set(got)) == 4


DIES_AFTER = """
@app.step
async def answer(state):
    await current().checkpoint("ask", lambda: "from the first worker")
    note("stored")
    await asyncio.Event().wait()
"""


@pytest.mark.slow
async def test_a_checkpoint_outlives_a_killed_worker(app, env):
    @app.step
    async def answer(state):
        return {"text": await current().checkpoint("ask", lambda: "asked again")}

    run = await app.workflow("flow").then(answer).dispatch()
    async with worker_processes(env.dsn, env.schema, source=DIES_AFTER) as workers:
        worker = await workers.start("--lease", 1)
        await workers.ledger.wait_for("stored")
        await worker.kill()
    async with app.worker():
        assert await run.result(timeout=20) == {"text": "from the first worker"}


async def test_the_latest_progress_shows_while_the_step_runs(app):
    shown = []

    @app.step
    async def read(state):
        for pages in (10, 20):
            await current().progress({"pages": pages})
            [job] = await app.jobs.list(workflow_id=current().workflow_id)
            shown.append(job.progress)

    await app.workflow("flow").then(read).dispatch()
    await app.worker().flush()

    assert shown == [{"pages": 10}, {"pages": 20}]


async def test_artifacts_belong_to_the_run_and_are_outside_its_state_and_budget(app):
    @app.step
    async def write(state):
        await current().put_artifact("draft", "first")
        await current().put_artifact("draft", "x" * 100_000)

    @app.step
    def measure(state):
        return {"size": len(anyio.from_thread.run(current().get_artifact, "draft", ""))}

    flow = app.workflow("flow").max_state_bytes(20)
    run, other = await flow.then(write).then(measure).dispatch(), await flow.then(measure).dispatch()
    await app.worker().flush()

    assert await run.result(timeout=0) == {"size": 100_000}
    assert await run.artifacts() == {"draft": "x" * 100_000}
    assert (await other.result(timeout=0), await other.artifacts()) == ({"size": 0}, {})


async def test_a_job_and_a_run_with_the_same_id_keep_their_own_artifacts(app):
    @app.job
    async def lone():
        await current().put_artifact("by", "job")

    @app.step
    async def fails(state):
        await current().put_artifact("by", "run")
        raise Abort("no")

    job, run = await lone.dispatch(), await app.workflow("flow").then(fails).dispatch()
    await app.worker().flush()

    assert (job.id, await run.artifacts()) == (run.id, {"by": "run"})
    await run.delete()
    assert await job.artifacts() == {"by": "job"}


STORES = {
    "emit": lambda context, value: context.emit(value),
    "progress": lambda context, value: context.progress(value),
    "artifact": lambda context, value: context.put_artifact("name", value),
    "checkpoint": lambda context, value: context.checkpoint("key", lambda: value),
    "charge": lambda context, value: context.charge(value),
}


async def test_a_cancelled_handler_can_store_nothing_more(app):
    refused = []

    @app.step
    async def stubborn(state):
        with suppress(asyncio.CancelledError):
            await run.cancel()
            await asyncio.Event().wait()
        for name, store in STORES.items():
            try:
                await store(current(), 1)
            except InvalidTransition:
                refused.append(name)

    run = await app.workflow("flow").then(stubborn).dispatch()
    await app.worker().flush()

    assert refused == list(STORES)


@pytest.mark.parametrize("store", ["emit", "progress", "artifact", "checkpoint"])
async def test_a_value_that_json_cannot_hold_is_refused_with_its_path(app, store):
    @app.job(max_attempts=1)
    async def measure():
        await STORES[store](current(), {"score": float("nan")})

    job = await measure.dispatch()
    await app.worker().flush()

    error = (await job.status()).error
    assert "InvalidPayload" in error
    assert "score" in error
