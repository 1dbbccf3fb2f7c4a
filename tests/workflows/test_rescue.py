"""Retrying a parent that failed with the child of its `run_workflow` step."""

import pytest

from tests.workflows.scenes import outcome, retried, settle, step_of


@pytest.fixture
def paid(app):
    return step_of(app, "paid", {"paid": True}, cost_units=3)


@pytest.fixture
def costly(app):
    return step_of(app, "costly", {"answer": 42}, cost_units=5)


async def fail_with(app, child):
    parent = await outcome(app, app.workflow("parent").run_workflow(child, "out"))
    assert "max_cost_units is 4, but 8" in parent.error
    [stopped] = await app.workflows.list(name="child")
    return parent, app.workflows.get(stopped.id)


@pytest.mark.parametrize("child_is", ["failed", "running", "completed"])
async def test_a_retried_parent_goes_on_with_its_child(app, paid, costly, child_is):
    parent, child = await fail_with(app, app.workflow("child").max_cost_units(4).then(paid).then(costly))
    await child.set_limits(max_cost_units=8)
    if child_is != "failed":
        await child.retry()
    if child_is == "completed":
        await settle(app, child)

    status = await retried(app, parent)
    assert (status.status, status.state["out"]) == ("completed", {"paid": True, "answer": 42})
    assert (len(paid.calls), len(await app.workflows.list(name="child"))) == (1, 1)


async def test_a_parent_fails_again_if_its_child_does(app, paid, costly):
    parent, _ = await fail_with(app, app.workflow("child").max_cost_units(4).then(paid).then(costly))
    assert ((await retried(app, parent)).error, len(paid.calls)) == (parent.error, 1)


async def test_a_child_that_was_undone_is_replaced_by_one_with_the_limits_that_it_was_given(
    app, paid, costly
):
    flow = app.workflow("child").max_cost_units(4).then(paid, compensate=step_of(app, "refund")).then(costly)
    parent, child = await fail_with(app, flow)
    await child.set_limits(max_cost_units=8)

    assert ((await retried(app, parent)).status, len(paid.calls)) == ("completed", 2)


async def test_a_child_that_was_deleted_is_replaced(app, paid, costly):
    parent, child = await fail_with(app, app.workflow("child").max_cost_units(4).then(paid).then(costly))
    await child.delete()
    assert ((await retried(app, parent)).status, len(paid.calls)) == ("failed", 2)


async def test_a_result_that_did_not_fit_is_not_paid_for_again(app, env):
    large = step_of(app, "large", {"text": "x" * 200})
    flow = app.workflow("parent").max_state_bytes(100).run_workflow(app.workflow("child").then(large))
    parent = await outcome(app, flow)
    await env.advance(30 * 86_400)
    await app.worker().flush()

    assert ((await retried(app, parent, max_state_bytes=1000)).status, len(large.calls)) == ("completed", 1)
