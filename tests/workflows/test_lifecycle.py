"""Pause, resume and retry."""

import asyncio
from contextlib import suppress

import pytest

from queuety_async import Abort, InvalidTransition, current
from tests.support.waiting import eventually, reaches


@pytest.fixture
def count(app):
    return app.step(lambda state: {"n": state.get("n", 0) + 1}, name="count")


async def test_pause_lets_the_current_step_finish_and_holds_the_next(app, count):
    @app.step
    async def first(state):
        await app.workflows.get(current().workflow_id).pause()
        return {"first": True}

    run = await app.workflow("flow").then(first).then(count).dispatch()
    await app.worker().flush()
    status = await run.status()
    assert (status.status, status.state, status.current_step_name) == ("paused", {"first": True}, "count")

    await run.resume()
    await app.worker().flush()
    assert await run.result(timeout=0) == {"first": True, "n": 1}


async def test_pause_and_resume_may_be_repeated_and_start_nothing_twice(app, count):
    run = await app.workflow("flow").then(count).then(count).dispatch()
    for call in (run.resume, run.pause, run.pause, run.resume, run.resume):
        await call()

    assert await app.worker().flush() == 2
    assert [entry.kind for entry in await run.timeline()][1:3] == ["paused", "resumed"]


async def test_a_paused_run_keeps_its_signal_and_its_timer(app, env, count):
    run = await app.workflow("flow").delay(60).wait_for_signal("go").then(count).dispatch()
    await run.pause()
    await run.signal("go", {"n": 10})
    await env.advance(61)
    assert await app.worker().flush() == 0
    assert (await run.status()).status == "paused"

    await run.resume()
    await app.worker().flush()
    assert await run.result(timeout=0) == {"n": 11}


async def test_a_paused_run_can_be_cancelled_and_an_ended_one_cannot_be_paused(app, count):
    run = await app.workflow("flow").then(count).dispatch()
    await run.pause()
    await run.cancel()

    for call in (run.pause, run.resume, run.retry):
        with pytest.raises(InvalidTransition, match="it is cancelled"):
            await call()


async def test_pausing_and_resuming_a_busy_run_loses_and_repeats_no_step(app):
    seen = []

    @app.step
    async def count(state):
        seen.append(state["n"])
        return {"n": state["n"] + 1, "done": state["n"] == 19}

    flow = app.workflow("flow").then(count).repeat_until("count", "done").wait_for_signal("end")
    run = await flow.dispatch({"n": 0})
    async with app.worker(), app.worker():
        while len(seen) < 20:
            await asyncio.gather(run.pause(), run.resume())
            await run.resume()
            await asyncio.sleep(0.002)
        await reaches(run, "waiting_for_signal")

    assert seen == list(range(20))


async def test_retry_restarts_at_the_failed_step_with_fresh_attempts(app, count):
    attempts = []

    @app.step(max_attempts=2, backoff=[0])
    async def flaky(state):
        attempts.append(current().attempt)
        if len(attempts) < 4:
            raise ConnectionError

    run = await app.workflow("flow").then(count).then(flaky).then(count).dispatch()
    async with app.worker():
        assert (await reaches(run, "failed")).current_step_name == "flaky"
        await run.retry()
        assert await run.result(timeout=20) == {"n": 2}

    status = await run.status()
    assert attempts == [1, 2, 1, 2]
    assert (status.error, status.budget.transitions, status.budget.cost_units) == (None, 3, 3)


async def test_of_concurrent_retries_one_restarts_the_run(app):
    @app.step
    async def broken(state):
        raise Abort("no")

    run = await app.workflow("flow").then(broken).dispatch()
    await app.worker().flush()
    answers = await asyncio.gather(*(run.retry() for _ in range(5)), return_exceptions=True)

    assert [answer for answer in answers if not isinstance(answer, InvalidTransition)] == [None]
    assert await app.worker().flush() == 1


async def test_retry_reruns_only_the_branches_that_did_not_succeed(app):
    calls, broken = [], {"b", "d"}

    @app.step
    async def fetch(state, item):
        calls.append(item)
        if item in broken:
            broken.remove(item)
            raise Abort("no")
        return item.upper()

    run = await app.workflow("flow").for_each("items", fetch, "out").dispatch({"items": list("abcde")})
    for _ in range(2):
        await app.worker(concurrency=1).flush()
        await run.retry()
    await app.worker().flush()

    out = (await run.result(timeout=0))["out"]
    assert sorted(calls) == list("abbcdde")
    assert [result["output"] for result in out["results"]] == list("ABCDE")
    assert (out["succeeded"], out["failed"], out["failures"]) == (5, 0, [])
    assert (await run.status()).budget.cost_units == 5


async def test_retry_of_a_parallel_step_keeps_the_outputs_that_it_has(app, count):
    calls = []

    @app.step
    async def flaky(state):
        calls.append("flaky")
        if len(calls) == 1:
            raise Abort("no")
        return {"flaky": True}

    run = await app.workflow("flow").parallel([count, flaky]).dispatch()
    await app.worker(concurrency=1).flush()
    await run.retry()

    assert await app.worker().flush() == 1
    assert await run.result(timeout=0) == {"n": 1, "flaky": True}


async def test_retry_after_a_failed_reducer_reruns_no_branch(app):
    totals = []
    double = app.step(lambda state, item: item * 2, name="double")

    @app.step
    async def total(state, aggregate):
        totals.append(sum(result["output"] for result in aggregate["results"]))
        if len(totals) == 1:
            raise Abort("no")

    run = await app.workflow("flow").for_each("items", double, reducer=total).dispatch({"items": [1, 2, 3]})
    await app.worker().flush()
    await run.retry()

    assert await app.worker().flush() == 1
    assert totals == [12, 12]


async def test_a_branch_from_before_a_retry_does_not_count_after_it(app):
    calls, may_end = [], asyncio.Event()

    @app.step
    async def fetch(state, item):
        calls.append(item)
        if calls.count(item) > 1:
            return "new"
        if item == "fails":
            await eventually(lambda: "lingers" in calls)
            raise Abort("no")
        with suppress(asyncio.CancelledError):
            await may_end.wait()
        await may_end.wait()
        return "old"

    run = await app.workflow("flow").for_each("items", fetch, "out").dispatch({"items": ["fails", "lingers"]})
    async with app.worker():
        await reaches(run, "failed")
        await run.retry()
        may_end.set()
        state = await run.result(timeout=20)

    assert [result["output"] for result in state["out"]["results"]] == ["new", "new"]


@pytest.mark.parametrize(("budget", "limit"), [("max_transitions", 1), ("max_state_bytes", 20)])
async def test_an_early_signal_that_a_limit_refused_is_still_there_for_the_retry(app, count, budget, limit):
    flow = getattr(app.workflow("flow"), budget)(limit)
    run = await flow.then(count).wait_for_signal("go").dispatch()
    await run.signal("go", {"approved_by": "ana"})
    await app.worker().flush()
    assert budget in (await run.status()).error

    await run.set_limits(**{budget: None})
    await run.retry()
    assert await run.result(timeout=0) == {"n": 1, "approved_by": "ana"}


async def test_a_jump_that_a_limit_refused_uses_up_no_iteration(app, count):
    flow = app.workflow("flow").max_transitions(1).then(count)
    run = await flow.repeat_until("count", "n", 2, max_iterations=1).dispatch()
    await app.worker().flush()
    await run.set_limits(max_transitions=None)
    await run.retry()
    await app.worker().flush()

    assert await run.result(timeout=0) == {"n": 2}
