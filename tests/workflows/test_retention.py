"""`delete`, `purge` and retention."""

import asyncio
import threading
from datetime import timedelta

import pytest

from queuety_async import Abort, InvalidDefinition, InvalidTransition, NotFound, current
from tests.support.waiting import eventually

WEEK = timedelta(days=7, minutes=1)
TABLES = (
    "runs", "history", "signals", "inbox", "waits", "trees", "meters",
    "jobs", "finished_jobs", "attachments", "chunks",
)  # fmt: skip


async def tables_with_rows(conn):
    return {table for table in TABLES if await conn.fetchval(f"SELECT count(*) FROM {table}")}


async def names(app):
    return sorted(run.name for run in await app.workflows.list())


async def let_retention_run(app, env, after=WEEK):
    await env.advance(after)
    await app.worker().flush()


@pytest.fixture
def ends(app):
    return app.workflow("ends").end()


@pytest.fixture
def fails(app):
    @app.step
    async def broken(state):
        raise Abort("no")

    return app.workflow("fails").then(broken)


@pytest.fixture
async def hoarder(app, conn):
    """A completed run with children, which have stored all that can be stored."""

    @app.step
    async def hoard(state, item):
        context = current()
        await context.charge(1)
        await context.emit("chunk")
        await context.progress(0.5)
        await context.checkpoint("key", lambda: 1)
        await context.put_artifact("artifact", 1)

    child = app.workflow("child").max_tree_spend(100).for_each("items", hoard)
    flow = app.workflow("root").for_each("items", hoard).run_workflow(child).wait_for_signal("go")
    run = await flow.idempotency_key("key").dispatch({"items": [1, 2]})
    await run.signal("go")
    await run.signal("unheard")
    await app.worker().flush()
    assert await tables_with_rows(conn) == set(TABLES) - {"inbox", "waits", "jobs"}
    return run


async def test_retention_leaves_no_row_behind(app, env, conn, hoarder):
    await let_retention_run(app, env, timedelta(days=6))
    assert await names(app) == ["child", "root"]

    await let_retention_run(app, env, timedelta(days=2))
    assert await tables_with_rows(conn) == set()


async def test_purge_leaves_no_row_behind(app, conn, hoarder):
    assert await app.workflows.purge() == 2
    assert await tables_with_rows(conn) == set()


@pytest.mark.parametrize("order", [("child", "root"), ("root", "child")])
async def test_deleting_a_tree_run_by_run_leaves_no_row_behind(app, conn, hoarder, order):
    for name in order:
        [run] = await app.workflows.list(name=name)
        await app.workflows.get(run.id).delete()

    assert await tables_with_rows(conn) == set()


async def test_a_deleted_run_is_gone_but_its_key_stays_taken(app, ends, hoarder):
    await hoarder.delete()

    with pytest.raises(NotFound):
        await hoarder.status()
    repeat = await ends.idempotency_key("key").dispatch()
    assert (repeat.id, repeat.created) == (hoarder.id, False)


async def test_delete_refuses_a_run_that_is_live_or_awaited(app, ends):
    done = await ends.dispatch()
    live = await app.workflow("live").wait_for_signal("go").dispatch()
    await app.workflow("waiter").wait_for_workflows([done.id, live.id]).dispatch()

    with pytest.raises(InvalidTransition, match="cancel it first"):
        await live.delete()
    with pytest.raises(InvalidTransition, match="waiting for it"):
        await done.delete()


async def test_delete_does_not_cut_a_live_run_off_from_its_tree(app):
    flow = app.workflow("leaf").wait_for_signal("go")
    for name in ("lower", "upper", "root"):
        flow = app.workflow(name).start_workflows(name, flow)
    root = await flow.dispatch({"root": [1], "upper": [1], "lower": [1]})
    await app.worker().flush()
    upper = app.workflows.get((await app.workflows.list(name="upper"))[0].id)

    with pytest.raises(InvalidTransition, match="links an unfinished run"):
        await upper.delete()
    await root.cancel(descendants=True)
    await upper.delete()


async def test_a_run_stays_until_its_cancelled_handler_has_stopped(app):
    started, may_stop = threading.Event(), threading.Event()

    @app.step
    def blocks(state):
        started.set()
        may_stop.wait(20)

    run = await app.workflow("flow").then(blocks).dispatch()
    async with app.worker():
        await eventually(started.is_set)
        await run.cancel()
        with pytest.raises(InvalidTransition, match="still stopping"):
            await run.delete()
        assert await app.workflows.purge(status="cancelled") == 0
        may_stop.set()
    await run.delete()


async def test_purge_takes_one_status_an_age_and_a_name(app, env, ends, fails):
    await asyncio.gather(ends.dispatch(), fails.dispatch(), app.workflow("other").end().dispatch())
    await app.worker().flush()
    await env.advance(3600)
    await ends.dispatch()

    assert await app.workflows.purge(name="ends", older_than=timedelta(minutes=30)) == 1
    assert await app.machines.purge() == 0
    assert await app.workflows.purge(status="failed") == 1
    assert await names(app) == ["ends", "other"]
    with pytest.raises(InvalidDefinition, match="completed"):
        await app.workflows.purge(status="running")


async def test_purge_and_retention_go_on_past_a_batch_of_runs_that_must_stay(app, env, ends):
    await (
        app.workflow("parent")
        .start_workflows("items", ends)
        .wait_for_signal("go")
        .dispatch({"items": [0] * 250})
    )
    await app.worker().flush()
    await app.workflows.dispatch_many(ends.bind() for _ in range(250))
    assert await app.workflows.purge() == 250

    await app.workflows.dispatch_many(ends.bind() for _ in range(250))
    await let_retention_run(app, env)
    assert len(await app.workflows.list(limit=1000)) == 251


async def test_retention_keeps_failed_and_unfinished_runs_with_their_history(app, env, ends, fails):
    work = app.step(lambda state: {"n": 1}, name="work")
    live = await app.workflow("live").then(work).wait_for_signal("go").dispatch()
    await asyncio.gather(ends.dispatch(), fails.dispatch())
    await app.worker().flush()
    await let_retention_run(app, env)

    assert await names(app) == ["fails", "live"]
    assert await live.state_at(1) == {"n": 1}


async def test_retention_spares_children_whose_results_a_live_parent_will_take(app, env):
    answer = app.workflow("child").then(app.step(lambda state: {"answer": 42}, name="answer"))
    flow = app.workflow("parent").start_agents("tasks", answer).wait_for_signal("go").wait_for_agents()
    run = await flow.dispatch({"tasks": [1, 2]})
    await app.worker().flush()
    await let_retention_run(app, env)
    assert await app.workflows.purge() == 0

    await run.signal("go")
    await app.worker().flush()
    assert [result["answer"] for result in (await run.result(timeout=0))["agent_results"].values()] == [
        42,
        42,
    ]


async def test_retention_spares_the_branches_that_a_retry_will_not_rerun(app, env):
    broken = {"b"}

    @app.step
    async def fetch(state, item):
        if item in broken:
            raise Abort("no")
        return item

    run = await app.workflow("flow").for_each("items", fetch, "out").dispatch({"items": ["a", "b"]})
    await app.worker(concurrency=1).flush()
    await let_retention_run(app, env)
    await app.jobs.purge()
    broken.clear()
    await run.retry()

    assert await app.worker().flush() == 1
    assert [result["output"] for result in (await run.result(timeout=0))["out"]["results"]] == ["a", "b"]


async def test_retention_spares_the_tree_limit_of_a_live_descendant(app, env):
    spend = app.step(lambda state: None, name="spend", cost_units=3)
    leaf = app.workflow("leaf").wait_for_signal("go").then(spend).then(spend)
    middle = app.workflow("middle").start_workflows("inner", leaf)
    root = app.workflow("root").max_tree_cost_units(5).start_workflows("outer", middle)
    await root.dispatch({"outer": [1], "inner": [1]})
    await app.worker().flush()
    await let_retention_run(app, env)

    [waiting] = await app.workflows.list(name="leaf")
    await app.signal(waiting.id, "go")
    await app.worker().flush()
    assert "max_tree_cost_units" in (await app.workflow_status(waiting.id)).error


async def test_retention_can_be_shortened_or_turned_off(app, env, open_app, ends):
    await ends.dispatch()
    await let_retention_run(await open_app(retention=None), env)
    assert await names(app) == ["ends"]

    await ends.dispatch()
    await let_retention_run(await open_app(retention=60), env, 61)
    assert await names(app) == []
