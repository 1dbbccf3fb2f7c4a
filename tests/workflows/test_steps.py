import asyncio
from dataclasses import dataclass
from datetime import date, timedelta

import msgspec
import pydantic
import pytest

from queuety_async import END, Abort, BudgetExceeded, InvalidPayload, WorkflowFailed, current
from tests.support.waiting import reaches
from tests.workflows.scenes import assert_stopped_by, branch_of, outcome, retried, settle, step_of


def counting(app):
    return step_of(app, "count", lambda state: {"n": state["n"] + 1})


async def test_outputs_are_merged_key_by_key(app):
    first, second = step_of(app, "first", {"a": {"x": 1}, "b": 1}), step_of(app, "second", {"a": {"y": 2}})
    run = await app.workflow("w").then(first).then(second).then(step_of(app, "silent")).dispatch({"z": 0})
    await app.worker().flush()
    assert list((await run.result()).items()) == [("z", 0), ("a", {"y": 2}), ("b", 1)]
    assert second.calls == [{"z": 0, "a": {"x": 1}, "b": 1}]


async def test_odd_values_pass_through_every_kind_of_merge(app):
    odd = {"nul\0": "a\0b", "big": 10**30, "tiny": 5e-324, "żółć": '"\\', "nested": {"_ok": 1}}
    child = app.workflow("child").then(step_of(app, "echo", lambda state: {"child\0": state["odd"]}))
    run = await app.workflow("w").wait_for_signal("go", "odd").run_workflow(child).dispatch(odd)
    await run.signal("go", odd)
    assert (await settle(app, run)).state == odd | {"odd": odd, "child\0": odd}


async def test_a_step_is_retried_and_then_fails_the_run_with_its_error(app):
    broken = step_of(app, "broken", lambda state: 1 / 0, max_attempts=2, backoff=[0])
    run = await app.workflow("w").then(broken).dispatch()
    async with app.worker():
        with pytest.raises(WorkflowFailed, match="'broken' failed: ZeroDivisionError"):
            await run.result(timeout=20)
    assert len(broken.calls) == 2


async def test_next_step_jumps_and_end_completes(app):
    skipped = step_of(app, "skipped")
    flow = (
        app.workflow("w")
        .then(step_of(app, "route", {"_next_step": "chosen", "a": 1}))
        .then(skipped)
        .then(step_of(app, "chosen", {"_next_step": END, "b": 2}))
        .then(skipped)
    )
    status = await outcome(app, flow)
    assert (status.status, status.state, skipped.calls) == ("completed", {"a": 1, "b": 2}, [])


async def test_steps_after_end_are_reached_only_by_a_jump(app):
    route = step_of(app, "route", lambda state: {"_next_step": state["to"]})
    flow = app.workflow("w").then(route).end().then(step_of(app, "rescue", {"rescued": True}))
    assert (await outcome(app, flow, {"to": None})).state == {"to": None}
    assert (await outcome(app, flow, {"to": "rescue"})).state["rescued"]


async def test_a_jump_to_no_step_fails_the_run_and_names_it(app):
    status = await outcome(app, app.workflow("w").then(step_of(app, "route", {"_next_step": "nowhere"})))
    assert status.status == "failed"
    assert "'route' asked for the next step 'nowhere'" in status.error


@pytest.mark.parametrize("key", ["_secret", "_next_step"])
async def test_a_reserved_key_is_refused_in_an_initial_state_and_a_signal(app, key):
    flow = app.workflow("w").wait_for_signal("go")
    with pytest.raises(InvalidPayload, match=key):
        await flow.dispatch({key: 1})
    run = await flow.dispatch()
    with pytest.raises(InvalidPayload, match=key):
        await run.signal("go", {key: 1})
    assert [status.status for status in await app.workflows.list()] == ["waiting_for_signal"]


@pytest.mark.parametrize(
    ("output", "message"),
    [({"_secret": 1}, "'_secret'"), ([1], "must be a dict"), ({"x": float("nan")}, "$.x")],
)
async def test_an_output_that_cannot_be_merged_fails_the_run_with_no_retry(app, output, message):
    step = step_of(app, "odd", output)
    status = await outcome(app, app.workflow("w").then(step))
    assert (status.status, status.state, len(step.calls)) == ("failed", {}, 1)
    assert message in status.error


class StructOrder(msgspec.Struct):
    due: date


@dataclass
class DataOrder:
    due: date


class ModelOrder(pydantic.BaseModel):
    due: date


@pytest.mark.parametrize("kind", [StructOrder, DataOrder, ModelOrder])
async def test_typed_state_is_read_as_its_type_and_unknown_keys_are_kept(app, kind):
    @app.step
    async def postpone(state: kind) -> kind:
        return kind(due=state.due + timedelta(days=1))

    flow = app.workflow("w").then(postpone)
    assert (await outcome(app, flow, {"due": "2030-01-01", "x": 1})).state == {"due": "2030-01-02", "x": 1}
    assert (await outcome(app, flow, kind(due=date(2030, 1, 5)))).state == {"due": "2030-01-06"}
    misfit = await outcome(app, flow, {"due": "soon"})
    assert misfit.status == "failed"
    assert "due" in misfit.error


async def test_a_plain_function_can_be_a_step(app):
    @app.step
    def whoami(state):
        return {"run": current().workflow_id, "step": current().step_name}

    status = await outcome(app, app.workflow("w").then(whoami, name="me"))
    assert status.state == {"run": status.id, "step": "me"}


async def test_forget_drops_keys_once_the_step_completes(app):
    use = step_of(app, "use", {"scratch": 1, "kept": 2})
    flow = app.workflow("w").then(use, forget=["raw", "scratch", "absent"]).end(forget="other")
    assert (await outcome(app, flow, {"raw": "x", "other": 1})).state == {"kept": 2}
    assert use.calls == [{"raw": "x", "other": 1}]


async def test_parallel_runs_side_by_side_and_merges_in_declared_order(app):
    second_is_done = asyncio.Event()

    @app.step
    async def slow(state):
        await second_is_done.wait()
        return {"who": "slow", "slow": 1}

    quick = step_of(app, "quick", lambda state: second_is_done.set() or {"who": "quick"})
    status = await outcome(app, app.workflow("w").parallel([slow, quick]))
    assert status.state == {"who": "quick", "slow": 1}
    assert (status.budget.transitions, status.budget.cost_units) == (1, 2)


async def test_parallel_fails_if_any_part_does_and_merges_nothing(app):
    @app.step
    async def bad(state):
        raise Abort("no stock")

    status = await outcome(app, app.workflow("w").parallel([step_of(app, "good", {"a": 1}), bad]))
    assert (status.status, status.state) == ("failed", {})
    assert "no stock" in status.error


async def test_a_delay_holds_no_job_and_ends_by_the_clock(app, env):
    run = await app.workflow("w").delay(timedelta(days=2)).then(step_of(app, "after")).dispatch()
    await env.advance(timedelta(days=1))
    assert (await settle(app, run)).current_step_name == "delay"
    assert await app.jobs.list() == []
    await env.advance(timedelta(days=1))
    status = await settle(app, run)
    assert (status.status, status.budget.transitions, status.budget.cost_units) == ("completed", 2, 1)


async def test_repeat_until_may_jump_max_iterations_times_and_no_more(app):
    flow = app.workflow("w").then(counting(app)).repeat_until("count", "n", 3, max_iterations=2)
    assert (await outcome(app, flow, {"n": 0})).status == "completed"
    status = await outcome(app, flow, {"n": -1})
    assert_stopped_by(status, "max_iterations", 2, 3)
    assert status.state == {"n": 2}


async def test_a_jump_that_a_limit_refused_is_not_counted(app):
    flow = app.workflow("w").then(counting(app)).repeat_until("count", "n", 2, max_iterations=1)
    stopped = await outcome(app, flow.max_transitions(1), {"n": 0})
    assert (await retried(app, stopped, max_transitions=None)).status == "completed"


async def test_a_condition_decides_a_loop_and_has_a_cost(app):
    enough = step_of(app, "enough", lambda state: state["n"] >= 2)
    flow = app.workflow("w").then(counting(app)).repeat_until("count", condition=enough, cost_units=10)
    status = await outcome(app, flow, {"n": 0})
    assert (status.status, status.state, status.budget.cost_units) == ("completed", {"n": 2}, 22)


async def test_an_inner_loop_counts_afresh_on_each_pass_of_an_outer_one(app):
    count = step_of(app, "count", lambda state: {"n": state["n"] + 1, "even": state["n"] % 2 == 1})
    flow = app.workflow("w").then(count).repeat_until("count", "even", max_iterations=1)
    status = await outcome(app, flow.repeat_until("count", "n", 6), {"n": 0})
    assert (status.status, status.state["n"]) == ("completed", 6)


async def test_a_deadline_counts_waits(app, env):
    run = await app.workflow("w").must_complete_within(60).wait_for_signal("go").dispatch()
    await env.advance(61)
    assert "must_complete_within is 60 seconds" in (await settle(app, run)).error


async def hints(app):
    jobs = sorted(await app.jobs.list(), key=lambda job: job.id)
    return [(job.queue, job.concurrency_group, job.concurrency_limit, job.cost_units) for job in jobs]


async def test_each_hint_comes_from_the_step_then_the_handler_then_the_defaults(app):
    own = step_of(app, "own", concurrency_group="handler", cost_units=5)
    flow = app.workflow("w").then(own, cost_units=2).then(own).then(step_of(app, "bare"))
    await outcome(app, flow.defaults(queue="q", concurrency_group="flow", concurrency_limit=4, cost_units=3))
    assert await hints(app) == [("q", "handler", 4, 2), ("q", "handler", 4, 5), ("q", "flow", 4, 3)]


async def test_templates_are_filled_from_the_state_and_the_item(app):
    @app.step(concurrency_group="tenant:{tenant}", cost_units="{item.size}")
    async def embed(state, item):
        return None

    flow = app.workflow("w").then(step_of(app, "plan"), cost_units="{weight}").for_each("docs", embed)
    state = {"tenant": "acme", "weight": 7, "item": {"size": 99}, "docs": [{"size": 2}, {"size": 3}]}
    assert (await outcome(app, flow, state)).budget.cost_units == 12
    assert [hint[1::2] for hint in await hints(app)] == [(None, 7), ("tenant:acme", 2), ("tenant:acme", 3)]


@pytest.mark.parametrize("state", [{}, {"weight": 0}, {"weight": -5}, {"weight": 1.5}, {"weight": None}])
async def test_a_template_that_gives_no_positive_cost_fails_the_run_unspent(app, state):
    step = step_of(app, "plan", cost_units="{weight}")
    status = await outcome(app, app.workflow("w").then(step), state)
    assert (status.status, step.calls) == ("failed", [])
    assert "'plan'" in status.error
    assert "weight" in status.error


async def test_a_free_step_passes_a_full_budget(app):
    await app.groups.set_budget("api", 1)
    started, release = asyncio.Event(), asyncio.Event()

    @app.job(concurrency_group="api")
    async def hog():
        started.set()
        await release.wait()

    async with app.worker():
        await hog.dispatch()
        await started.wait()
        free = app.workflow("w").then(step_of(app, "free"), concurrency_group="api", cost_units=0)
        status = await reaches(await free.dispatch(), "completed")
        release.set()
    assert status.budget.cost_units == 0


async def test_a_workflow_with_a_step_that_could_never_start_is_refused_at_dispatch(app):
    await app.groups.set_budget("api", 4)
    child = app.workflow("child").for_each("items", branch_of(app), concurrency_group="api", cost_units=5)
    with pytest.raises(BudgetExceeded, match="'branch' in group 'api'"):
        await app.workflow("w").wait_for_signal("go").run_workflow(child).dispatch()
    assert await app.workflows.list() == []


class Aliased(pydantic.BaseModel):
    retry_count: int = pydantic.Field(alias="retryCount")


async def test_a_state_dispatched_by_alias_does_not_hide_what_a_step_returned(app):
    @app.step
    async def count(state: Aliased) -> Aliased:
        return Aliased(retryCount=state.retry_count + 1)

    status = await outcome(app, app.workflow("w").then(count).then(count), {"retryCount": 0})
    assert status.state["retry_count"] == 2


@dataclass
class Counted:
    tries: int = 0
    name: str = ""


async def test_a_typed_state_that_is_returned_brings_its_defaults(app):
    @app.step
    async def keep(state: Counted) -> Counted:
        return state

    status = await outcome(app, app.workflow("w").then(keep), {"name": "a"})
    assert status.state == {"name": "a", "tries": 0}
