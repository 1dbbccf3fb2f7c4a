"""Cancels and deadlines: the two ways in which a run is stopped from outside."""

import asyncio
from contextlib import suppress

import pytest

from queuety_async import SELF, InvalidTransition, NotFound, WorkflowFailed, current
from tests.support.waiting import eventually, holds_someone_up, reaches


async def statuses(app):
    """Roots first."""
    runs = await app.workflows.list(limit=10_000)
    return [run.status for run in sorted(runs, key=lambda run: run.parent_id is not None)]


@pytest.fixture
def endless(app):
    """A step that runs until it is cancelled, and notes both."""

    @app.step
    async def endless(state):
        endless.events.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            endless.events.append("stopped")

    endless.events = []
    return endless


async def test_cancel_before_any_worker_starts_no_handler(app, endless):
    run = await app.workflow("flow").then(endless).dispatch()
    await run.cancel()

    assert await app.worker().flush() == 0
    with pytest.raises(WorkflowFailed, match="was cancelled"):
        await run.result(timeout=0)


async def test_cancel_stops_a_running_step(app, endless):
    run = await app.workflow("flow").then(endless).dispatch()
    async with app.worker():
        await eventually(lambda: endless.events)
        await run.cancel()
        await eventually(lambda: "stopped" in endless.events)

    assert [job.status for job in await app.jobs.list(workflow_id=run.id)] == ["cancelled"]


async def test_the_output_of_a_step_that_outlives_its_cancel_is_dropped(app):
    @app.step
    async def stubborn(state):
        with suppress(asyncio.CancelledError):
            await app.workflows.get(current().workflow_id).cancel()
        return {"late": True}

    run = await app.workflow("flow").then(stubborn).dispatch()
    await app.worker().flush()

    status = await run.status()
    assert (status.status, status.state, status.budget.transitions) == ("cancelled", {}, 0)


async def test_a_completed_or_unknown_run_cannot_be_cancelled(app):
    run = await app.workflow("flow").end().dispatch()

    with pytest.raises(InvalidTransition, match="it is completed"):
        await run.cancel()
    with pytest.raises(NotFound):
        await app.workflows.get(run.id + 1).cancel()


async def test_cancel_leaves_started_workflows_alone_unless_asked(app):
    leaf = app.workflow("leaf").wait_for_signal("go")
    run = (
        await app.workflow("root")
        .start_workflows("items", leaf)
        .wait_for_signal("go")
        .dispatch({"items": [1]})
    )
    await app.worker().flush()

    await run.cancel()
    assert await statuses(app) == ["cancelled", "waiting_for_signal"]
    await run.cancel(descendants=True)
    assert await statuses(app) == ["cancelled", "cancelled"]


async def test_cancelling_descendants_passes_through_runs_that_have_ended_and_spares_other_trees(app):
    leaf = app.workflow("leaf").wait_for_signal("go")
    middle = app.workflow("middle").start_workflows("inner", leaf)
    root = app.workflow("root").start_workflows("outer", middle)
    run, other = [await root.dispatch({"outer": [1, 2], "inner": [1, 2]}) for _ in range(2)]
    await app.worker().flush()

    await run.cancel(descendants=True)

    leaves = await app.workflows.list(name="leaf")
    assert sorted((leaf.root_id, leaf.status) for leaf in leaves) == [
        *[(run.id, "cancelled")] * 4,
        *[(other.id, "waiting_for_signal")] * 4,
    ]
    assert (await run.status()).status == "completed"


async def test_each_cancelled_descendant_undoes_its_own_steps(app):
    undone = []
    hold = app.step(lambda state: None, name="hold")
    release = app.step(lambda state: undone.append(state["item"]), name="release")
    leaf = app.workflow("leaf").then(hold, compensate=release).wait_for_signal("go")
    run = await app.workflow("root").start_workflows("items", leaf).dispatch({"items": [1, 2, 3]})
    await app.worker().flush()
    await run.cancel(descendants=True)
    await app.worker().flush()

    assert sorted(undone) == [1, 2, 3]


@pytest.mark.parametrize("parents_wait", [True, False])
@pytest.mark.slow_after_first
async def test_cancelling_descendants_stops_a_tree_that_is_still_growing(app, conn, parents_wait):
    planned = []

    @app.step
    async def plan(state):
        planned.append(current().workflow_id)
        await asyncio.sleep(0.02)
        return {"tasks": [1, 2]}

    flow = app.workflow("agent").then(plan).start_agents("tasks", SELF)
    run = await (flow.wait_for_agents() if parents_wait else flow).dispatch()

    async def has_stopped():
        return not await conn.fetchval("SELECT count(*) FROM workflow_status WHERE finished_at IS NULL")

    async with app.worker(concurrency=8), app.worker(concurrency=8):
        await eventually(lambda: len(planned) > 30)
        await run.cancel(descendants=True)
        await eventually(has_stopped)

    assert set(await statuses(app)) == ({"cancelled"} if parents_wait else {"cancelled", "completed"})
    assert await app.worker().flush() == 0


async def test_a_run_dispatched_by_a_handler_that_is_being_cancelled_is_cancelled_too(app, conn):
    leaf = app.workflow("leaf").idempotency_key("leaf").wait_for_signal("go")

    @app.step
    async def spawn(state):
        # The dispatch is on its way when the tree is cancelled, and lands afterwards.
        dispatching = asyncio.ensure_future(leaf.dispatch())
        while not dispatching.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(dispatching)

    run = await app.workflow("root").then(spawn).dispatch()
    await conn.execute("BEGIN; INSERT INTO workflow_dispatch_keys VALUES ('leaf', 0)")
    async with app.worker():
        await holds_someone_up(conn)
        await run.cancel(descendants=True)
        await conn.execute("ROLLBACK")
        await reaches(await eventually(lambda: app.workflows.find(idempotency_key="leaf")), "cancelled", 10)


@pytest.mark.parametrize("wait", ["signal", "delay", "pause"])
async def test_a_deadline_counts_from_dispatch_and_includes_waits(app, env, wait):
    flow = app.workflow("flow").must_complete_within(100).delay(60)
    run = await (flow.wait_for_signal("go") if wait == "signal" else flow.delay(60)).dispatch()
    if wait == "pause":
        await run.pause()
    await env.advance(70)
    await app.worker().flush()
    assert (await run.status()).finished_at is None

    await env.advance(31)
    await app.worker().flush()
    status = await run.status()
    assert status.status == "failed"
    assert "must_complete_within is 100 seconds" in status.error


async def test_a_deadline_stops_a_running_step(app, env, endless):
    run = await app.workflow("flow").must_complete_within(100).then(endless, timeout=1000).dispatch()
    async with app.worker():
        await eventually(lambda: endless.events)
        await env.advance(101)
        await reaches(run, "failed")
        await eventually(lambda: "stopped" in endless.events)


async def test_a_step_that_ends_past_the_deadline_does_not_complete_the_run(app, env):
    @app.step(timeout=1000)
    async def slow(state):
        await env.advance(101)

    run = await app.workflow("flow").must_complete_within(100).then(slow).dispatch()
    await app.worker().flush()

    assert "must_complete_within" in (await run.status()).error


async def test_a_signal_past_the_deadline_is_refused_even_with_no_worker(app, env):
    run = await app.workflow("flow").must_complete_within(100).wait_for_signal("go").dispatch()
    await env.advance(101)

    with pytest.raises(InvalidTransition, match="failed"):
        await run.signal("go")


async def test_a_run_that_ended_in_time_is_untouched_by_its_deadline(app, env):
    run = await app.workflow("flow").must_complete_within(100).wait_for_signal("go").dispatch()
    await run.signal("go")
    await env.advance(101)
    await app.worker().flush()

    status = await run.status()
    assert (status.status, status.deadline_at) == ("completed", None)


async def test_a_retry_gets_the_whole_time_again(app, env):
    run = await app.workflow("flow").must_complete_within(100).wait_for_signal("go").dispatch()
    await env.advance(101)
    await app.worker().flush()
    await run.retry()
    await env.advance(70)
    await app.worker().flush()
    assert (await run.status()).status == "waiting_for_signal"

    await env.advance(31)
    await app.worker().flush()
    assert (await run.status()).status == "failed"
