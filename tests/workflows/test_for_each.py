import asyncio

import pytest

from queuety_async import END, Abort, current
from tests.support.waiting import eventually
from tests.workflows.scenes import branch_of, outcome, retried, step_of


async def test_all_gives_every_result_in_index_order(app):
    last_is_done = asyncio.Event()

    @app.step
    async def tag(state, item):
        await last_is_done.wait() if item == "a" else last_is_done.set()
        return {"at": current().index, "for": state["who"]}

    status = await outcome(
        app, app.workflow("w").for_each("items", tag, "out"), {"items": ["a", "b"], "who": 1}
    )
    assert status.state["out"] == {
        "mode": "all",
        "total": 2,
        "succeeded": 2,
        "failed": 0,
        "winner": None,
        "results": [
            {"index": 0, "item": "a", "output": {"at": 0, "for": 1}},
            {"index": 1, "item": "b", "output": {"at": 1, "for": 1}},
        ],
        "failures": [],
    }


async def test_settled_waits_for_all_and_lists_the_failures(app):
    flow = app.workflow("w").for_each("items", branch_of(app), "out", mode="settled")
    status = await outcome(app, flow, {"items": [-1, 5, -2]})
    out = status.state["out"]
    assert (out["succeeded"], out["failed"], status.budget.cost_units) == (1, 2, 1)
    assert out["results"] == [{"index": 1, "item": 5, "output": 10}]
    assert [(each["index"], each["item"]) for each in out["failures"]] == [(0, -1), (2, -2)]
    assert "bad item -2" in out["failures"][1]["error"]


@pytest.mark.parametrize(
    ("options", "wins"), [({"mode": "first_success"}, 1), ({"mode": "quorum", "quorum": 2}, 2)]
)
async def test_leftovers_are_cancelled_once_the_mode_is_met(app, options, wins):
    straggles, is_stopped = asyncio.Event(), asyncio.Event()

    @app.step
    async def race(state, item):
        if item == "slow":
            straggles.set()
            try:
                await asyncio.Future()
            finally:
                is_stopped.set()
        await straggles.wait()
        return item

    flow = app.workflow("w").for_each("items", race, "out", **options)
    status = await outcome(app, flow, {"items": ["slow"] + ["quick"] * wins})
    out = status.state["out"]
    assert is_stopped.is_set()
    assert (out["succeeded"], out["failed"], status.budget.cost_units) == (wins, 0, wins)
    assert out["winner"] == ({"index": 1, "item": "quick", "output": "quick"} if wins == 1 else None)


@pytest.mark.parametrize(
    ("options", "items", "message"),
    [
        ({}, [1, -1], "bad item -1"),
        ({"mode": "first_success"}, [-1, -2], "needs 1 of 2 to succeed, and 2 failed"),
        ({"mode": "quorum", "quorum": 2}, [-1, 1, -2], "needs 2 of 3 to succeed, and 2 failed"),
        ({"mode": "quorum", "quorum": 2}, [1], "too few items"),
        ({"mode": "first_success"}, [], "too few items"),
    ],
)
async def test_the_run_fails_once_the_mode_cannot_be_met(app, options, items, message):
    status = await outcome(
        app, app.workflow("w").for_each("items", branch_of(app), **options), {"items": items}
    )
    assert status.status == "failed"
    assert message in status.error


@pytest.mark.parametrize("mode", ["all", "settled"])
async def test_an_empty_list_meets_all_and_settled(app, mode):
    status = await outcome(
        app, app.workflow("w").for_each("items", branch_of(app), "out", mode=mode), {"items": []}
    )
    assert (status.status, status.state["out"]["total"], status.state["out"]["results"]) == (
        "completed",
        0,
        [],
    )


@pytest.mark.parametrize("state", [{}, {"items": "abc"}, {"items": {"a": 1}}, {"items": None}])
async def test_a_missing_key_or_a_non_list_fails_the_run_and_names_the_key(app, state):
    status = await outcome(app, app.workflow("w").for_each("items", branch_of(app)), state)
    assert status.status == "failed"
    assert "needs a list under 'items'" in status.error


def summing(app, **more):
    @app.step
    async def total(state, aggregate):
        return {"sum": sum(result["output"] for result in aggregate["results"]), **more}

    return total


@pytest.mark.parametrize(
    ("options", "items", "total"),
    [
        ({}, [1, 2], 6),
        ({}, [], 0),
        ({"mode": "settled"}, [1, -1, 2], 6),
        ({"mode": "first_success"}, [-1, 4, 5], 8),
        ({"mode": "quorum", "quorum": 2}, [1, -1, 2, 9], 6),
    ],
)
async def test_a_reducer_gets_the_aggregate_which_stays_out_of_the_state(app, options, items, total):
    flow = app.workflow("w").for_each("items", branch_of(app), reducer=summing(app), **options)
    status = await outcome(app, flow, {"items": items}, concurrency=1)
    assert (status.state, status.budget.transitions) == ({"items": items, "sum": total}, 1)


async def test_a_reducer_may_jump_and_keep_the_aggregate(app):
    skipped = step_of(app, "skipped")
    flow = app.workflow("w").for_each("items", branch_of(app), "out", reducer=summing(app, _next_step=END))
    status = await outcome(app, flow.then(skipped), {"items": [1, 2]})
    assert (status.state["sum"], len(status.state["out"]["results"]), skipped.calls) == (6, 2, [])


async def test_each_branch_is_retried_on_its_own(app):
    seen = []

    @app.step(backoff=[0])
    async def flaky(state, item):
        seen.append(item)
        if item == "b" and current().attempt == 1:
            raise ConnectionError

    async with app.worker():
        await (await app.workflow("w").for_each("items", flaky).dispatch({"items": ["a", "b"]})).result(20)
    assert sorted(seen) == ["a", "b", "b"]


async def test_the_status_shows_progress_meanwhile(app):
    release = asyncio.Event()

    @app.step
    async def part(state, item):
        if item == "bad":
            raise Abort("bad")
        if item == "slow":
            await release.wait()

    async def shows_two_ended():
        status = await run.status()
        return (status.parts_total, status.parts_succeeded, status.parts_failed) == (3, 1, 1)

    run = (
        await app.workflow("w")
        .for_each("items", part, mode="settled")
        .dispatch({"items": ["slow", "ok", "bad"]})
    )
    async with app.worker():
        await eventually(shows_two_ended)
        release.set()
        await run.result(20)


async def test_a_loop_runs_the_branches_afresh(app):
    branch = branch_of(app)
    advance = step_of(app, "advance", lambda state: {"items": [7], "done": state["items"] == [7]})
    flow = app.workflow("w").for_each("items", branch, "out").then(advance).repeat_until("branch", "done")
    status = await outcome(app, flow, {"items": [1, 2]})
    assert sorted(branch.calls) == [1, 2, 7]
    assert status.state["out"]["results"] == [{"index": 0, "item": 7, "output": 14}]


async def test_retry_reruns_only_the_branches_that_did_not_succeed(app):
    branch = branch_of(app)
    flow = app.workflow("w").for_each("items", branch, "out")
    failed = await outcome(app, flow, {"items": [1, -1, 3]}, concurrency=1)
    branch.failing.clear()
    status = await retried(app, failed)
    assert branch.calls.count(1) == 1
    assert [result["output"] for result in status.state["out"]["results"]] == [2, -2, 6]
    assert (status.state["out"]["failures"], status.budget.cost_units) == ([], 3)


async def test_retry_after_a_failed_reducer_runs_no_branch_again(app):
    branch, aggregates = branch_of(app), []

    @app.step
    async def reduce(state, aggregate):
        aggregates.append(aggregate)
        if len(aggregates) == 1:
            raise Abort("not yet")

    failed = await outcome(
        app, app.workflow("w").for_each("items", branch, reducer=reduce), {"items": [1, 2]}
    )
    assert (await retried(app, failed)).status == "completed"
    assert (sorted(branch.calls), aggregates[1]) == ([1, 2], aggregates[0])


@pytest.mark.parametrize(
    ("options", "succeeded"),
    [
        ({}, 120),
        ({"mode": "settled"}, 120),
        ({"mode": "quorum", "quorum": 70}, 70),
        ({"mode": "first_success"}, 1),
    ],
)
async def test_branches_on_several_workers_are_each_counted_once(app, options, succeeded):
    aggregates = []

    @app.step
    async def keep(state, aggregate):
        aggregates.append(aggregate)

    flow = app.workflow("w").for_each("items", branch_of(app), reducer=keep, **options)
    async with app.worker(concurrency=5), app.worker(concurrency=5), app.worker(concurrency=5):
        run = await flow.dispatch({"items": list(range(120))})
        await run.result(25)
    [aggregate] = aggregates
    indexes = [result["index"] for result in aggregate["results"]]
    assert (indexes, len(indexes)) == (sorted(set(indexes)), succeeded)
    assert all(result["output"] == 2 * result["index"] for result in aggregate["results"])
    assert (await run.status()).budget.cost_units == succeeded + 1
