"""A run that can't be moved holds up no other."""

import asyncio

import pytest

from queuety_async import InvalidTransition, Queuety
from tests.support.waiting import eventually
from tests.workflows.scenes import step_of


@pytest.mark.slow
async def test_a_timer_fires_while_a_transaction_holds_a_tree_with_many_due_runs(app, env, conn):
    work = step_of(app, "work")
    child = app.workflow("child").delay(600).then(work)
    flow = app.workflow("root").max_tree_cost_units(10_000).start_workflows("items", child)
    root = await flow.wait_for_signal("go").then(work).dispatch({"items": [0] * 1000})
    await app.worker().flush()

    async with app.worker():
        async with conn.transaction():
            await root.signal("go", connection=conn)
            await env.advance(600)
            await (await app.workflow("unrelated").delay(1).dispatch()).result(10)
            assert not work.calls
        await eventually(lambda: len(work.calls) == 1001, 60)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["step", "timer"])
async def test_a_fan_out_too_large_for_the_statement_timeout_goes_through_or_fails_alone(env, first):
    separator = "&" if "?" in env.dsn else "?"
    app = Queuety(f"{env.dsn}{separator}options=-c%20statement_timeout%3D250", schema=env.schema)
    branch = app.step(lambda state, item: None, name="branch", queue="unserved")
    flow = app.workflow("wide")
    flow = flow.then(step_of(app, "first")) if first == "step" else flow.delay(0.1)
    neighbour = app.job(lambda: "ran", name="neighbour")

    async def is_decided():
        status = await run.status()
        return status if status.parts_total or status.status == "failed" else None

    async with app:
        assert (await app.db.fetch("SHOW statement_timeout"))[0][0] == "250ms"
        run = await flow.for_each("items", branch).dispatch({"items": [0] * 60_000})
        async with app.worker(queues=["default"]):
            await asyncio.sleep(0.2)
            assert await (await neighbour.dispatch()).result(30) == "ran"
            status = await eventually(is_decided, 60)
    assert status.parts_total == 60_000 or "statement timeout" in status.error


async def test_a_dispatch_that_is_cut_off_before_it_commits_uses_up_no_descendant(app, env, conn):
    """The handler's connection dies after the run was counted, as it would if the worker were killed."""
    child = app.workflow("child").wait_for_signal("go")

    @app.step(backoff=[0])
    async def start(state):
        await child.idempotency_key("child").dispatch()

    await conn.execute("""
        CREATE SEQUENCE tries;
        CREATE FUNCTION die_once() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
        BEGIN
            PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(5) WHERE nextval('tries') = 1;
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER die_once AFTER INSERT ON workflow_dispatch_keys INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION die_once()
    """)
    root = await app.workflow("root").max_tree_workflows(1).then(start).dispatch()
    await app.worker().flush()

    status = await root.status()
    assert (status.status, status.budget.tree_workflows) == ("completed", 1)
    assert await conn.fetchval("SELECT last_value FROM tries") == 2


async def test_a_run_finishes_under_a_tight_loop_of_pauses(app):
    flow = app.workflow("flow")
    for number in range(10):
        flow = flow.then(step_of(app, f"step {number}"))
    async with app.worker():
        run = await flow.dispatch()
        with pytest.raises(InvalidTransition, match="it is completed"):
            async with asyncio.timeout(60):
                while True:
                    await run.pause()
                    await run.resume()
