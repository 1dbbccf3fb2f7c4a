"""Whatever a handler starts belongs where the handler belongs."""

import asyncio
from datetime import timedelta

import anyio
import pytest

from queuety_async import Abort, Allowance, BudgetExceeded, InvalidTransition, current, testing
from tests.support.waiting import eventually, reaches
from tests.workflows.scenes import assert_stopped_by, outcome


@pytest.fixture
def whoami(app):
    @app.job
    async def whoami(tenant: str = "") -> tuple[str | None, dict[str, str]]:
        return current().account, current().tags

    return whoami


async def results(app, *jobs):
    await app.worker().flush()
    return [await job.result(timeout=0) for job in jobs]


async def test_an_explicit_account_wins_over_acting_for_and_tags_add_up(app, conn, whoami):
    with app.acting_for("outer", tags={"request": "1", "team": "a"}):
        with app.acting_for(tags={"team": "b"}):
            nested = await whoami.dispatch()
        explicit = await whoami.options(account="tenant:{tenant}", tags={"request": "2"}).dispatch("acme")
        [many] = await app.jobs.dispatch_many([whoami.bind()], connection=conn)
        by_name = await app.jobs.dispatch("whoami", unique=True)
    nobody = await whoami.dispatch()

    outer = ("outer", {"request": "1", "team": "a"})
    with app.acting_for("the worker's own", tags={"leak": "yes"}):
        assert await results(app, nested, explicit, many, by_name, nobody) == [
            ("outer", {"request": "1", "team": "b"}),
            ("tenant:acme", {"request": "2", "team": "a"}),
            outer,
            list(outer),
            (None, {}),
        ]
    status = await explicit.status()
    assert (status.account, status.tags) == ("tenant:acme", {"request": "2", "team": "a"})
    assert [job.id for job in await app.jobs.list(account="outer", tags={"team": "b"})] == [nested.id]


async def test_acting_for_in_a_handler_wins_over_what_that_inherited(app, whoami, ledger):
    @app.job(account="own")
    async def broker() -> list[int]:
        with app.acting_for("other", tags={"for": "other"}):
            await current().charge(1)
            inside = await whoami.dispatch()
        await current().charge(2)
        return [inside.id, (await whoami.options(detached=True).dispatch()).id]

    [ids] = await results(app, await broker.dispatch())
    assert await results(app, *map(app.jobs.get, ids)) == [["other", {"for": "other"}], ["own", {}]]
    assert await ledger("account, amount") == [("other", 1), ("own", 2)]


async def test_acting_for_holds_in_code_that_is_not_async(app, whoami, ledger):
    @app.job
    def threaded():
        with app.acting_for("in a thread"):
            anyio.from_thread.run(current().charge, 1)

    def view():
        with app.acting_for("acme"):
            return app.blocking(whoami.dispatch()).id

    job = app.jobs.get(await asyncio.to_thread(view))
    await threaded.dispatch()
    assert await results(app, job) == [["acme", {}]]
    assert await ledger("account") == [("in a thread",)]


async def test_a_dispatch_from_sql_and_a_retry_keep_a_jobs_account(app, conn, ledger):
    @app.job(account="tenant:{tenant}")
    async def templated(tenant: str):
        await current().charge(1)
        raise Abort("no")

    @app.job(account="house")
    async def fixed():
        await current().charge(2)

    await app.worker().flush()
    await conn.execute("""SELECT dispatch('templated', '{"tenant": "acme"}'), dispatch('fixed')""")
    await app.worker().flush()
    await app.jobs.retry_buried()
    await app.worker().flush()
    assert sorted(await ledger("account, amount")) == [("house", 2), ("tenant:acme", 1), ("tenant:acme", 1)]


async def test_a_schedule_has_its_own_account_and_not_that_of_its_worker(app, env, ledger):
    @app.job
    async def tick():
        await current().charge(1)

    @app.step
    async def step(state):
        await current().charge(2)

    app.schedule("plain", tick.bind(), every=60)
    app.schedule("run", app.workflow("flow").account("acme").then(step).bind(), every=60)
    with app.acting_for("the worker's own"):
        await app.worker().flush()
        await env.advance(61)
        await app.worker().flush()
    assert set(await ledger("account, amount")) == {(None, 1), ("acme", 2)}


async def test_every_kind_of_descendant_has_the_account_tags_and_tree(app, conn):
    async def charge(kind):
        assert (current().account, current().tags) == ("acme", {"team": "a"})
        await current().charge(1, labels={"kind": kind})

    @app.step
    async def leaf(state, second=None):
        await charge(state["kind"])

    @app.job(max_attempts=1)
    async def doomed():
        await charge("job of a job")
        raise Abort("no")

    @doomed.on_buried
    async def hook(status):
        await charge("hook")
        await app.workflow("late").then(leaf).dispatch({"kind": "run of a hook"})

    @app.job
    async def plain():
        await charge("job")
        await doomed.dispatch()
        await app.machine("machine").state("only").action(leaf).dispatch({"kind": "machine"})

    @app.step
    async def spread(state):
        await plain.options(connection=await current().transaction()).dispatch()
        await source.fork(at=0)

    source = await app.workflow("source").then(leaf).dispatch({"kind": "fork"})
    await source.cancel()
    child = app.workflow("child").for_each("items", leaf)
    flow = app.workflow("root").max_tree_spend(100).run_workflow(child).then(spread)
    with app.acting_for("acme", tags={"team": "a"}):
        run = await flow.dispatch({"kind": "branch of a child", "items": [0]})
    await app.worker().flush()

    rows = await conn.fetch("SELECT labels ->> 'kind', account, tags ->> 'team', root_id FROM spend_ledger")
    kinds = ["branch of a child", "fork", "hook", "job", "job of a job", "machine", "run of a hook"]
    assert sorted(map(tuple, rows)) == [(kind, "acme", "a", run.id) for kind in kinds]
    status = await run.status()
    assert (status.account, status.budget.spend, status.budget.tree_spend) == ("acme", 3, 7)


async def test_a_step_can_name_an_account_of_its_own(app, ledger):
    @app.step(account="tenant:{item}")
    async def ask(state, item):
        await current().charge(1)

    await outcome(app, app.workflow("flow").account("house").for_each("items", ask), {"items": ["a", "b"]})
    assert sorted(await ledger("account")) == [("tenant:a",), ("tenant:b",)]


@pytest.mark.parametrize("concurrency", [1, 100])
async def test_a_branch_with_an_account_of_its_own_changes_no_other_branch(app, ledger, concurrency):
    @app.step
    async def ask(state):
        await current().charge(1)

    own = app.step(ask.function, name="own", account="guest")
    flow = app.workflow("flow").account("house").parallel([own, ask, ask]).parallel([ask, own, ask])
    await flow.dispatch()
    await app.worker(concurrency=concurrency).flush()
    assert sorted(await ledger("account")) == [("guest",)] * 2 + [("house",)] * 4


@pytest.mark.parametrize("budget", ["max_spend", "max_tree_spend"])
async def test_plain_jobs_and_hooks_cannot_pass_their_runs_limit(app, ledger, budget):
    @app.job
    async def spender(depth: int):
        if depth:
            await app.jobs.dispatch_many(spender.bind(depth - 1) for _ in range(3))
        await current().charge(60)

    @spender.on_buried
    async def hook(status):
        await current().charge(60)

    @app.step
    async def start(state):
        await spender.dispatch(2)

    status = await outcome(app, getattr(app.workflow("flow"), budget)(200).then(start))
    assert (status.status, status.budget.spend) == ("completed", 180)
    assert await ledger("amount") == [(60,)] * 3
    buried = await app.jobs.list(status="buried")
    assert {(job.attempts, f"{budget} is 200" in job.error) for job in buried} == {(1, True)}


async def test_the_cost_of_a_plain_job_counts_against_the_tree_once_before_it_starts(app):
    started = []

    @app.job(cost_units=4, backoff=[0])
    async def heavy(name: str):
        started.append(name)
        if current().attempt == 1:
            raise ConnectionError

    @app.step
    async def start(state):
        await app.jobs.dispatch_many(heavy.bind("in the tree") for _ in range(5))
        await heavy.options(detached=True).dispatch("detached")

    run = await app.workflow("flow").max_tree_cost_units(14).then(start).dispatch()
    async with app.worker():
        await eventually(lambda: len(started) == 8)
        await reaches(run, "completed")
    assert sorted(started) == ["detached"] * 2 + ["in the tree"] * 6
    assert (await run.status()).budget.tree_cost_units == 13
    buried = await app.jobs.list(status="buried")
    assert ["max_tree_cost_units is 14, but 17" in job.error for job in buried] == [True, True]


async def test_detached_work_leaves_the_tree_and_keeps_the_account(app, conn):
    @app.job
    async def job():
        await current().charge(100)

    @app.step
    async def step(state, event=None):
        await current().charge(100)

    @app.step
    async def start(state):
        await job.options(detached=True).dispatch()
        await app.workflow("other").then(step).dispatch(detached=True)
        await app.machine("machine").state("only").action(step).dispatch(detached=True)

    flow = app.workflow("flow").max_tree_spend(0).max_tree_workflows(0).account("acme").then(start)
    status = await outcome(app, flow)
    assert (status.status, status.budget.tree_spend) == ("completed", 0)
    assert (await app.accounts.balance("acme")).spent == 300
    assert await conn.fetchval("SELECT count(*) FROM spend_ledger WHERE root_id = $1", status.id) == 0


@pytest.mark.parametrize("has_ended", [False, True])
async def test_cancelling_descendants_reaches_plain_jobs_at_any_depth(app, has_ended):
    handles, is_running = {}, asyncio.Event()

    @app.job
    async def later(): ...

    @app.job
    async def stubborn():
        handles["job of a job"] = await later.options(delay=3600).dispatch()
        handles["detached"] = await later.options(delay=3600, detached=True).dispatch()
        handles["run of a job"] = await app.workflow("waits").wait_for_signal("go").dispatch()
        is_running.set()
        try:
            await asyncio.Event().wait()
        finally:
            handles["last words"] = await later.options(delay=3600).dispatch()

    @app.step
    async def start(state):
        handles["job"] = await stubborn.dispatch()

    flow = app.workflow("root").run_workflow(app.workflow("child").then(start))
    run = await (flow if has_ended else flow.wait_for_signal("go")).dispatch()
    async with app.worker():
        await is_running.wait()
        await reaches(run, "completed" if has_ended else "waiting_for_signal")
        await run.cancel(descendants=True)
        await eventually(lambda: "last words" in handles)
        for name in ("job", "job of a job", "run of a job", "last words"):
            await reaches(handles[name], "cancelled")
    assert (await handles["detached"].status()).status == "scheduled"


async def test_what_a_compensation_dispatches_survives_the_cancel_that_caused_it(app):
    is_running, sent = asyncio.Event(), []

    @app.job
    async def slow_to_stop():
        is_running.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.5)

    @app.job
    async def refund() -> str:
        return "refunded"

    @app.step
    async def start(state):
        await slow_to_stop.dispatch()

    @app.step
    async def undo(state):
        sent.append(await refund.options(delay=0.2).dispatch())

    run = await app.workflow("flow").then(start, compensate=undo).wait_for_signal("go").dispatch()
    async with app.worker():
        await is_running.wait()
        await run.cancel(descendants=True)
        [job] = await eventually(lambda: sent)
        assert await job.result(timeout=20) == "refunded"


@pytest.mark.parametrize("budget", ["max_spend", "max_tree_spend"])
@pytest.mark.parametrize(("cleanup", "spend"), [(0, 10), (5, 15), (10, 20)])
async def test_compensations_and_hooks_run_and_may_spend_only_the_cleanup(app, budget, cleanup, spend):
    ran = []

    @app.step
    async def ask(state):
        await current().charge(10)

    @app.step
    async def undo(state):
        ran.append(current().step_name)
        await current().charge(5)

    flow = getattr(app.workflow("flow"), budget)(10).then(ask, compensate=undo).then(ask).on_failure(undo)
    status = await outcome(app, flow.cleanup_spend(cleanup) if cleanup else flow)
    assert_stopped_by(status, budget, 10, 20)
    assert (ran, status.budget.spend) == (["ask", "on_failure"], spend)


async def test_cleanup_spend_does_not_raise_an_allowance(app):
    await app.accounts.set_allowance("acme", Allowance(0))

    @app.step
    async def ask(state):
        await current().charge(1)

    status = await outcome(
        app, app.workflow("flow").account("acme").cleanup_spend(9).then(ask).on_failure(ask)
    )
    assert (status.status, status.budget.spend) == ("failed", 0)


@pytest.mark.parametrize("budget", ["max_spend", "max_tree_spend"])
async def test_a_fork_is_billed_only_for_itself_and_is_limited_by_what_it_inherits(app, budget):
    @app.step
    async def ask(state):
        await current().charge(10)

    flow = getattr(app.workflow("flow"), budget)(25).account("acme").then(ask).then(ask).then(ask)
    run = app.workflows.get((await outcome(app, flow)).id)
    fork = await run.fork(at=1)
    assert (await fork.status()).budget.spend == 0
    await app.worker().flush()
    second = await fork.fork(at=2)
    await app.worker().flush()

    for handle, spend in ((fork, 10), (second, 0)):
        status = await handle.status()
        assert_stopped_by(status, budget, 25, 30)
        assert (status.account, status.budget.spend) == ("acme", spend)
    assert (await app.accounts.balance("acme")).spent == 30


async def test_a_run_and_its_limits_stay_while_a_job_of_it_can_still_run(app, env):
    refusals = []

    @app.job(max_attempts=1)
    async def later():
        try:
            await current().charge(11)
        except (BudgetExceeded, InvalidTransition) as refusal:
            refusals.append(str(refusal))
            raise

    @app.step
    async def start(state):
        await later.options(delay=timedelta(days=30)).dispatch()

    run = app.workflows.get((await outcome(app, app.workflow("flow").max_spend(10).then(start))).id)
    with pytest.raises(InvalidTransition, match="job"):
        await run.delete()
    for _ in range(3):
        await env.advance(timedelta(days=20))
        await app.worker().flush()
    await app.jobs.retry_buried()
    await app.worker().flush()
    await run.delete()
    await app.jobs.retry_buried()
    await app.worker().flush()
    assert ["max_spend is 10" in refusal for refusal in refusals] == [True, True, False]
    assert "was deleted" in refusals[2]


async def test_a_fake_context_has_an_account_tags_and_labels(app):
    with testing.context(account="acme", tags={"team": "a"}) as context:
        charge = await current().charge(5, labels={"model": "large"})
        await charge.settle(2, labels={"tokens": "1"})
        with app.acting_for("other"):
            assert (current().account, current().tags) == ("other", {"team": "a"})
        assert current().account == "acme"
    assert (context.charges, context.labels) == ([2], [{"model": "large", "tokens": "1"}])
