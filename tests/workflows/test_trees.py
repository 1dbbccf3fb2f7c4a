import asyncio

import pytest

from queuety_async import SELF, BudgetExceeded, current
from tests.support.waiting import eventually, reaches
from tests.support.workers import worker_processes
from tests.workflows.scenes import assert_stopped_by, outcome, retried, settle, step_of

# Each run costs 2 and spends 5.
USES = [("max_tree_cost_units", 2), ("max_tree_spend", 5)]


def planning(app):
    @app.step(cost_units=2)
    async def plan(state):
        await current().charge(5)
        paid.append(current().workflow_id)
        return {"tasks": [1, 2, 3]}

    plan.paid = paid = []
    return plan


async def all_have_ended(conn):
    await eventually(
        lambda: conn.fetchval("SELECT bool_and(finished_at IS NOT NULL) FROM workflow_status"), 60
    )


@pytest.mark.parametrize(("budget", "each"), USES)
async def test_a_tree_may_reach_its_limit_and_the_run_that_would_pass_it_fails(app, budget, each):
    plan = planning(app)
    flow = app.workflow("w").then(plan).start_workflows("tasks", app.workflow("child").then(plan))
    status = await outcome(app, getattr(flow, budget)(4 * each))
    assert (status.budget.tree_cost_units, status.budget.tree_spend, status.budget.tree_workflows) == (
        8,
        20,
        3,
    )
    assert (status.budget.cost_units, status.budget.spend, await app.workflows.list(status="failed")) == (
        2,
        5,
        [],
    )

    root = await outcome(app, getattr(flow, budget)(4 * each - 1))
    [stopped] = await app.workflows.list(status="failed")
    assert_stopped_by(stopped, budget, 4 * each - 1, 4 * each)
    assert_stopped_by(await retried(app, stopped), budget, 4 * each - 1, 4 * each)
    assert len(plan.paid) == 7
    assert (await retried(app, stopped, **{budget: 4 * each})).status == "completed"
    assert getattr((await app.workflow_status(root.id)).budget, budget) == 4 * each


async def test_max_tree_workflows_counts_every_kind_of_descendant(app):
    leaf = app.workflow("leaf").end()

    @app.step
    async def spawn(state):
        await leaf.dispatch()

    flow = app.workflow("w").start_workflows("items", leaf).run_workflow(app.workflow("middle").then(spawn))
    status = await outcome(app, flow.max_tree_workflows(4), {"items": [1, 2]})
    assert (status.status, status.budget.tree_workflows) == ("completed", 4)
    for limit in (3, 2, 1):
        stopped = await outcome(app, flow.max_tree_workflows(limit), {"items": [1, 2]})
        assert_stopped_by(stopped, "max_tree_workflows", limit, limit + 1)


@pytest.mark.parametrize(("outer", "inner", "runs"), [(100, 4, 4), (6, 100, 3)])
async def test_a_nested_tree_is_held_to_its_own_limit_and_to_those_above(app, outer, inner, runs):
    plan = planning(app)
    team = app.workflow("team").max_tree_cost_units(inner).then(plan).start_workflows("tasks", SELF)
    flow = app.workflow("w").max_tree_cost_units(outer).start_workflows("teams", team)
    status = await outcome(app, flow, {"teams": ["a", "b"]})
    assert (len(plan.paid), status.budget.tree_cost_units) == (runs, 2 * runs)


@pytest.mark.parametrize(
    ("budget", "limit", "runs"),
    [("max_tree_cost_units", 41, 20), ("max_tree_spend", 104, 20), ("max_tree_workflows", 20, 19)],
)
async def test_a_planner_that_spawns_itself_for_ever_stops_at_its_tree_budget(app, conn, budget, limit, runs):
    plan = planning(app)
    flow = getattr(app.workflow("w"), budget)(limit).then(plan).start_agents("tasks", SELF)
    async with app.worker(concurrency=4), app.worker(concurrency=4), app.worker(concurrency=4):
        run = await flow.dispatch()
        await all_have_ended(conn)
    use = (await run.status()).budget
    assert (len(plan.paid), use.tree_spend, use.tree_cost_units) == (runs, 5 * runs, 2 * runs)
    assert use.tree_workflows == await conn.fetchval("SELECT count(*) - 1 FROM workflow_status")


PLANNER = """
@app.step
async def plan(state):
    await current().charge(5)
    note("paid")
    return {"tasks": [1, 2, 3]}
"""


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize(("budget", "each"), USES)
async def test_not_one_unit_is_overspent_by_several_worker_processes(app, env, conn, budget, each):
    flow = getattr(app.workflow("w"), budget)(300 * each + 1).then(planning(app)).start_agents("tasks", SELF)
    async with worker_processes(env.dsn, env.schema, source=PLANNER) as workers:
        for _ in range(3):
            await workers.start("--concurrency", 8)
        await eventually(lambda: conn.fetchval("SELECT count(*) = 3 FROM worker_status"), 60)
        run = await flow.dispatch()
        await all_have_ended(conn)
        paid = workers.ledger.entries("paid")
    assert (len(paid), (await run.status()).budget.tree_spend) == (300, 1500)
    assert len({entry.pid for entry in paid}) > 1


async def test_a_run_that_dispatches_itself_from_a_step_gets_no_fresh_budget(app):
    @app.step
    async def again(state):
        await flow.dispatch()

    flow = app.workflow("w").max_tree_cost_units(5).then(again)
    assert (await outcome(app, flow)).budget.tree_cost_units == 5
    assert len(await app.workflows.list(status="completed")) == 5


async def test_a_run_that_forks_itself_from_a_step_gets_no_fresh_budget(app):
    @app.step
    async def again(state):
        await app.workflows.get(current().workflow_id).fork(at=0)

    await outcome(app, app.workflow("w").max_tree_workflows(3).then(again))
    assert len(await app.workflows.list()) == 4


async def test_a_fork_keeps_the_count_of_the_children_started(app):
    leaf = app.workflow("leaf").end()
    flow = app.workflow("w").max_tree_workflows(3).start_workflows("items", leaf).wait_for_signal("go")
    fork = await (await flow.start_workflows("items", leaf).dispatch({"items": [1, 2]})).fork()
    with pytest.raises(BudgetExceeded, match="max_tree_workflows is 3, but 4"):
        await fork.signal("go")


async def test_recursion_with_no_user_code_stops_at_max_tree_workflows(app):
    status = await outcome(app, app.workflow("w").max_tree_workflows(6).run_workflow(SELF))
    assert_stopped_by(status, "max_tree_workflows", 6, 7)
    assert len(await app.workflows.list(status="failed")) == 7


async def test_deleting_ended_runs_gives_a_tree_nothing_back(app):
    plan = planning(app)
    child = app.workflow("child").wait_for_signal("go").then(plan)
    root = await outcome(
        app, app.workflow("w").max_tree_cost_units(3).then(plan).start_workflows("tasks", child)
    )
    await app.workflows.get(root.id).delete()
    with pytest.raises(BudgetExceeded, match="max_tree_cost_units is 3, but 4"):
        await app.signal(root.state["started_workflow_ids"][0], "go")


async def test_work_that_is_cancelled_gives_its_room_back(app):
    child = app.workflow("child").wait_for_signal("go").then(step_of(app, "work", cost_units=2))
    root = await outcome(
        app, app.workflow("w").max_tree_cost_units(3).start_workflows("items", child), {"items": [1, 2]}
    )
    first, second = map(app.workflows.get, root.state["started_workflow_ids"])
    await first.signal("go")
    with pytest.raises(BudgetExceeded, match="max_tree_cost_units is 3, but 4"):
        await second.signal("go")
    await first.cancel()
    await second.signal("go")
    assert (await settle(app, second)).budget.tree_cost_units == 2


@pytest.mark.parametrize("in_transaction", [False, True])
async def test_a_step_dispatches_all_or_none_and_a_repeated_key_counts_once(app, in_transaction):
    leaf = app.workflow("leaf").end()

    @app.step
    async def spawn(state):
        conn = await current().transaction() if in_transaction else None
        with pytest.raises(BudgetExceeded, match="max_tree_workflows is 2, but 3"):
            await app.workflows.dispatch_many([leaf.bind()] * 3, connection=conn)
        await leaf.dispatch(connection=conn)
        for _ in range(3):
            await leaf.idempotency_key("once").dispatch(connection=conn)
        await current().charge(1)

    status = await outcome(app, app.workflow("w").max_tree_workflows(2).then(spawn))
    assert (status.error, status.budget.tree_workflows) == (None, 2)
    assert len(await app.workflows.list(name="leaf", status="completed")) == 2


@pytest.mark.parametrize(("attempts", "ending", "descendants"), [(3, "completed", 2), (2, "failed", 0)])
async def test_runs_dispatched_in_a_transaction_that_rolled_back_do_not_count(
    app, attempts, ending, descendants
):
    leaf = app.workflow("leaf").end()

    @app.step(backoff=[0], max_attempts=attempts)
    async def spawn(state):
        await app.workflows.dispatch_many([leaf.bind()] * 2, connection=await current().transaction())
        if current().attempt < 3:
            raise ConnectionError

    async with app.worker():
        run = await app.workflow("w").max_tree_workflows(2).then(spawn).dispatch()
        await reaches(run, ending)
    assert (await settle(app, run)).budget.tree_workflows == descendants
    assert len(await app.workflows.list(name="leaf")) == descendants


async def test_uncommitted_descendants_count_against_their_siblings(app):
    leaf, is_dispatched, is_refused = app.workflow("leaf").end(), asyncio.Event(), asyncio.Event()

    @app.step
    async def first(state):
        await leaf.dispatch(connection=await current().transaction())
        is_dispatched.set()
        await is_refused.wait()

    @app.step
    async def second(state):
        await is_dispatched.wait()
        with pytest.raises(BudgetExceeded):
            await leaf.dispatch()
        is_refused.set()

    status = await outcome(app, app.workflow("w").max_tree_workflows(1).parallel([first, second]))
    assert (status.status, status.budget.tree_workflows) == ("completed", 1)


@pytest.mark.parametrize(("budget", "each"), USES)
async def test_a_failure_hook_that_starts_its_run_over_stops_at_the_tree_budget(app, budget, each):
    plan, alert = planning(app), app.workflow("alert").end()

    @app.step(max_attempts=1)
    async def start_over(state):
        await alert.dispatch()
        await flow.dispatch()

    crash = step_of(app, "crash", [])
    flow = (
        getattr(app.workflow("w"), budget)(2 * each)
        .then(plan)
        .then(crash, cost_units=0)
        .on_failure(start_over)
    )
    await outcome(app, flow)
    last, *earlier = await app.workflows.list(name="w")
    assert (len(plan.paid), len(earlier)) == (2, 2)
    assert f"to start run {last.id} over" in last.error
    assert len(await app.workflows.list(name="alert", status="completed")) == 3


async def test_a_tree_held_by_an_open_transaction_stalls_no_other_tree(app, conn):
    leaf, spawning = app.workflow("leaf").end(), asyncio.Event()

    @app.step
    async def spawn(state):
        spawning.set()
        await leaf.dispatch()

    child = app.workflow("child").wait_for_signal("go").then(spawn)
    flow = app.workflow("w").max_tree_workflows(9)
    root = await outcome(app, flow.start_workflows("items", child), {"items": [1, 2]})
    blocked, holder = map(app.workflows.get, root.state["started_workflow_ids"])
    await blocked.signal("go")
    await conn.execute("BEGIN")
    await holder.signal("go", connection=conn)
    async with app.worker():
        try:
            await spawning.wait()
            await (await flow.then(spawn).dispatch()).result(10)
        finally:
            await conn.execute("COMMIT")
        await asyncio.gather(blocked.result(20), holder.result(20))
    assert (await blocked.status()).budget.tree_workflows == 4


async def test_a_step_may_charge_after_signalling_its_own_tree_on_its_transaction(app):
    child = app.workflow("child").wait_for_signal("go").then(step_of(app, "work"))

    @app.step(timeout=3, max_attempts=1)
    async def wake(state):
        await app.signal(state["started_workflow_ids"][0], "go", connection=await current().transaction())
        await current().charge(1)

    flow = app.workflow("w").max_tree_spend(9).start_workflows("items", child).delay(0).then(wake)
    assert (await outcome(app, flow, {"items": [1]})).error is None
