"""A run's limits, and the ways to go on: retry, fork and start_over."""

import asyncio
from contextlib import suppress

import pytest

from queuety_async import Allowance, BudgetExceeded, InvalidTransition, JobFailed, WorkflowFailed, current


@pytest.fixture
def ways_to_call(app, made, note):
    @app.durable
    async def child(text: str) -> str:
        return await note(text)

    @app.job
    async def paid(text: str) -> None:
        await current().charge(10)
        made.append(text)

    async def pay(text):
        await current().charge(10)
        made.append(text)

    return {
        "job": note,
        "child": child,
        "paid job": paid,
        "step": lambda text: current().step("step", lambda: made.append(text) or "x" * 100),
        "paid step": lambda text: current().step("pay", lambda: pay(text)),
    }


@pytest.mark.parametrize(
    ("limit", "value", "way"),
    [
        ("max_transitions", 3, "job"),
        ("max_transitions", 3, "step"),
        ("max_cost_units", 3, "job"),
        ("max_tree_cost_units", 3, "job"),
        ("max_started_workflows", 3, "child"),
        ("max_tree_workflows", 3, "child"),
        ("max_spend", 30, "paid job"),
        ("max_tree_spend", 30, "paid step"),
        ("max_state_bytes", 250, "step"),
    ],
)
async def test_no_except_gets_past_a_limit_and_a_retry_repeats_nothing(
    app, flush, made, ways_to_call, limit, value, way
):
    @app.durable(**{limit: value})
    async def greedy() -> None:
        for number in range(5):
            with suppress(Exception, asyncio.CancelledError):
                await ways_to_call[way](str(number))

    run = await greedy.dispatch()
    await flush()
    with pytest.raises(WorkflowFailed, match=f"{limit} is {value}"):
        await run.result()
    assert made == ["0", "1", "2"]

    await run.set_limits(**{limit: 1000})
    await run.retry()
    await flush()
    await run.result(timeout=0)
    assert made == ["0", "1", "2", "3", "4"]


@pytest.mark.parametrize("way", ["job", "step", "child"])
async def test_too_many_calls_at_once_start_none(app, flush, made, ways_to_call, way):
    @app.durable
    async def wide() -> None:
        await asyncio.gather(*(ways_to_call[way](str(number)) for number in range(4)))

    refused = await wide.options(max_for_each_items=3).dispatch()
    await flush()
    with pytest.raises(WorkflowFailed, match="max_for_each_items is 3, but 4"):
        await refused.result()
    assert made == []


async def test_finally_runs_only_when_a_run_that_a_limit_failed_is_cancelled(app, flush, made, note):
    @app.durable(max_transitions=1)
    async def work() -> None:
        try:
            await note("one")
            await note("two")
        finally:
            await note("undo one")
            await note("undo more")

    run = await work.dispatch()
    await flush()
    assert ((await run.status()).status, made) == ("failed", ["one"])
    await run.cancel()
    await flush()
    assert ((await run.status()).status, made) == ("cancelled", ["one", "undo one", "undo more"])


@pytest.mark.parametrize("is_child", [False, True])
async def test_cleanup_runs_although_its_tree_has_no_units_left(app, flush, made, note, is_child):
    @app.durable
    async def work() -> None:
        try:
            await note("one")
            await current().wait_for_signal("go")
        finally:
            await note("undo one")
            await note("undo more")

    @app.durable
    async def parent() -> None:
        await work()

    run = await (parent if is_child else work).options(max_tree_cost_units=1).dispatch()
    await flush()
    await run.cancel()
    await asyncio.wait_for(flush(), 10)
    status = await run.status()
    assert (status.status, status.budget.tree_cost_units) == ("cancelled", 3)
    assert made == ["one", "undo one", "undo more"]


async def test_a_deadline_and_a_loop_of_sleeps_end_a_run(app, env, flush):
    @app.durable(must_complete_within=3600)
    async def restless() -> None:
        while True:  # noqa: ASYNC110
            await asyncio.sleep(1000)

    bounded, overdue = await restless.options(max_transitions=1).dispatch(), await restless.dispatch()
    for _ in range(5):
        await flush()
        await env.advance(1000)
    assert "max_transitions is 1" in (await bounded.status()).error
    assert "must_complete_within" in (await overdue.status()).error


@pytest.mark.parametrize("declared", [{}, {"must_complete_within": 10}, {"must_complete_within": 9000}])
async def test_a_run_has_its_own_deadline_as_a_child_after_a_retry_and_in_a_fork(app, env, flush, declared):
    @app.durable(**declared)
    async def patient() -> None:
        await current().wait_for_signal("go")

    @app.durable
    async def parent() -> None:
        await patient.options(must_complete_within=600)()

    async def all_run_out_in_time(*runs):
        await flush()
        await env.advance(500)
        await flush()
        assert [(await run.status()).error for run in runs] == [None] * len(runs)
        await env.advance(101)
        await flush()
        for run in runs:
            assert "must_complete_within is 600 seconds" in (await run.status()).error

    run, finished = [await patient.options(must_complete_within=600).dispatch() for _ in range(2)]
    await finished.signal("go")
    await all_run_out_in_time(run, await parent.dispatch())
    assert ((status := await finished.status()).status, status.deadline_at) == ("completed", None)
    fork = await run.fork()
    await run.retry()
    await all_run_out_in_time(run, fork)


@pytest.fixture
def flaky(app, made):
    @app.job(max_attempts=1)
    async def flaky() -> str:
        made.append("flaky")
        if made.count("flaky") == 1:
            raise OSError("down")
        return "up"

    return flaky


async def test_a_retry_goes_on_from_the_failed_call_even_inside_a_child(app, env, flush, made, note, flaky):
    @app.durable
    async def child() -> str:
        await note("in child")
        return await flaky()

    @app.durable
    async def parent() -> str:
        async with asyncio.timeout(60):
            await note("in parent")
            return await child()

    run = await parent.dispatch()
    await flush()
    await env.advance(3600)
    await run.retry()
    await flush()
    assert await run.result(timeout=0) == "up"
    assert made == ["in parent", "in child", "flaky", "flaky"]


async def test_a_retry_after_a_timeout_waits_again(app, env, flush):
    @app.durable
    async def waiting() -> object:
        return await asyncio.wait_for(current().wait_for_signal("go"), 60)

    run = await waiting.dispatch()
    await flush()
    await env.advance(61)
    await flush()
    await run.retry()
    await flush()
    await run.signal("go", {"n": 1})
    await flush()
    assert await run.result(timeout=0) == {"n": 1}


async def test_a_retry_is_refused_once_the_body_has_acted_on_the_failure(app, flush, note, flaky):
    @app.durable
    async def saga() -> None:
        try:
            await flaky()
        except JobFailed:
            await note("undone")
            raise

    run = await saga.dispatch()
    await flush()
    with pytest.raises(InvalidTransition, match="made calls after it saw the failure"):
        await run.retry()


@pytest.mark.parametrize("way", ["gather", "task group"])
async def test_a_call_that_never_started_does_not_stand_in_the_way_of_a_retry(
    app, flush, made, note, flaky, way
):
    @app.durable
    async def one_at_a_time() -> None:
        turns = asyncio.Semaphore(1)

        async def limited(call):
            async with turns:  # The failure lets the next task in, just before the body ends.
                await call()

        parts = map(limited, [lambda: note("first"), flaky, lambda: note("last")])
        if way == "gather":
            await asyncio.gather(*parts)
        async with asyncio.TaskGroup() as group:
            for part in parts:
                group.create_task(part)

    run = await one_at_a_time.dispatch()
    await flush()
    await run.retry()
    await flush()
    await run.result(timeout=0)
    assert made == ["first", "flaky", "flaky", "last"]


async def test_a_fork_keeps_the_first_results(app, flush, made):
    @app.job
    async def draw() -> int:
        made.append("draw")
        return len(made)

    @app.durable
    async def three() -> list[int]:
        return [await draw() for _ in range(3)]

    run = await three.dispatch()
    await flush()
    results = []
    for at in (0, 2, None):
        fork = await run.fork(at=at)
        await flush()
        results.append(await fork.result(timeout=0))
        assert (await fork.status()).budget.transitions == 3
    assert results == [[4, 5, 6], [1, 2, 7], [1, 2, 3]]


async def test_start_over_empties_the_record_and_keeps_counts_and_unread_signals(app, conn, flush, note):
    @app.durable
    async def chat(heard: list[str]) -> list[str]:
        if len(heard) == 3:
            return heard
        message = await current().wait_for_signal("say")
        with suppress(Exception):
            chat.start_over([*heard, await note(message["text"])])
        return []

    run, bounded = await chat.dispatch([]), await chat.options(max_cost_units=2).dispatch([])
    for text in "abc":
        await run.signal("say", {"text": text})
        await bounded.signal("say", {"text": text})
    await flush()
    assert await run.result(timeout=0) == ["A", "B", "C"]
    assert await conn.fetchval("SELECT count(*) FROM history WHERE run_id = $1", run.id) == 1
    assert "max_cost_units is 2" in (await bounded.status()).error


async def test_an_idempotency_key_gives_the_first_run_unless_that_has_another_name(app):
    @app.durable
    async def one(number: int) -> int:
        return number

    @app.durable
    async def other() -> str:
        return ""

    first = await one.options(idempotency_key="k").dispatch(1)
    again = await one.options(idempotency_key="k").dispatch(2)
    assert (again.id, first.created, again.created) == (first.id, True, False)
    with pytest.raises(InvalidTransition, match=r"belongs to run .* of 'one'"):
        await other.options(idempotency_key="k").dispatch()
    with pytest.raises(InvalidTransition, match=r"belongs to run .* of 'one'"):
        await app.workflows.dispatch_many([one.bind(3), other.options(idempotency_key="k").bind()])
    assert len(await app.workflows.list()) == 1


async def test_a_child_that_passes_its_parents_tree_limit_fails_the_parent_unseen(
    app, flush, made, ways_to_call
):
    @app.durable
    async def spender(text: str) -> None:
        await ways_to_call["paid job"](text)

    @app.durable(max_tree_spend=20)
    async def parent() -> None:
        with suppress(WorkflowFailed):
            await spender.options(max_tree_spend=5)("over its own limit")
        for text in "abc":
            with suppress(WorkflowFailed):
                await spender(text)

    run = await parent.dispatch()
    await flush()
    with pytest.raises(WorkflowFailed, match="max_tree_spend is 20"):
        await run.result(timeout=0)
    await run.set_limits(max_tree_spend=30)
    await run.retry()
    await flush()
    await run.result(timeout=0)
    assert made == ["a", "b", "c"]


@pytest.mark.parametrize("way", ["paid job", "paid step"])
async def test_an_allowances_refusal_reaches_the_body_and_its_replay(app, flush, made, ways_to_call, way):
    await app.accounts.set_allowance("acme", Allowance(15))

    @app.durable
    async def careful() -> list[object]:
        await ways_to_call[way]("first")
        try:
            await ways_to_call[way]("second")
        except BudgetExceeded as refusal:
            with app.acting_for("house"):
                await ways_to_call[way]("on the house")
            await current().wait_for_signal("go")
            return [refusal.budget, refusal.limit, current().account]
        return []

    run = await careful.options(account="acme").dispatch()
    await flush()
    await run.signal("go")
    await flush()
    assert await run.result(timeout=0) == ["allowance", 15, "acme"]
    assert [(await app.accounts.balance(name)).spent for name in ("acme", "house")] == [10, 10]
    assert ((await run.status()).budget.spend, made) == (20, ["first", "on the house"])


@pytest.mark.parametrize(
    ("declared", "given"), [(20, {}), (0, {"cleanup_spend": 20}), (99, {"cleanup_spend": 20})]
)
async def test_cleanup_may_spend_what_was_set_aside_for_it(app, flush, made, ways_to_call, declared, given):
    @app.durable(max_spend=10, cleanup_spend=declared)
    async def work() -> None:
        try:
            await ways_to_call["paid job"]("work")
            await current().wait_for_signal("never")
        finally:
            for way in ("paid job", "paid step", "paid job"):
                await ways_to_call[way](way)

    run = await work.options(**given).dispatch()
    await flush()
    await run.cancel()
    await flush()
    status = await run.status()
    assert (status.status, made) == ("cancelled", ["work", "paid job", "paid step"])
    assert "its cleanup failed" in status.error
