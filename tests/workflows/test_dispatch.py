import asyncio

import pytest

from queuety_async import InvalidDefinition, InvalidPayload, InvalidTransition, NotFound, current
from tests.workflows.scenes import outcome, settle, step_of


async def test_twenty_concurrent_dispatches_with_one_key_make_one_run(app, open_app):
    step = step_of(app, "work")
    flows = [each.workflow("w").then(step).idempotency_key("once") for each in (app, await open_app())]
    runs = await asyncio.gather(*(flows[n % 2].dispatch({"n": n}) for n in range(20)))
    await app.worker().flush()
    assert len({run.id for run in runs}) == 1
    assert step.calls == [{"n": n} for n, run in enumerate(runs) if run.created]
    assert len(step.calls) == len(await app.workflows.list()) == 1


async def test_a_key_is_global_and_outlives_a_purge(app):
    first = await app.workflow("a").end().idempotency_key("once").dispatch()
    assert (await first.status()).idempotency_key == "once"
    assert await app.workflows.purge() == 1
    other = app.workflow("b").max_tree_workflows(5).start_workflows("items", app.workflow("c").end())
    repeat = await other.idempotency_key("once").dispatch({"items": [1]})
    assert (repeat.id, repeat.created, await app.workflows.list()) == (first.id, False, [])


async def test_a_dispatch_that_rolls_back_leaves_no_run_and_frees_its_key(app, conn):
    step = step_of(app, "work")
    flow = app.workflow("w").then(step).idempotency_key("once")
    await conn.execute("BEGIN")
    lost = await flow.dispatch({"n": 1}, connection=conn)
    rival = asyncio.create_task(flow.dispatch({"n": 2}))
    await app.workflow("unrelated").end().dispatch()
    await conn.execute("ROLLBACK")
    assert (await rival).created
    with pytest.raises(NotFound):
        await settle(app, lost)
    assert step.calls == [{"n": 2}]


async def test_dispatch_many_returns_handles_in_order_with_their_keys_and_tags(app):
    flow = app.workflow("w").then(step_of(app, "work", lambda state: {"m": state["n"]}))
    flows = [
        flow,
        flow.idempotency_key("k"),
        flow.tags(tenant="acme"),
        flow.idempotency_key("k"),
        flow.version("v2"),
    ]
    runs = await app.workflows.dispatch_many(each.bind({"n": n}) for n, each in enumerate(flows))
    await app.worker().flush()
    assert [(await run.result())["m"] for run in runs] == [0, 1, 2, 1, 4]
    assert [run.created for run in runs] == [True, True, True, False, True]
    assert [status.id for status in await app.workflows.list(tags={"tenant": "acme"})] == [runs[2].id]
    assert await app.workflows.dispatch_many([]) == []


async def test_dispatch_many_starts_all_or_none(app, monkeypatch):
    monkeypatch.setattr("queuety_async.jobs.dispatch.BATCH_ITEMS", 2)
    flow = app.workflow("w").wait_for_signal("go")
    with pytest.raises(InvalidPayload):
        await app.workflows.dispatch_many(flow.bind({"_bad" if n == 9 else "n": n}) for n in range(10))
    with pytest.raises(InvalidDefinition, match=r"takes what \.bind"):
        await app.workflows.dispatch_many([flow.bind(), flow])
    assert await app.workflows.list() == []


async def test_runs_that_are_dispatched_together_each_begin_from_their_own_state(app):
    @app.step
    async def double(state):
        return {"n": state["n"] * 2}

    plain = app.workflow("plain").then(double)
    grouped = app.workflow("grouped").then(double, concurrency_group="tenant:{n}")
    calls = [flow.bind({"n": n}) for n in (1, 2) for flow in (plain, grouped)]
    runs = await app.workflows.dispatch_many(calls)
    groups = [[job.concurrency_group for job in await app.jobs.list(workflow_id=run.id)] for run in runs]
    assert groups == [[None], ["tenant:1"], [None], ["tenant:2"]]
    await app.worker().flush()
    assert [(await run.result())["n"] for run in runs] == [2, 2, 4, 4]


async def test_concurrent_dispatches_each_get_their_own_run(app):
    flow = app.workflow("w").end()
    runs = await asyncio.gather(*(flow.dispatch({"n": n}) for n in range(50)))
    assert await asyncio.gather(*(run.result(20) for run in runs)) == [{"n": n} for n in range(50)]


async def test_a_run_dispatched_from_a_step_is_its_descendant(app):
    @app.step
    async def spawn(state):
        return {"id": (await app.workflow("child").end().tags(kind="leaf").dispatch()).id}

    status = await outcome(app, app.workflow("w").then(spawn).tags(tenant="acme"))
    child = await app.workflow_status(status.state["id"])
    assert (child.parent_id, child.root_id) == (status.id, status.id)
    assert child.tags == {"tenant": "acme", "kind": "leaf"}


async def test_a_step_of_a_cancelled_run_can_start_no_run(app):
    refusals = []

    @app.step
    async def spawn(state):
        async def cancel_then_dispatch():
            await app.workflows.get(current().workflow_id).cancel(descendants=True)
            await app.workflow("child").end().dispatch()

        refusals.append(asyncio.create_task(cancel_then_dispatch()))
        await asyncio.wait(refusals)

    await outcome(app, app.workflow("w").then(spawn))
    with pytest.raises(InvalidTransition):
        await refusals[0]
    assert await app.workflows.list(name="child") == []
