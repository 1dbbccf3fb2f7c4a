"""What lives long, or is repeated without end, leaves no growing trail."""

from datetime import timedelta

import pytest

from queuety_async import Abort, NotFound, current
from tests.workflows.scenes import settle, step_of

EIGHT_DAYS = timedelta(days=8)


@pytest.fixture
def sweep(app, env):
    async def sweep(by=app):
        await env.advance(EIGHT_DAYS)
        await by.worker().flush()

    return sweep


async def rows(conn, *tables):
    return [await conn.fetchval(f"SELECT count(*) FROM {table}") for table in tables]


@pytest.fixture
def busy_machine(app):
    """For each event it counts, emits, and dispatches a run that has limits of its own."""
    child = app.workflow("child").then(step_of(app, "work"))

    @app.step
    async def act(state, event):
        await current().emit("working")
        count = state["count"] + 1
        await child.max_spend(count).max_tree_spend(count).dispatch()
        return {"count": count, "notes": [*state["notes"], "n" * 100]}

    return app.machine("busy").state("idle").on("go", "acting").state("acting").action(act).on("go", "acting")


async def test_a_machine_that_lives_on_loses_its_old_history_children_and_definitions(
    app, conn, sweep, busy_machine
):
    machine = await busy_machine.dispatch({"count": 0, "notes": []})
    for number in range(40):
        await machine.send("go", idempotency_key="first" if number == 0 else None)
    await app.worker().flush()
    state = await machine.state_at(40)
    await sweep()

    assert await rows(conn, "runs", "definitions", "trees", "history") == [1, 1, 0, 21]
    assert max(await rows(conn, "finished_jobs", "chunks", "signals")) <= 11
    assert [entry.kind for entry in await machine.timeline()][:2] == ["started", "trimmed"]
    assert (await machine.state_at(40), await machine.state_at(0)) == (state, {"count": 0, "notes": []})
    with pytest.raises(NotFound, match="retention"):
        await machine.state_at(2)

    await machine.send("go", idempotency_key="first")
    await machine.send("go")
    assert (await settle(app, machine)).state["count"] == 41


async def test_a_workflow_that_loops_keeps_only_the_children_that_its_state_names(app, sweep):
    flow = (
        app.workflow("loop")
        .start_workflows("items", app.workflow("child").end(), "ids", name="start")
        .wait_for_signal("go")
        .wait_for_workflows("ids", result_key="results", forget=["results"])
        .repeat_until("start", "done")
    )
    run = await flow.dispatch({"items": ["a", "b"]})
    for _ in range(15):
        await run.signal("go")
    ids = (await settle(app, run)).state["ids"]
    await sweep()

    assert sorted(child.id for child in await app.workflows.list(name="child")) == ids
    fork = await run.fork()
    for each in (fork, run):
        await each.signal("go", {"done": True})
        status = await settle(app, each)
        assert (status.status, status.error) == ("completed", None)


async def test_cancelled_work_goes_and_failures_and_keys_stay_unless_given_a_retention(app, open_app, sweep):
    @app.job
    async def broken():
        raise Abort("no")

    @app.step
    async def breaks(state):
        raise Abort("no")

    waits = app.workflow("waits").wait_for_signal("go")
    await (await broken.options(delay=60).dispatch()).cancel()
    await (await waits.idempotency_key("key").dispatch()).cancel()
    await (await waits.on_cancel(breaks).dispatch()).cancel()
    await broken.dispatch()
    await app.workflow("fails").then(breaks).dispatch()
    await app.worker().flush()

    await sweep()
    assert [run.status for run in await app.workflows.list()] == ["failed", "cancelled"]
    assert [job.status for job in await app.jobs.list()] == ["buried"] * 3
    assert await app.workflows.find(idempotency_key="key") is not None

    await sweep(await open_app(failure_retention=timedelta(days=10), key_retention=timedelta(days=20)))
    assert (await app.workflows.list(), await app.jobs.list()) == ([], [])
    assert await app.workflows.find(idempotency_key="key") is not None

    await sweep(await open_app(key_retention=timedelta(days=20)))
    assert await app.workflows.find(idempotency_key="key") is None


async def test_a_definition_stays_for_a_waiting_run_and_for_the_children_that_it_may_start(
    app, open_app, sweep
):
    child = app.workflow("child").run_workflow(app.workflow("grandchild").end())
    run = await app.workflow("parent").wait_for_signal("go").run_workflow(child).dispatch()
    await sweep()
    await sweep()

    await run.signal("go")
    assert (await settle(await open_app(), run)).status == "completed"


async def test_a_definition_stays_for_a_dispatch_that_is_not_committed_yet(app, conn, sweep):
    async with conn.transaction():
        run = await app.workflow("flow").wait_for_signal("go").dispatch(connection=conn)
        await sweep()
    assert (await run.status()).name == "flow"


@pytest.mark.parametrize("isolation", [None, "read_committed", "repeatable_read"])
async def test_a_definition_that_a_restore_has_lost_is_stored_again_with_its_limits(app, conn, isolation):
    @app.step
    async def spend(state):
        await current().charge(200)

    flow = app.workflow("parent").run_workflow(app.workflow("child").max_spend(50).then(spend))
    await (await flow.dispatch()).cancel()
    await conn.execute("TRUNCATE definitions, runs, jobs, history, waits, inbox")

    if isolation is None:
        run = await flow.dispatch()
    else:
        async with conn.transaction(isolation=isolation):
            run = await flow.dispatch(connection=conn)
    assert "max_spend is 50, but 200" in (await settle(app, run)).error


async def test_a_run_that_dispatches_itself_counts_against_one_tree(app, conn):
    @app.step
    async def again(state):
        await flow.dispatch()

    flow = app.workflow("flow").max_tree_workflows(30).then(again)
    await flow.dispatch()
    await app.worker().flush()

    [last] = await app.workflows.list(status="failed")
    assert "max_tree_workflows is 30, but 31" in last.error
    assert await rows(conn, "runs", "trees") == [31, 1]


async def test_a_tighter_limit_in_a_later_generation_still_holds(app):
    @app.step
    async def again(state):
        await flow.max_tree_workflows(2).dispatch()

    flow = app.workflow("flow").then(again)
    await flow.max_tree_workflows(30).dispatch()
    await app.worker().flush()
    assert len(await app.workflows.list()) == 4


@pytest.mark.slow
async def test_a_run_with_very_many_jobs_is_deleted_in_batches(app, conn, sweep):
    branch = app.step(lambda state, item: None, name="branch")
    run = await app.workflow("wide").for_each("items", branch).dispatch({"items": [0] * 11_000})
    await run.cancel()
    await sweep()
    assert await rows(conn, "runs", "finished_jobs") == [0, 0]
