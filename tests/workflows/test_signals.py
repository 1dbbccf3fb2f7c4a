import asyncio

import pytest

from queuety_async import END, InvalidTransition, NotFound, current
from tests.support.waiting import eventually, reaches
from tests.workflows.scenes import assert_stopped_by, outcome, settle, step_of


async def test_a_signal_moves_the_run_before_it_returns_with_no_handler_imported(app, open_app):
    publish = step_of(app, "publish", {"published": True}, queue="press", cost_units=4)
    run = await app.workflow("w").wait_for_signal("approval", "review").then(publish).dispatch()
    assert ((await run.status()).status, await app.jobs.list()) == ("waiting_for_signal", [])

    await (await open_app()).signal(run.id, "approval", {"by": "ana"})

    status = await run.status()
    assert (status.status, status.current_step_name) == ("running", "publish")
    assert [(job.queue, job.cost_units) for job in await app.jobs.list()] == [("press", 4)]
    assert (await settle(app, run)).state == {"review": {"by": "ana"}, "published": True}


async def test_an_early_signal_waits_for_its_step_and_the_oldest_is_merged(app):
    run = await app.workflow("w").then(step_of(app, "first")).wait_for_signal("go").dispatch()
    for n in range(20):
        await run.signal("noise", {"n": n})
    await run.signal("go", {"n": "older"})
    await run.signal("go", {"n": "newer"})
    status = await settle(app, run)
    assert (status.status, status.state) == ("completed", {"n": "older"})


async def test_each_pass_of_a_loop_needs_its_own_signal(app):
    draft = step_of(app, "draft")
    run = await app.workflow("w").then(draft).wait_for_signal("review").repeat_until("draft", "ok").dispatch()
    await run.signal("review", {"ok": False})
    await run.signal("review", {"ok": False})
    assert ((await settle(app, run)).status, len(draft.calls)) == ("waiting_for_signal", 3)
    await run.signal("review", {"ok": True})
    assert (await run.status()).status == "completed"


async def test_a_signal_that_leads_past_max_iterations_fails_the_run(app):
    run = (
        await app.workflow("w")
        .wait_for_signal("review")
        .repeat_until("review", "ok", max_iterations=1)
        .dispatch()
    )
    await run.signal("review", {"ok": False})
    await run.signal("review", {"ok": False})
    assert_stopped_by(await run.status(), "max_iterations", 1, 2)


async def test_concurrent_signals_are_each_consumed_once(app):
    run = await app.workflow("w").wait_for_signal("tick").repeat_until("tick", "done").dispatch()
    await asyncio.gather(*(run.signal("tick", {f"n{n}": n}) for n in range(20)))
    status = await run.status()
    assert (len(status.state), status.budget.transitions) == (20, 40)


async def test_match_payload_is_a_subset_test_and_other_signals_stay_stored(app):
    flow = app.workflow("w").wait_for_signal(
        "vote", "match", match_payload={"ok": True, "by": {"role": "editor"}}
    )
    run = await flow.wait_for_signal("vote", "oldest").dispatch()
    misses = [{"ok": 1, "by": {"role": "editor"}}, {"ok": True}, {"ok": True, "by": "editor"}]
    for payload in misses:
        await run.signal("vote", payload)
    assert (await run.status()).state == {}
    match = {"ok": True, "by": {"role": "editor", "name": "ana"}, "more": 1}
    await run.signal("vote", match)
    assert (await run.status()).state == {"match": match, "oldest": misses[0]}


async def test_the_correlation_key_must_be_equal_in_payload_and_state(app):
    flow = app.workflow("w").wait_for_signal("paid", "payment", correlation_key="order")
    run = await flow.dispatch({"order": 7})
    for payload in ({"order": 8}, {"order": "7"}, None):
        await run.signal("paid", payload)
    assert (await run.status()).status == "waiting_for_signal"
    await run.signal("paid", {"order": 7})
    assert (await run.status()).state["payment"] == {"order": 7}
    assert "correlates on 'order'" in (await (await flow.dispatch()).status()).error


async def test_waiting_for_all_of_several_signals(app):
    run = await app.workflow("w").wait_for_signals(["legal", "money"], result_key="votes").dispatch()
    await run.signal("money", {"n": 1})
    await run.signal("money", {"n": 2})
    assert (await run.status()).status == "waiting_for_signal"
    await run.signal("legal")
    assert (await run.status()).state == {"votes": {"legal": {}, "money": {"n": 1}}}


async def test_waiting_for_any_takes_the_oldest_and_leaves_the_rest(app):
    flow = app.workflow("w").wait_for_signal("start").wait_for_signals(["yes", "no"], "any")
    run = await flow.wait_for_signal("yes", "later").dispatch()
    await run.signal("no", {"n": 1})
    await run.signal("yes", {"n": 2})
    await run.signal("start")
    assert (await run.status()).state == {"no": {"n": 1}, "later": {"n": 2}}


async def test_a_timeout_jumps_to_the_step_named_or_else_fails(app, env):
    escalate = step_of(app, "escalate", {"escalated": True})
    flow = app.workflow("w")
    jumps = (
        await flow.wait_for_signal("go", timeout=60, on_timeout="escalate").end().then(escalate).dispatch()
    )
    ends = await flow.wait_for_signal("go", timeout=60, on_timeout=END).then(escalate).dispatch()
    fails = await flow.wait_for_signal("go", timeout=60).dispatch()
    await env.advance(30)
    assert (await settle(app, fails)).status == "waiting_for_signal"
    await env.advance(31)
    assert "'go' timed out after 60 seconds" in (await settle(app, fails)).error
    assert (await jumps.result(20), await ends.result(20)) == ({"escalated": True}, {})


async def test_a_signal_after_the_timeout_is_late_even_if_no_worker_has_looked(app, env):
    flow = (
        app.workflow("w").wait_for_signal("go", timeout=60, on_timeout="late").end().wait_for_signal("late")
    )
    run = await flow.dispatch()
    await env.advance(61)
    await run.signal("go", {"went": True})
    status = await run.status()
    assert (status.current_step_name, status.state) == ("late", {})


async def test_the_timeout_of_a_wait_that_ended_never_fires(app, env):
    run = await app.workflow("w").wait_for_signal("a", timeout=60).wait_for_signal("b").dispatch()
    await run.signal("a")
    await env.advance(61)
    assert (await settle(app, run)).status == "waiting_for_signal"


async def test_a_redelivered_signal_counts_once_even_after_the_end(app):
    run = await app.workflow("w").wait_for_signal("go").wait_for_signal("go").dispatch()
    await asyncio.gather(*(run.signal("go", idempotency_key="first") for _ in range(8)))
    assert (await run.status()).current_step_name == "go_2"
    await run.signal("go", idempotency_key="second")
    await run.signal("go", idempotency_key="first")
    for key in (None, "third"):
        with pytest.raises(InvalidTransition, match="it is completed"):
            await run.signal("go", idempotency_key=key)
    assert len((await run.export())["signals"]) == 2


async def test_a_signal_to_no_run_is_refused(app):
    with pytest.raises(NotFound, match="no run 404"):
        await app.signal(404, "go")


async def test_a_signal_commits_or_rolls_back_with_the_callers_transaction(app, conn):
    run = await app.workflow("w").wait_for_signal("go").then(step_of(app, "after")).dispatch()
    await conn.execute("BEGIN")
    await run.signal("go", {"n": 1}, connection=conn)
    await conn.execute("ROLLBACK")
    assert (await settle(app, run)).status == "waiting_for_signal"
    async with conn.transaction():
        await app.signal(run.id, "go", {"n": 2}, connection=conn)
        assert (await run.status()).status == "waiting_for_signal"
    status = await settle(app, run)
    assert (status.status, status.state) == ("completed", {"n": 2})


async def test_a_run_held_by_an_open_transaction_stalls_no_neighbour(app, conn):
    step = step_of(app, "work")
    flow = app.workflow("w").then(step).wait_for_signal("go").then(step)
    held = await flow.dispatch({"held": True})
    await conn.execute("BEGIN")
    await held.signal("go", connection=conn)
    async with app.worker(concurrency=1):
        try:
            await eventually(lambda: step.calls)
            neighbour = await flow.dispatch()
            await neighbour.signal("go")
            await neighbour.result(20)
            assert (await held.status()).budget.transitions == 0
        finally:
            await conn.execute("COMMIT")
        await held.result(20)
    assert step.calls.count({"held": True}) == 2


async def test_charges_that_wait_for_a_held_run_stall_no_neighbour(app, conn):
    charging = []

    @app.step
    async def ask(state, item):
        charging.append(item)
        await current().charge(1)

    flow = app.workflow("w").for_each("items", ask)
    held = await flow.dispatch({"items": list(range(30))})
    await conn.execute("BEGIN")
    await held.signal("note", connection=conn)
    async with app.worker():
        try:
            await eventually(lambda: len(charging) == 30)
            await reaches(await flow.dispatch({"items": [0]}), "completed", timeout=10)
        finally:
            await conn.execute("COMMIT")
        assert (await reaches(held, "completed")).budget.spend == 30


async def test_a_step_can_signal_its_own_run(app):
    @app.step
    async def nudge(state):
        await app.signal(current().workflow_id, "go", {"a": 1})
        return {"b": 2}

    status = await outcome(app, app.workflow("w").then(nudge).wait_for_signal("go"))
    assert (status.status, status.state) == ("completed", {"b": 2, "a": 1})


async def test_concurrent_signals_are_neither_failed_nor_held_up_by_a_neighbour(app, conn):
    workflow = app.workflow("w").wait_for_signals(["a", "b"])
    held, ended, *runs = await app.workflows.dispatch_many([workflow.bind()] * 22)
    await ended.cancel()

    async with conn.transaction():
        await held.signal("a", connection=conn)
        behind = asyncio.ensure_future(held.signal("b"))
        refusals = asyncio.gather(ended.signal("a"), app.signal(10**9, "a"), return_exceptions=True)
        await asyncio.gather(*(run.signal(name, {name: run.id}) for name in "ab" for run in runs))
        assert [type(error) for error in await refusals] == [InvalidTransition, NotFound]
        assert not behind.done()

    await behind
    assert [(await run.status()).status for run in (held, *runs)] == ["completed"] * 21
