import html
import re

import pytest

from queuety_async import Abort
from queuety_async.monitoring import Monitor
from tests.dashboard.reading import words


async def test_a_job_is_cancelled_and_retried(app, post):
    @app.job
    async def work(): ...

    job = await work.dispatch()
    assert "it is pending" in await post(f"jobs/{job.id}/retry", 409)
    for verb, status in (("cancel", "cancelled"), ("retry", "pending")):
        await post(f"jobs/{job.id}/{verb}")
        assert (await job.status()).status == status
    await post(f"jobs/{job.id}/result", 404)


async def test_a_run_is_paused_resumed_signalled_and_retried_with_a_higher_limit(app, post):
    @app.step(cost_units=2)
    async def work(state): ...

    run = await app.workflow("w").max_cost_units(3).wait_for_signal("go").then(work).then(work).dispatch({})
    path = f"workflows/{run.id}"
    await post(f"{path}/pause")
    assert (await run.status()).status == "paused"
    await post(f"{path}/resume")
    assert "not valid JSON" in await post(f"{path}/signal", 400, name="go", payload="{by: ana}")
    await post(f"{path}/signal", name=" go ", payload='{"by": "ána"}')
    await app.worker().flush()
    assert (await run.status()).status == "failed"
    assert "is now 1,000" in await post(f"{path}/retry", name="max_cost_units", value="1,000")
    await app.worker().flush()
    assert await run.result(timeout=10) == {"by": "ána"}


async def test_a_machine_takes_an_event_and_is_cancelled(app, post):
    machine = await app.machine("m").state("a").on("go", "b").state("b").on("back", "a").dispatch({})
    assert "allowed are: go" in await post(f"machines/{machine.id}/signal", 409, name="back")
    await post(f"machines/{machine.id}/signal", name="go")
    await post(f"machines/{machine.id}/cancel")
    status = await machine.status()
    assert (status.current_state, status.status) == ("b", "cancelled")


async def test_a_budget_is_removed_only_by_its_own_action(app, open_app, post):
    await open_app(group_cost_budgets={"openai": 12})
    for verb, units, status, budget in (
        ("set", " 1,200 ", 200, 1200),
        ("set", "1,5", 400, 1200),
        ("set", "0", 400, 1200),
        ("set", "", 400, 1200),
        ("set", " ", 400, 1200),
        ("unset", "", 200, 12),
        ("unset", "", 409, 12),
    ):
        await post(f"budgets/{verb}", status, kind="group", name="openai", units=units)
        assert [usage.budget for usage in await Monitor(app).budgets()] == [budget]


@pytest.mark.parametrize("section", ["workflows", "machines"])
async def test_a_limit_is_removed_only_by_its_own_action(app, post, section):
    if section == "workflows":
        run = await app.workflow("w").max_spend(5).wait_for_signal("go").dispatch({})
    else:
        run = await app.machine("m").max_spend(5).state("a").on("go", "a").dispatch({})
    for verb, form, status, limit in (
        ("limit", {"value": " "}, 400, 5),
        ("limit", {"value": "9", "seen": "5"}, 200, 9),
        ("limit", {"value": "7", "seen": "5"}, 409, 9),
        ("remove-limit", {"seen": "5"}, 409, 9),
        ("remove-limit", {"seen": "9"}, 200, None),
    ):
        await post(f"{section}/{run.id}/{verb}", status, name="max_spend", **form)
        assert (await run.status()).budget.max_spend == limit


async def test_a_late_request_changes_nothing(app, post):
    @app.job
    async def job_that_fails():
        raise Abort("no")

    @app.step
    async def step_that_fails(state):
        raise Abort("no")

    job, run = await job_that_fails.dispatch(), await app.workflow("w").then(step_that_fails).dispatch({})
    for path, handle in ((f"jobs/{job.id}/retry", job), (f"workflows/{run.id}/retry", run)):
        await app.worker().flush()
        seen = (await handle.status()).finished_at.isoformat()
        await post(path, seen=seen)
        await app.worker().flush()
        assert "retried already" in await post(path, 409, seen=seen)
        assert await app.worker().flush() == 0

    machine = await app.machine("m").state("a").on("go", "b").state("b").on("go", "a").dispatch({})
    await post(f"machines/{machine.id}/signal", name="go", seen="a")
    assert "moved to the state 'b'" in await post(f"machines/{machine.id}/signal", 409, name="go", seen="a")

    await app.groups.set_budget("openai", 12)
    assert "changed to 12" in await post("budgets/set", 409, kind="group", name="openai", units="8", seen="")


async def test_a_signal_that_does_nothing_is_no_success(app, post):
    wait = app.workflow("w").wait_for_signal("approval", match_payload={"ok": True})
    path = f"workflows/{(await wait.dispatch({})).id}/signal"
    assert "no step waits for it. Its steps wait for: approval." in await post(path, 202, name="approve")
    assert 'contains {"ok":true}' in await post(path, 202, name="approval", payload='{"ok": false}')
    assert "is completed" in await post(path, name="approval", payload='{"ok": true}')


async def test_a_budget_for_a_name_that_nothing_uses_is_no_success(app, post):
    @app.job(concurrency_group="tenant:{tenant}")
    async def work(tenant: str): ...

    await work.dispatch("acme")
    for _ in range(2):
        assert "Did you mean tenant:acme?" in await post(
            "budgets/set", 202, kind="group", typed_name="acme", units="8"
        )
    await post("budgets/set", kind="group", typed_name=" tenant:acme ", units="8")
    await post("budgets/set", kind="group", typed_name="tenant:*", units="8")
    await post("budgets/set", kind="group", typed_name="tenant:new", units="8")


async def test_a_tree_is_cancelled_also_after_its_root_has_ended(app, post):
    child = app.workflow("child").wait_for_signal("go")
    root = (
        await app.workflow("root")
        .start_workflows("items", child)
        .wait_for_signal("go")
        .dispatch({"items": [1, 2, 3]})
    )
    await app.worker().flush()
    assert "3 runs under way below it" in await post(f"workflows/{root.id}/cancel", 202)
    assert "cancel the 3 runs below it" in await post(f"workflows/{root.id}/cancel", descendants="yes")
    await app.worker().flush()
    assert {run.status for run in await app.workflows.list()} == {"cancelled"}


async def test_a_guarded_event_names_the_option_that_brings_the_guard(open_app, post):
    own = await open_app()

    @own.guard
    def is_editor(state, event):
        return True

    machine = await own.machine("m").state("a").on("go", "a", guard=is_editor).dispatch({})
    assert "--app MODULE:app" in await post(f"machines/{machine.id}/signal", 409, name="go")


async def test_a_form_that_is_too_large_is_refused(post):
    assert "1 MiB" in await post("budgets/set", 413, kind="group", name="x" * 2**20)


async def test_resuming_what_a_pattern_has_paused_says_that_it_is_still_paused(post):
    await post("budgets/pause", 202, kind="group", name="tenant:*")
    assert "paused by the pattern" in await post("budgets/resume", 409, kind="group", name="tenant:acme")
    await post("budgets/resume", kind="group", name="tenant:*")
    assert "is not paused" in await post("budgets/resume", 409, kind="group", name="tenant:acme")


async def test_a_cancel_by_filter_touches_nothing_newer_and_no_more_than_was_shown(app, mount, post, work):
    @app.step(queue="a")
    async def step(state): ...

    await app.workflow("w").then(step).dispatch({})
    await app.jobs.dispatch_many(work.options(queue=queue).bind() for queue in "aab")
    client = await mount(actions=True)
    [link] = re.findall(r'href="([^"]*all/jobs/cancel[^"]*)"', (await client.get("jobs?queue=a")).text)
    await work.options(queue="a").dispatch()
    review = await client.get(f"http://localhost{html.unescape(link)}")
    form = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', review.text))
    assert "Cancel 2 jobs" in words(review)
    assert "2 now match" in await post("all/jobs/cancel", 409, **form | {"seen": "1"})
    assert [await post("all/jobs/cancel", **form) for _ in range(2)] == [
        "Cancelled 2 jobs.",
        "Cancelled 0 jobs.",
    ]
    assert await app.jobs.count(status="pending") == 3


async def test_runs_are_retried_and_cancelled_by_filter(app, post):
    @app.step
    async def fail(state):
        raise Abort("no")

    @app.step
    async def undo(state): ...

    await app.workflow("plain").then(fail).dispatch({})
    last = await app.workflow("undone").then(fail, compensate=undo).dispatch({})
    await app.worker().flush()
    bound = {"before": str(last.id + 1)}
    assert "Retried 1 run. 1 could not" in await post(
        "all/workflows/retry", 202, status="failed", seen="2", **bound
    )
    assert "Cancelled 1 run." in await post("all/workflows/cancel", descendants="yes", seen="1", **bound)
    await post("all/machines/retry", 400, status="failed", **bound)
