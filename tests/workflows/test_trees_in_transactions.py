"""Tree limits where a step's own transaction signals, dispatches and rolls back."""

import pytest

from queuety_async import BudgetExceeded, InvalidTransition, current
from tests.workflows.scenes import outcome, step_of


class Undone(Exception):
    pass


@pytest.fixture
def leaf(app):
    return app.workflow("leaf").end()


@pytest.fixture
def after_signal(app):
    """Runs `then(connection)` in a step that has signalled a child, under a tree limit of 3 descendants."""

    async def run(then):
        @app.step(timeout=3, max_attempts=1)
        async def wake(state):
            connection = await current().transaction()
            await app.signal(state["started_workflow_ids"][0], "go", connection=connection)
            await then(connection)

        child = app.workflow("child").wait_for_signal("go").then(step_of(app, "work"))
        flow = app.workflow("w").max_tree_workflows(3).start_workflows("items", child).delay(0).then(wake)
        return await outcome(app, flow, {"items": [1]})

    return run


async def test_a_step_may_dispatch_after_signalling_its_own_tree(app, leaf, after_signal):
    async def dispatch(connection):
        with pytest.raises(BudgetExceeded, match="max_tree_workflows is 3, but 4"):
            await app.workflows.dispatch_many([leaf.bind()] * 3, connection=connection)
        await leaf.dispatch(connection=connection)
        for _ in range(2):
            await leaf.idempotency_key("once").dispatch(connection=connection)

    status = await after_signal(dispatch)
    assert (status.error, status.budget.tree_workflows) == (None, 3)
    assert len(await app.workflows.list(name="leaf", status="completed")) == 2


async def test_a_dispatch_that_would_wait_for_its_own_step_is_refused_at_once(leaf, after_signal):
    async def dispatch(connection):
        with pytest.raises(InvalidTransition, match="connection="):
            await leaf.dispatch()

    status = await after_signal(dispatch)
    assert (status.error, status.budget.tree_workflows) == (None, 1)


async def test_runs_that_a_savepoint_took_back_leave_their_room(app, leaf):
    @app.step(max_attempts=1)
    async def spawn(state):
        connection = await current().transaction()
        async with connection.transaction():
            await leaf.dispatch(connection=connection)
        for _ in range(2):
            with pytest.raises(Undone):
                async with connection.transaction():
                    await app.workflows.dispatch_many([leaf.bind()] * 2, connection=connection)
                    raise Undone
        await leaf.dispatch(connection=connection)

    status = await outcome(app, app.workflow("w").max_tree_workflows(3).then(spawn))
    assert (status.error, status.budget.tree_workflows) == (None, 2)
    assert len(await app.workflows.list(name="leaf")) == 2
