import asyncio

import msgspec
import pytest

from queuety_async import BudgetExceeded
from tests.workflows.scenes import assert_stopped_by, branch_of, outcome, retried, settle, step_of


async def test_the_budget_has_every_limit_and_every_use(app):
    flow = app.workflow("w").max_cost_units(9).then(step_of(app, "work", {"a": "ż"}, cost_units=2))
    assert msgspec.structs.asdict((await outcome(app, flow)).budget) == {
        "transitions": 1,
        "cost_units": 2,
        "spend": 0,
        "started_workflows": 0,
        "public_state_bytes": len('{"a":"ż"}'.encode()),
        "tree_cost_units": None,
        "tree_spend": None,
        "tree_workflows": None,
        "max_transitions": None,
        "max_cost_units": 9,
        "max_for_each_items": None,
        "max_state_bytes": None,
        "max_started_workflows": None,
        "max_spend": None,
        "max_tree_cost_units": None,
        "max_tree_spend": None,
        "max_tree_workflows": None,
    }


@pytest.mark.parametrize(("budget", "enough"), [("max_cost_units", 4), ("max_transitions", 2)])
async def test_a_step_that_the_run_cannot_afford_never_starts_until_the_limit_is_raised(app, budget, enough):
    first, second = step_of(app, "first", {"a": 1}), step_of(app, "second", {"b": 2})
    flow = app.workflow("w").defaults(cost_units=2).then(first).then(second)
    stopped = await outcome(app, getattr(flow, budget)(enough - 1))
    assert_stopped_by(stopped, budget, enough - 1, enough)
    assert (stopped.state, stopped.budget.cost_units, second.calls) == ({"a": 1}, 2, [])

    assert_stopped_by(await retried(app, stopped), budget, enough - 1, enough)
    fork = await app.workflows.get(stopped.id).fork()
    assert_stopped_by(await settle(app, fork), budget, enough - 1, enough)

    status = await retried(app, stopped, **{budget: enough})
    assert (status.status, getattr(status.budget, budget)) == ("completed", enough)
    assert (len(first.calls), len(second.calls)) == (1, 1)
    assert (await outcome(app, getattr(flow, budget)(enough))).status == "completed"


async def test_every_kind_of_step_is_one_transition(app):
    step, child = step_of(app, "work", {"done": True}), app.workflow("child").end()
    flow = (
        app.workflow("w")
        .parallel([step, step])
        .for_each("items", branch_of(app))
        .delay(0)
        .repeat_until("delay", "done")
        .run_workflow(child)
        .start_agents("items", child)
        .wait_for_agents()
        .end()
    )
    assert (await outcome(app, flow.max_transitions(8), {"items": [1, 2]})).status == "completed"
    assert_stopped_by(await outcome(app, flow.max_transitions(7), {"items": [1, 2]}), "max_transitions", 7, 8)
    early = await outcome(app, flow.max_transitions(5), {"items": [1, 2]})
    assert (early.current_step_name, early.budget.started_workflows) == ("start_child", 0)


async def test_failed_attempts_count_neither_transitions_nor_cost(app):
    flaky = step_of(app, "flaky", lambda state: {"n": 1 / (len(flaky.calls) - 1)}, backoff=[0])
    async with app.worker():
        run = await app.workflow("w").max_transitions(1).max_cost_units(1).then(flaky).dispatch()
        assert await run.result(20) == {"n": 1}


async def test_a_loop_with_no_user_code_stops_at_max_transitions(app):
    flow = (
        app.workflow("w")
        .max_transitions(350)
        .wait_for_workflows([], name="idle")
        .repeat_until("idle", "never")
    )
    status = await outcome(app, flow)
    assert_stopped_by(status, "max_transitions", 350, 351)
    assert status.budget.transitions == 350


async def test_an_endless_loop_with_no_user_code_lets_others_run_and_can_be_cancelled(app):
    endless = (
        await app.workflow("w").wait_for_workflows([], name="idle").repeat_until("idle", "never").dispatch()
    )
    async with app.worker():
        await (await app.workflow("other").then(step_of(app, "work")).dispatch()).result(20)
        await endless.cancel()
    assert (await endless.status()).status == "cancelled"


async def test_max_for_each_items_is_checked_before_any_branch_exists(app):
    flow = app.workflow("w").max_for_each_items(3).for_each("items", branch_of(app))
    assert_stopped_by(await outcome(app, flow, {"items": [1] * 4}), "max_for_each_items", 3, 4)
    assert await app.jobs.list() == []
    assert (await outcome(app, flow, {"items": [1] * 3})).status == "completed"


async def test_no_fan_out_has_more_than_250000_items(app):
    flow, state = app.workflow("w"), {"items": [0] * 250_001}
    for each in (flow.for_each("items", branch_of(app)), flow.start_workflows("items", flow.end())):
        assert "is 250000, but 250001" in (await outcome(app, each, state)).error


async def test_children_inherit_at_most_a_gibibyte(app):
    flow = app.workflow("w").start_workflows("items", app.workflow("child").end())
    status = await outcome(app, flow, {"items": [0] * 1024, "text": "x" * 2**20})
    assert f"the bytes that children inherit is {2**30}" in status.error
    assert await app.workflows.list(name="child") == []


@pytest.mark.parametrize("mode", ["all", "settled"])
async def test_a_fan_out_that_needs_all_its_branches_must_fit_whole(app, mode):
    branch = branch_of(app, cost_units=2)
    flow, state = app.workflow("w").for_each("items", branch, mode=mode), {"items": [1, 2, 3]}
    assert_stopped_by(await outcome(app, flow.max_cost_units(5), state), "max_cost_units", 5, 6)
    assert branch.calls == []
    assert (await outcome(app, flow.max_cost_units(6), state)).status == "completed"


@pytest.mark.parametrize("budget", ["max_cost_units", "max_tree_cost_units"])
async def test_in_a_quorum_the_needed_branches_must_fit_and_the_rest_start_as_room_allows(app, budget):
    branch = branch_of(app, cost_units=2)
    flow = app.workflow("w").for_each("items", branch, mode="quorum", quorum=2)
    state = {"items": [-1, 1, -2, 2, 3, 4]}
    assert_stopped_by(await outcome(app, getattr(flow, budget)(3), state), budget, 3, 4)
    assert branch.calls == []
    status = await outcome(app, getattr(flow, budget)(5), state)
    assert (status.status, status.budget.cost_units, sorted(branch.calls)) == ("completed", 4, [-2, -1, 1, 2])


async def test_a_race_has_no_more_under_way_than_the_run_can_afford(app):
    started = []

    @app.step(cost_units=2)
    async def race(state, item):
        started.append(item)
        if len(started) < 3:
            await asyncio.Future()

    flow = app.workflow("w").max_cost_units(7).for_each("items", race, mode="first_success")
    status = await outcome(app, flow, {"items": list(range(50))})
    assert (status.status, sorted(started)) == ("completed", [0, 1, 2])


async def test_a_reducer_and_a_condition_are_checked_before_they_start(app):
    branch, reduce, check = (
        branch_of(app),
        branch_of(app, "reduce", cost_units=3),
        step_of(app, "check", True),
    )
    flow = app.workflow("w").max_cost_units(2)
    reduced = await outcome(app, flow.for_each("items", branch, reducer=reduce), {"items": [1, 2]})
    looped = await outcome(
        app, flow.for_each("items", branch).repeat_until("branch", condition=check), reduced.state
    )
    assert_stopped_by(reduced, "max_cost_units", 2, 5)
    assert_stopped_by(looped, "max_cost_units", 2, 3)
    assert reduce.calls == check.calls == []


async def test_a_merge_past_max_state_bytes_is_not_applied_but_stays_in_the_history(app):
    output, size = {"text": "żż"}, len('{"a":1,"text":"żż"}'.encode())
    step = step_of(app, "write", output)
    flow = app.workflow("w").then(step)
    assert (await outcome(app, flow.max_state_bytes(size), {"a": 1})).budget.public_state_bytes == size
    status = await outcome(app, flow.max_state_bytes(size - 1), {"a": 1})
    assert_stopped_by(status, "max_state_bytes", size - 1, size)
    assert (status.state, status.budget.cost_units, len(step.calls)) == ({"a": 1}, 1, 2)
    assert (await app.workflows.get(status.id).timeline())[-1].output == output


async def test_what_a_step_forgets_makes_room_for_its_output(app):
    flow = app.workflow("w").max_state_bytes(20).then(step_of(app, "swap", {"b": "y" * 12}), forget="a")
    assert (await outcome(app, flow, {"a": "x" * 12})).state == {"b": "y" * 12}


async def test_an_oversized_initial_state_makes_dispatch_raise_and_creates_nothing(app):
    flow = app.workflow("w").max_state_bytes(10).end().idempotency_key("k")
    with pytest.raises(BudgetExceeded) as refusal:
        await flow.dispatch({"a": "żx"})
    assert (refusal.value.budget, refusal.value.limit, refusal.value.needed) == ("max_state_bytes", 10, 11)
    assert (await flow.dispatch({"a": "ż"})).created


async def test_an_aggregate_that_did_not_fit_is_not_paid_for_again(app):
    branch = branch_of(app)
    stopped = await outcome(
        app, app.workflow("w").max_state_bytes(50).for_each("items", branch, "out"), {"items": [1, 2]}
    )
    assert "max_state_bytes is 50" in stopped.error
    status = await retried(app, stopped, max_state_bytes=None)
    assert (len(status.state["out"]["results"]), len(branch.calls), status.budget.cost_units) == (2, 2, 2)


async def test_retry_is_no_way_round_an_oversized_inherited_state(app):
    step = step_of(app, "work")
    await outcome(
        app, app.workflow("w").run_workflow(app.workflow("child").max_state_bytes(6).then(step)), {"a": 1}
    )
    [child] = await app.workflows.list(name="child")
    assert_stopped_by(child, "max_state_bytes", 6, 7)
    assert_stopped_by(await retried(app, child), "max_state_bytes", 6, 7)
    assert step.calls == []


async def test_max_started_workflows_counts_all_groups_and_starts_each_whole_or_not_at_all(app):
    child = app.workflow("child").end()
    flow, state = (
        app.workflow("w").start_workflows("items", child).start_agents("items", child),
        {"items": [1, 2]},
    )
    stopped = await outcome(app, flow.max_started_workflows(3), state)
    assert_stopped_by(stopped, "max_started_workflows", 3, 4)
    assert len(await app.workflows.list(name="child")) == stopped.budget.started_workflows == 2
    assert (await retried(app, stopped, max_started_workflows=4)).status == "completed"
    assert len(await app.workflows.list(name="child")) == 4


async def test_no_child_starts_if_the_ids_do_not_fit_the_state(app):
    flow = app.workflow("w").max_state_bytes(20).start_workflows("items", app.workflow("child").end())
    assert "max_state_bytes" in (await outcome(app, flow, {"items": [1, 2]})).error
    assert await app.workflows.list(name="child") == []


@pytest.mark.parametrize(
    ("budget", "limit", "needed"),
    [
        ("max_transitions", 1, 2),
        ("max_state_bytes", 14, 15),
        ("max_cost_units", 1, 2),
        ("max_for_each_items", 1, 2),
        ("max_tree_cost_units", 1, 2),
    ],
)
async def test_a_signal_that_would_pass_a_limit_is_refused_and_the_run_keeps_waiting(
    app, conn, budget, limit, needed
):
    flow = app.workflow("w").wait_for_signal("go").for_each("items", branch_of(app))
    run = await getattr(flow, budget)(limit).dispatch()
    async with conn.transaction():
        with pytest.raises(BudgetExceeded) as refusal:
            await run.signal("go", {"items": [1, 2]}, idempotency_key="k", connection=conn)
        assert await conn.fetchval("SELECT 'still usable'")
    assert (refusal.value.budget, refusal.value.limit, refusal.value.needed) == (budget, limit, needed)
    export = await run.export()
    assert (export["status"], export["state"], export["signals"]) == ("waiting_for_signal", {}, [])

    await run.set_limits(**{budget: needed})
    await run.signal("go", {"items": [1, 2]}, idempotency_key="k")
    assert (await settle(app, run)).status == "completed"


@pytest.mark.parametrize("budget", ["max_started_workflows", "max_tree_workflows"])
async def test_a_signal_that_would_start_too_many_children_is_refused(app, budget):
    flow = app.workflow("w").wait_for_signal("go").start_workflows("items", app.workflow("child").end())
    run = await getattr(flow, budget)(1).dispatch()
    with pytest.raises(BudgetExceeded, match=budget):
        await run.signal("go", {"items": [1, 2]})
    await run.signal("go", {"items": [1]})
    assert len(await app.workflows.list(name="child")) == 1


@pytest.mark.parametrize(("budget", "limit"), [("max_transitions", 1), ("max_state_bytes", 5)])
async def test_an_early_signal_that_passes_a_limit_fails_the_run_and_is_there_for_its_retry(
    app, budget, limit
):
    flow = app.workflow("w").then(step_of(app, "first")).wait_for_signal("go")
    run = await getattr(flow, budget)(limit).dispatch()
    await run.signal("go", {"by": "ana"})
    stopped = await settle(app, run)
    assert f"{budget} is {limit}" in stopped.error
    status = await retried(app, stopped, **{budget: None})
    assert (status.status, status.state) == ("completed", {"by": "ana"})
