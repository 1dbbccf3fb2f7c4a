import asyncio
import threading

import pytest

from queuety_async import Abort, InvalidTransition, WorkflowFailed, current
from tests.support.waiting import eventually, reaches


@pytest.fixture
def calls():
    return []


@pytest.fixture
def step(app, calls):
    """Makes a step that notes its call, and then fails or adds its name to the state."""

    def make(name, *, fails=False, **options):
        async def handler(state):
            calls.append(name)
            if fails:
                raise Abort(f"{name} broke")
            return {name: True}

        return app.step(handler, name=name, **options)

    return make


async def test_a_late_failure_undoes_every_started_step_newest_first_and_then_runs_the_hook(app, step, calls):
    run = await (
        app.workflow("order")
        .on_failure(step("apologise"))
        .on_cancel(step("never"))
        .then(step("reserve"), compensate=step("release"))
        .then(step("log"))
        .then(step("charge"), compensate=step("refund"))
        .then(step("ship", fails=True), compensate=step("recall"))
        .then(step("invoice"), compensate=step("void"))
        .dispatch()
    )
    await app.worker().flush()

    assert calls == ["reserve", "log", "charge", "ship", "recall", "refund", "release", "apologise"]
    with pytest.raises(WorkflowFailed, match="ship broke"):
        await run.result(timeout=0)
    assert [(entry.kind, entry.step_name) for entry in await run.timeline()][-5:] == [
        ("failed", "ship"),
        ("compensation", "ship"),
        ("compensation", "charge"),
        ("compensation", "reserve"),
        ("hook", "on_failure"),
    ]


async def test_a_run_that_completes_undoes_nothing(app, step, calls):
    hook = step("hook")
    flow = app.workflow("order").on_failure(hook).on_cancel(hook)
    run = await flow.then(step("charge"), compensate=step("refund")).dispatch()
    await app.worker().flush()

    assert await run.result(timeout=0) == {"charge": True}
    assert calls == ["charge"]


async def test_a_compensation_sees_the_state_and_the_cause_and_changes_no_state(app, step):
    seen = []

    @app.step
    async def refund(state):
        seen.append((state, current().error, current().step_name))
        return {"refunded": True}

    flow = app.workflow("order").then(step("charge"), compensate=refund).then(step("ship", fails=True))
    run = await flow.on_failure(refund).dispatch()
    await app.worker().flush()

    status = await run.status()
    assert "ship broke" in status.error
    assert seen == [({"charge": True}, status.error, name) for name in ("charge", "on_failure")]
    assert status.state == {"charge": True}


async def test_a_cancelled_run_is_compensating_until_its_steps_are_undone(app, step, calls):
    flow = app.workflow("order").then(step("charge"), compensate=step("refund")).wait_for_signal("go")
    run = await flow.on_cancel(step("farewell")).on_failure(step("never")).dispatch()
    await app.worker().flush()
    await run.cancel()
    await run.cancel()

    status = await run.status()
    assert (status.status, status.finished_at) == ("compensating", None)
    for refused in (run.pause, run.retry, run.delete, lambda: run.signal("go")):
        with pytest.raises(InvalidTransition):
            await refused()
    await app.worker().flush()
    assert calls == ["charge", "refund", "farewell"]
    assert (await run.status()).status == "cancelled"


async def test_a_buried_compensation_shows_in_the_error_and_the_rest_go_on(app, step, calls):
    run = await (
        app.workflow("order")
        .then(step("reserve"), compensate=step("release"))
        .then(step("charge", fails=True), compensate=step("refund", fails=True))
        .on_failure(step("alert", fails=True))
        .dispatch()
    )
    await app.worker().flush()

    status = await run.status()
    assert calls == ["reserve", "charge", "refund", "release", "alert"]
    assert status.status == "failed"
    assert all(f"{name} broke" in status.error for name in ("charge", "refund", "alert"))


async def test_a_compensation_is_retried_like_any_job(app, env, step):
    attempts = []

    @app.step(backoff=[60])
    async def refund(state):
        attempts.append(current().attempt)
        if current().attempt == 1:
            raise ConnectionError

    run = await app.workflow("order").then(step("charge", fails=True), compensate=refund).dispatch()
    await app.worker().flush()
    assert (await run.status()).status == "compensating"
    await env.advance(61)
    await app.worker().flush()

    assert attempts == [1, 2]
    assert "buried" not in (await reaches(run, "failed")).error


async def test_a_step_that_a_limit_kept_from_starting_is_not_undone(app, step, calls):
    run = await (
        app.workflow("order")
        .max_cost_units(1)
        .then(step("reserve"), compensate=step("release"))
        .then(step("charge"), compensate=step("refund"))
        .dispatch()
    )
    await app.worker().flush()

    assert calls == ["reserve", "release"]
    assert "max_cost_units" in (await run.status()).error


async def test_a_step_that_is_cancelled_before_its_job_exists_is_not_undone(app, env, step, calls):
    run = await app.workflow("order").delay(60).then(step("charge"), compensate=step("refund")).dispatch()
    await env.advance(61)
    await run.cancel()
    await app.worker().flush()

    assert calls == []
    assert (await run.status()).status == "cancelled"


async def test_a_fan_out_is_undone_once_as_a_whole(app, step, calls):
    @app.step
    async def book(state, item):
        if item == 2:
            raise Abort("full")

    await app.workflow("trip").for_each("legs", book, compensate=step("unbook")).dispatch({"legs": [1, 2, 3]})
    await app.worker().flush()

    assert calls == ["unbook"]


async def test_compensations_run_past_the_limits_and_the_deadline(app, env, step):
    @app.step(cost_units=9)
    async def refund(state):
        await current().charge(50)

    flow = app.workflow("order").max_cost_units(1).max_transitions(1).max_spend(1).max_tree_cost_units(1)
    flow = flow.cleanup_spend(99)
    flow = flow.must_complete_within(60).then(step("charge"), compensate=refund).wait_for_signal("go")
    run = await flow.on_failure(refund).dispatch()
    await app.worker().flush()
    await env.advance(61)
    await app.worker().flush()

    status = await run.status()
    assert status.status == "failed"
    assert "must_complete_within is 60" in status.error
    assert "buried" not in status.error
    assert (status.budget.cost_units, status.budget.spend) == (1, 100)


async def test_a_compensation_is_admitted_like_any_job(app, step, calls):
    refund = step("refund", concurrency_group="bank")
    await app.groups.pause("bank")
    run = await app.workflow("order").then(step("charge", fails=True), compensate=refund).dispatch()
    await app.worker().flush()
    assert calls == ["charge"]

    await app.groups.resume("bank")
    await app.worker().flush()
    assert calls == ["charge", "refund"]
    assert (await run.status()).status == "failed"


@pytest.mark.parametrize("kind", ["async", "thread"])
async def test_a_compensation_waits_until_the_cancelled_handler_has_really_stopped(app, step, calls, kind):
    may_stop = threading.Event()

    async def lingers(state):
        calls.append("charging")
        try:
            await asyncio.Event().wait()
        finally:
            await eventually(may_stop.is_set)
            calls.append("charged")

    def blocks(state):
        calls.append("charging")
        may_stop.wait(20)
        calls.append("charged")

    @app.job
    async def bystander(): ...

    charge = app.step(lingers if kind == "async" else blocks)
    run = await app.workflow("order").then(charge, compensate=step("refund")).dispatch()
    async with app.worker(), app.worker():
        await eventually(lambda: calls)
        await run.cancel()
        # It is due after the compensation, so a worker has considered that one by the time it has run.
        await (await bystander.options(delay=0.1).dispatch()).result(timeout=20)
        assert calls == ["charging"]
        may_stop.set()
        await reaches(run, "cancelled")

    assert calls == ["charging", "charged", "refund"]


async def test_retry_is_refused_once_anything_is_undone(app, step):
    run = await app.workflow("order").then(step("charge", fails=True), compensate=step("refund")).dispatch()
    await app.worker().flush()

    with pytest.raises(InvalidTransition, match="compensated"):
        await run.retry()


async def test_a_hook_alone_leaves_retry_open_and_runs_for_each_failure(app, step, calls):
    run = await app.workflow("order").then(step("charge", fails=True)).on_failure(step("alert")).dispatch()
    await app.worker().flush()
    await run.retry()
    await app.worker().flush()

    assert calls == ["charge", "alert", "charge", "alert"]


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
async def test_a_child_under_way_is_undone_before_its_parent(app, env, step, calls, ending):
    inner = app.workflow("inner").then(step("pack"), compensate=step("unpack", queue="slow"))
    middle = app.workflow("middle").run_workflow(inner.wait_for_signal("never"))
    outer = app.workflow("outer").then(step("charge"), compensate=step("refund")).run_workflow(middle)
    run = await outer.must_complete_within(60).dispatch()
    await app.worker().flush()

    await (run.cancel() if ending == "cancelled" else env.advance(61))
    await app.worker(queues=["default"]).flush()
    assert (calls, (await run.status()).status) == (["charge", "pack"], "compensating")

    await app.worker().flush()
    assert (calls[2:], (await run.status()).status) == (["unpack", "refund"], ending)


async def test_a_parent_goes_on_undoing_when_its_child_had_started_nothing(app, step):
    inner = app.workflow("inner").wait_for_signal("never").then(step("pack"), compensate=step("unpack"))
    run = await app.workflow("outer").run_workflow(inner).dispatch()
    await run.cancel()
    assert (await run.status()).status == "cancelled"
