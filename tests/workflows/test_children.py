import asyncio

import pytest

from queuety_async import END, SELF, Abort
from tests.support.waiting import reaches
from tests.workflows.scenes import outcome, settle, step_of


def doubler(app, key="item"):
    @app.step
    async def double(state):
        if state[key] < 0:
            raise Abort("negative")
        return {"double": state[key] * 2}

    return app.workflow("child").then(double)


def waiter(app):
    return app.workflow("waiter").wait_for_signal("go")


async def children_of(app, run):
    return sorted(await app.workflows.list(parent_id=run.id), key=lambda child: child.id)


async def test_a_child_gets_the_state_and_its_result_leaves_out_what_it_inherited_unchanged(app):
    work = step_of(app, "work", {"same": 1, "changed": 2, "new": 3})
    child, state = app.workflow("child").then(work), {"same": 1, "changed": 1, "other": 1}
    kept = await outcome(app, app.workflow("w").run_workflow(child, "out"), state)
    merged = await outcome(app, app.workflow("w").run_workflow(child), state)
    assert work.calls == [state, state]
    assert kept.state == state | {"out": {"changed": 2, "new": 3}}
    assert merged.state == state | {"changed": 2, "new": 3}


async def test_a_parent_fails_with_its_child(app):
    status = await outcome(app, app.workflow("w").run_workflow(doubler(app)), {"item": -1})
    assert status.status == "failed"
    assert "failed with its child" in status.error
    assert "negative" in status.error


async def test_cancelling_a_parent_cancels_the_child_it_runs_but_not_those_it_started(app):
    flow = app.workflow("w").start_workflows("items", waiter(app)).run_workflow(waiter(app))
    run = await flow.dispatch({"items": [1]})
    assert (await settle(app, run)).status == "waiting_for_workflows"
    await run.cancel()
    await app.worker().flush()
    assert [child.status for child in await children_of(app, run)] == ["waiting_for_signal", "cancelled"]


async def test_a_parent_and_its_children_finish_on_one_slot_and_a_group_limit_of_one(app):
    step = step_of(app, "work", concurrency_group="one", concurrency_limit=1)
    child = app.workflow("child").then(step)
    flow = app.workflow("w").then(step).run_workflow(child).start_agents("items", child).wait_for_agents()
    status = await outcome(app, flow.then(step), {"items": [1, 2]}, concurrency=1)
    assert (status.status, len(step.calls)) == ("completed", 5)


async def test_children_start_with_the_state_and_their_item_which_is_never_spread(app):
    flow = app.workflow("w").start_workflows("items", waiter(app)).tags(tenant="acme")
    state = {
        "tenant": "acme",
        "items": [{"tenant": "other"}, "b"],
        "started_workflow_ids": [0],
        "item": "old",
    }
    status = await outcome(app, flow, state)
    children = [await app.workflow_status(id) for id in status.state["started_workflow_ids"]]
    assert status.status == "completed"
    assert [child.state for child in children] == [
        {"tenant": "acme", "item": {"tenant": "other"}, "start_item_index": 0},
        {"tenant": "acme", "item": "b", "start_item_index": 1},
    ]
    assert all((child.parent_id, child.tags) == (status.id, {"tenant": "acme"}) for child in children)


async def test_children_may_inherit_nothing(app):
    flow = app.workflow("w").start_workflows("items", waiter(app), "ids", "task", inherit_state=False)
    [id] = (await outcome(app, flow, {"items": ["a"], "secret": 1})).state["ids"]
    assert (await app.workflow_status(id)).state == {"task": "a", "start_item_index": 0}


async def test_agents_report_their_results_by_id_in_item_order(app):
    flow = app.workflow("w").start_agents("tasks", doubler(app, "agent_task")).wait_for_agents()
    state = (await outcome(app, flow, {"tasks": [3, 4], "brief": "inherited"})).state
    first, second = map(str, state["agent_workflow_ids"])
    assert list(state["agent_results"].items()) == [
        (first, {"agent_task": 3, "start_item_index": 0, "double": 6}),
        (second, {"agent_task": 4, "start_item_index": 1, "double": 8}),
    ]


@pytest.mark.parametrize(
    ("options", "tasks", "doubles"),
    [
        ({}, [], []),
        ({}, [1, -1], None),
        ({"mode": "settled"}, [1, -1, 2], [2, 4]),
        ({"mode": "first_success"}, [-1, 2], [4]),
        ({"mode": "first_success"}, [-1, -2], None),
        ({"mode": "first_success"}, [], None),
        ({"mode": "quorum", "quorum": 2}, [1, -1, 2], [2, 4]),
        ({"mode": "quorum", "quorum": 2}, [1, -1, -2], None),
    ],
)
async def test_waiting_for_runs_has_the_modes_of_for_each(app, options, tasks, doubles):
    flow = app.workflow("w").start_agents("tasks", doubler(app, "agent_task")).wait_for_agents(**options)
    status = await outcome(app, flow, {"tasks": tasks})
    if doubles is None:
        assert status.status == "failed"
    else:
        assert [result["double"] for result in status.state["agent_results"].values()] == doubles


async def test_runs_that_a_wait_no_longer_needs_go_on(app):
    quick, slow = await waiter(app).dispatch(), await waiter(app).dispatch()
    run = await app.workflow("w").wait_for_workflows([slow.id, quick.id], "first_success", "out").dispatch()
    await quick.signal("go", {"a": 1})
    assert (await settle(app, run)).state == {"out": {str(quick.id): {"a": 1}}}
    assert (await slow.status()).status == "waiting_for_signal"


async def test_a_wait_for_runs_that_have_ended_ends_too(app):
    done, cancelled = await app.workflow("done").end().dispatch({"a": 1}), await waiter(app).dispatch()
    await cancelled.cancel()
    flow = app.workflow("w").wait_for_workflows("ids", result_key="out")
    assert (await outcome(app, flow, {"ids": [done.id, done.id]})).state["out"] == {str(done.id): {"a": 1}}
    assert f"Run {cancelled.id} was cancelled" in (await outcome(app, flow, {"ids": cancelled.id})).error


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"ids": [404]}, "Run 404 doesn't exist"),
        ({}, "under 'ids', but the state has no such key"),
        ({"ids": ["x"]}, "under 'ids', but found ['x']"),
        ({"ids": [2**63]}, "under 'ids'"),
    ],
)
async def test_a_wait_for_what_is_no_run_fails_and_says_so(app, state, message):
    assert message in (await outcome(app, app.workflow("w").wait_for_workflows("ids"), state)).error


@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read"])
async def test_a_wait_that_begins_while_its_run_is_ending_is_not_lost(app, conn, isolation):
    other = await waiter(app).dispatch()
    async with conn.transaction(isolation=isolation):
        await other.signal("go", connection=conn)
        run = await app.workflow("w").wait_for_workflows([other.id]).dispatch()
    assert (await settle(app, run)).status == "completed"


async def test_a_run_that_ends_on_an_old_snapshot_still_tells_its_waiter(app, conn):
    other = await waiter(app).dispatch()
    async with conn.transaction(isolation="repeatable_read"):
        await conn.execute("SELECT 1")
        run = await app.workflow("w").wait_for_workflows([other.id]).dispatch()
        await app.worker().flush()
        await other.signal("go", connection=conn)
    assert (await settle(app, run)).status == "completed"


async def test_a_run_that_ends_before_its_waiter_commits_is_not_missed(app, conn):
    other = await waiter(app).dispatch()
    async with conn.transaction():
        run = await app.workflow("w").wait_for_workflows([other.id]).dispatch(connection=conn)
        await other.signal("go")
    assert (await settle(app, run)).status == "completed"


async def test_no_wait_is_lost_while_many_begin_and_end_at_once(app):
    async def race():
        other = await waiter(app).dispatch()
        run, _ = await asyncio.gather(flow.dispatch({"ids": [other.id]}), other.signal("go"))
        await run.result(20)

    flow = app.workflow("w").wait_for_workflows("ids")
    async with app.worker(), app.worker():
        await asyncio.gather(*(race() for _ in range(40)))


async def test_self_recurses(app):
    def halve(state):
        numbers = state["item"]
        if len(numbers) == 1:
            return {"sum": numbers[0], "_next_step": END}
        return {"halves": [numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]]}

    add = step_of(app, "add", lambda state: {"sum": sum(part["sum"] for part in state["parts"].values())})
    flow = app.workflow("w").then(step_of(app, "halve", halve)).start_workflows("halves", SELF, "ids")
    status = await outcome(
        app, flow.wait_for_workflows("ids", result_key="parts").then(add), {"item": [1, 2, 3, 4, 5]}
    )
    assert status.state["sum"] == 15


async def test_children_are_started_exactly_once_on_several_workers(app):
    work = step_of(app, "work")
    flow = (
        app.workflow("w").then(step_of(app, "plan")).start_agents("tasks", app.workflow("child").then(work))
    )
    async with app.worker(concurrency=5), app.worker(concurrency=5):
        run = await flow.wait_for_agents().dispatch({"tasks": list(range(60))})
        status = await reaches(run, "completed")
    assert sorted(state["agent_task"] for state in work.calls) == list(range(60))
    assert (len(status.state["agent_results"]), status.budget.started_workflows) == (60, 60)


async def test_the_timeline_says_why_the_runs_that_a_wait_tolerated_failed(app):
    flow = app.workflow("w").start_agents("tasks", doubler(app, "agent_task")).wait_for_agents(mode="settled")
    status = await outcome(app, flow, {"tasks": [1, -1]})

    detail = (await app.workflows.get(status.id).timeline())[-2].detail
    assert detail.startswith(f"1 of 2 did not complete. Run {status.state['agent_workflow_ids'][1]} failed")
    assert detail.endswith("negative")


async def test_children_get_their_first_jobs_in_the_commit_that_starts_them(app):
    parent = app.workflow("parent").start_workflows(
        "items", doubler(app), result_key="ids", payload_key="item"
    )
    await parent.dispatch({"items": [1, 2, 3]})
    jobs = await app.db.fetch("SELECT name, status FROM queuety.job_status")
    assert [tuple(job) for job in jobs] == [("double", "pending")] * 3
