"""Two versions of the user's code, or two releases, share one database."""

import asyncio
import json

import pytest

from queuety_async import InvalidTransition
from tests.support.waiting import eventually, holds_someone_up
from tests.workflows.scenes import outcome, settle, step_of

WAITS = "It waits for a worker that can move it."

LATER_DEFINITIONS = {
    "kind": lambda stored: stored["steps"][-1].update(kind="teleport"),
    "step field": lambda stored: stored["steps"][-1].update(teleport=True),
    "option": lambda stored: stored["steps"][-1]["work"].update(options={"teleport": 1}),
    "field": lambda stored: stored.update(teleport=True),
    "limit": lambda stored: stored.update(limits={"max_teleports": 1}),
}


async def store_as_a_later_release(conn, flow, change):
    """Returns a function that puts back the document that this release understands."""
    stored = json.loads(flow.definition.document)
    change(stored)
    update = "UPDATE definitions SET document = $2 WHERE hash = $1"
    await conn.execute(update, flow.definition_hash, json.dumps(stored))
    return lambda: conn.execute(update, flow.definition_hash, flow.definition.document)


@pytest.mark.parametrize("what", LATER_DEFINITIONS)
async def test_a_step_of_an_unknown_definition_is_not_started_and_blocks_nothing(app, open_app, conn, what):
    group = {"concurrency_group": "serial", "concurrency_limit": 1}
    first = step_of(app, "first", **group)
    flow = app.workflow("flow").then(first).then(step_of(app, "last"))
    run = await flow.dispatch()
    await store_as_a_later_release(conn, flow, LATER_DEFINITIONS[what])
    old = await open_app()
    old_first = step_of(old, "first", **group)
    neighbour = await old.job(lambda: "ran", name="neighbour", **group).dispatch()

    await old.worker().flush()
    assert (await neighbour.result(0), old_first.calls) == ("ran", [])
    status = await run.status()
    assert (status.status, status.error.startswith(WAITS), "teleport" in status.error) == (
        "running",
        True,
        True,
    )

    status = await settle(app, run)  # This app has the definition as it understands it.
    assert (status.status, status.error, len(first.calls)) == ("completed", None, 1)
    assert {job.attempts for job in await app.jobs.list(workflow_id=run.id)} == {1}


@pytest.mark.parametrize("later", [{"teleports": 2}, {"limits": {"max_teleports": 2}}])
async def test_a_run_with_an_unknown_field_is_left_as_it_is(app, conn, later):
    work = step_of(app, "work")
    run = await app.workflow("flow").then(work).dispatch()
    progress = await conn.fetchval(
        "UPDATE runs SET progress = progress::jsonb || $1::jsonb RETURNING progress", json.dumps(later)
    )

    assert "teleports" in (await settle(app, run)).error
    with pytest.raises(Exception, match="later release"):
        await run.signal("go")
    assert (work.calls, await conn.fetchval("SELECT progress FROM runs")) == ([], progress)


async def test_due_runs_that_a_worker_cannot_move_say_so_and_crowd_out_no_other(app, open_app, env, conn):
    later = app.workflow("later").delay(10).then(step_of(app, "work"))
    stuck = await app.workflows.dispatch_many(later.bind() for _ in range(600))
    await store_as_a_later_release(conn, later, LATER_DEFINITIONS["kind"])
    other = await app.workflow("other").delay(20).dispatch()
    await env.advance(30)

    await (await open_app()).worker().flush()
    assert (await other.status()).status == "completed"
    assert all(run.error.startswith(WAITS) for run in await app.workflows.list(name="later", limit=1000))

    await app.worker().flush()
    assert len(await app.workflows.list(name="later", status="completed", limit=1000)) == len(stuck)


def review(app, output, guard):
    calls = []

    @app.step
    async def assess(state, event):
        calls.append(event.name)
        return output

    machine = app.machine("review").state("assessing").action(assess)
    return machine.on("approve", "approved", guard=guard).state("approved", terminal="completed"), calls


@pytest.mark.parametrize("output", [None, {"_event": "approve"}], ids=["sent", "returned"])
async def test_a_worker_without_a_guard_leaves_the_machine_to_one_that_has_it(app, open_app, output):
    machine, calls = review(app, output, app.guard(lambda state, event: True, name="is_new"))
    old = await open_app()
    _, old_calls = review(old, output, None)
    running = await machine.dispatch()
    if output is None:
        await running.send("approve")

    await old.worker().flush()
    status = await running.status()
    assert (status.status, old_calls, "is_new" in status.error) == ("running", [], True)
    assert ((await settle(app, running)).status, calls) == ("completed", ["start"])


async def test_a_jump_that_only_the_newer_definition_allows_waits_for_the_older_code(app, open_app):
    flow = app.workflow("flow").then(step_of(app, "route")).then(step_of(app, "ship"))
    run = await flow.dispatch()
    new = await open_app()
    route = step_of(new, "route", {"_next_step": "inspect"})
    new.workflow("flow").then(route).then(step_of(new, "inspect")).then(step_of(new, "ship"))

    await new.worker().flush()
    status = await run.status()
    assert (status.status, "'inspect'" in status.error, len(route.calls)) == ("running", True, 1)
    assert (await settle(app, run)).status == "completed"


async def test_a_jump_to_a_step_that_no_version_has_fails_the_run(app):
    app.workflow("another").then(step_of(app, "inspekt"))
    status = await outcome(app, app.workflow("flow").then(step_of(app, "route", {"_next_step": "inspekt"})))
    assert (status.status, "none of that name" in status.error) == ("failed", True)


@pytest.mark.parametrize("verdict", [False, KeyError("amount")], ids=["refuses", "raises"])
async def test_a_guard_that_refuses_or_raises_runs_once_and_refuses_the_event(app, verdict):
    calls = []

    @app.guard
    def is_small(state, event):
        calls.append(event.name)
        if verdict:
            raise verdict
        return verdict

    machine = await app.machine("m").state("open").on("pay", "paid", guard=is_small).state("paid").dispatch()
    with pytest.raises(InvalidTransition, match="KeyError.*is_small" if verdict else "no guard passed"):
        await machine.send("pay")
    assert (calls, (await machine.status()).current_state) == (["pay"], "open")


async def test_a_guard_runs_once_while_its_machine_is_busy(app, conn):
    calls = []
    guard = app.guard(lambda state, event: calls.append(event.name) or True, name="notes")
    machine = await app.machine("m").state("open").on("pay", "paid", guard=guard).state("paid").dispatch()
    async with asyncio.TaskGroup() as tasks, conn.transaction():
        await conn.execute("SELECT FROM runs FOR UPDATE")
        tasks.create_task(machine.send("pay"))
        await eventually(lambda: calls)
        await holds_someone_up(conn)
    assert (calls, (await machine.status()).current_state) == (["pay"], "paid")
