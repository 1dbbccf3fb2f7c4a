import json
import os
import sys

import pytest

from tests.cli.processes import started

CHAT = """
    from contextlib import asynccontextmanager
    from queuety_async import Queuety

    @asynccontextmanager
    async def clients():
        raise AssertionError("the resources were entered")
        yield

    app = Queuety(resources=clients, group_cost_budgets={"declared": 3})

    @app.job
    async def unpublished(): ...

    @app.guard
    def is_editor(state, event):
        return event.payload["role"] == "editor"

    chat = app.machine("chat").state("review").on("approve", "done", guard=is_editor)
    chat = chat.state("done", terminal="completed")
    wait = app.workflow("wait").wait_for_signal("go")
"""


@pytest.fixture
def review(app):
    @app.step(cost_units=2)
    async def draft(state):
        return {"text": "hello"}

    @app.step(cost_units=3)
    async def publish(state):
        return {"published": True}

    return (
        app.workflow("review").version("v7").then(draft).wait_for_signal("approval", "review").then(publish)
    )


@pytest.fixture
async def run(app, review):
    """It waits for its approval."""
    run = await review.max_cost_units(80).idempotency_key("brief:42").tags(tenant="acme").dispatch({"n": 1})
    await app.worker().flush()
    return run


async def test_status_shows_the_version_hash_key_and_budget(queuety, run):
    status, shown = await run.status(), await queuety("workflow", "status", run.id)
    assert shown.row("definition_version") == "definition_version v7"
    assert shown.row("definition_hash").endswith(status.definition_hash)
    assert shown.row("idempotency_key") == "idempotency_key brief:42"
    assert shown.row("max_cost_units").startswith("max_cost_units 2 80")
    data = await queuety.json("workflow", "find", "brief:42")
    assert (data["id"], data["status"], data["budget"]["cost_units"]) == (run.id, "waiting_for_signal", 2)


async def test_an_export_is_the_apis_document(queuety, run):
    assert json.loads((await queuety("workflow", "export", run.id)).out) == await run.export()


async def test_runs_are_listed_by_tag_and_status(queuety, run, review):
    await review.tags(tenant="other").dispatch({})
    assert [each["id"] for each in await queuety.json("workflow", "list", "--tag", "tenant=acme")] == [run.id]
    assert "waiting_for_signal approval" in (
        await queuety("workflow", "list", "--status", "WAITING_FOR_SIGNAL")
    ).row("review")
    assert "NAME=VALUE" in await queuety.refusal("workflow", "list", "--tag", "acme")
    assert "running" in await queuety.refusal("workflow", "list", "--status", "stuck")


async def test_a_signal_moves_the_run_and_counts_once(queuety, app, run):
    signal = "workflow", "signal", run.id, "approval", '{"by": "ana"}', "--idempotency-key", "k"
    assert (await queuety(*signal)).out == f"Run {run.id} is running, at publish.\n"
    await app.worker().flush()
    assert "is completed" in (await queuety(*signal)).out
    assert (await queuety.json("workflow", "state", run.id))["review"] == {"by": "ana"}
    assert await queuety.json("workflow", "state", run.id, "--at", 0) == {"n": 1}
    assert '{"text": "hello"}' in (await queuety("workflow", "timeline", run.id)).row("draft")


async def test_a_run_is_paused_resumed_forked_cancelled_and_deleted(queuety, app, run):
    assert (await queuety.json("workflow", "pause", run.id))["status"] == "paused"
    assert (await queuety.json("workflow", "resume", run.id))["status"] == "waiting_for_signal"
    fork = await queuety.json("workflow", "fork", run.id, "--at", 1)
    assert fork["id"] != run.id
    assert fork["state"] == {"n": 1, "text": "hello"}
    assert "cancel it first" in await queuety.refusal("workflow", "delete", run.id)
    for run_id in (run.id, fork["id"]):
        assert (await queuety.json("workflow", "cancel", run_id))["status"] == "cancelled"
    await queuety("workflow", "delete", run.id)
    assert "--yes" in await queuety.refusal("workflow", "purge", "--status", "cancelled")
    assert await queuety.json("workflow", "purge", "--status", "cancelled", "-y") == {"deleted": 1}
    assert await app.workflows.list() == []


async def test_a_run_goes_on_after_its_limit_is_raised(queuety, app, review):
    run = await review.max_cost_units(1).max_spend(5).dispatch({})
    await app.worker().flush()
    assert (await run.status()).status == "failed"
    assert "max_cost_units" in await queuety.refusal("workflow", "set-limits", run.id, "max_cost=9")
    assert "whole number" in await queuety.refusal("workflow", "set-limits", run.id, "max_spend")
    await queuety("workflow", "set-limits", run.id, "max-cost-units=9", "max_spend=None")
    await queuety("workflow", "retry", run.id)
    await app.worker().flush()
    status = await run.status()
    assert (status.status, status.budget.max_cost_units, status.budget.max_spend) == (
        "waiting_for_signal",
        9,
        None,
    )


async def test_an_unknown_run_is_named(queuety, run):
    for command in ("status", "timeline", "export", "pause", "cancel", "fork", "diagram", "artifacts"):
        assert "77" in await queuety.refusal("workflow", command, 77)
    assert f"no machine {run.id}" in await queuety.refusal("machine", "status", run.id)
    assert "'nope'" in await queuety.refusal("workflow", "find", "nope")


async def test_a_diagram_comes_from_a_run(queuety, run):
    diagram = (await queuety("workflow", "diagram", run.id)).out
    assert diagram.startswith("flowchart TD\n")
    assert '["draft"]' in diagram


async def test_a_diagram_of_a_definition_needs_no_database(offline, write_module):
    module = write_module(CHAT)
    assert "approve if is_editor" in (await offline("machine", "diagram", f"{module}:chat")).out
    assert (
        "signal go"
        in (await offline.json("workflow", "diagram", "wait", "--app", f"{module}:app"))["mermaid"]
    )
    assert "not a Workflow" in await offline.refusal("workflow", "diagram", f"{module}:chat")


async def test_a_guard_comes_from_the_app_which_is_not_opened(queuety, app, write_module):
    @app.guard
    def is_editor(state, event): ...

    chat = app.machine("chat").state("review").on("approve", "done", guard=is_editor)
    machine = await chat.state("done", terminal="completed").dispatch({})
    assert "waiting_event review" in (await queuety("machine", "list")).row("chat")
    send, users = ("machine", "send", machine.id, "approve"), ("--app", write_module(CHAT))
    assert "is_editor" in await queuety.refusal(*send, '{"role": "editor"}')
    assert "no guard passed" in await queuety.refusal(*send, '{"role": "guest"}', *users)
    assert (await queuety.json(*send, '{"role": "editor"}', *users))["status"] == "completed"
    assert await queuety.json("handler", "list") == await queuety.json("group", "list") == []


async def test_a_signal_that_no_step_waits_for_says_so(queuety, run):
    assert "Its steps wait for: approval." in (await queuety("workflow", "signal", run.id, "aproval")).out
    assert "no step waits" not in (await queuety("workflow", "signal", run.id, "approval")).out


@pytest.mark.parametrize("flag", ["--status", "--name"])
async def test_an_empty_filter_is_refused(queuety, flag):
    assert "not ''" in await queuety.refusal("workflow", "list", flag, "")


async def test_a_guard_that_raises_gets_one_line(queuety, app, write_module):
    guard = app.guard(lambda state, event: True, name="is_editor")
    machine = await app.machine("chat").state("review").on("approve", "review", guard=guard).dispatch()
    refusal = await queuety.refusal("machine", "send", machine.id, "approve", "--app", write_module(CHAT))
    assert "KeyError: 'role'" in refusal


async def test_output_that_the_terminal_cannot_encode_is_spelled_out(queuety, run):
    async with started(
        "workflow", "status", run.id, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    ) as process:
        shown = (await process.communicate())[0]
    assert (process.returncode, b"\\u2591" in shown) == (0, True)


async def test_closed_streams_are_no_reason_to_fail(queuety, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", None)
        patch.setattr(sys, "stdout", None)
        answer = await queuety.run("workflow", "pause", run.id)
        sys.stdin.close()
        sys.stdout.close()
    assert (answer.code, (await run.status()).status) == (0, "paused")


async def test_runs_are_retried_cancelled_and_purged_by_the_filters_of_list(queuety, app):
    flow = app.workflow("fails").then(app.step(lambda state: 1 / 0, name="divide", max_attempts=1))
    await app.workflows.dispatch_many([flow.bind(), flow.tags(team="red").bind()])
    await app.worker().flush()

    red = "--tag", "team=red"
    assert await queuety.json("workflow", "retry", "--all", *red) == {"retried": 1}
    assert "--yes" in await queuety.refusal("workflow", "cancel", "--all", *red)
    assert await queuety.json("workflow", "cancel", "--all", *red, "--yes") == {"cancelled": 1}
    assert await queuety.json("workflow", "purge", "--status", "cancelled", *red, "-y") == {"deleted": 1}
    assert await app.workflows.count() == 1
