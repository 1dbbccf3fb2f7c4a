"""Schedules that a running program sets, pauses and resumes."""

import asyncio
from datetime import timedelta

import pytest

from queuety_async import InvalidDefinition, NotFound, current
from tests.schedules.test_firing import HOUR, ran_after
from tests.support.waiting import eventually


@pytest.fixture
def digest(app):
    @app.job(concurrency_group="tenant:{tenant}")
    async def digest(tenant: str) -> str:
        return tenant

    return digest


async def results(app):
    jobs = await app.jobs.list(status="completed", limit=10_000)
    return sorted(await asyncio.gather(*(app.jobs.get(job.id).result() for job in jobs)))


async def test_any_worker_fires_a_schedule_that_was_set(app, env, open_app, digest):
    await app.schedules.set("digest:acme", digest.options(priority="high").bind("acme"), every=HOUR)
    stranger = await open_app()
    await env.advance(HOUR)
    assert await stranger.worker().flush() == 0
    [job] = await app.jobs.list()
    assert (job.priority, job.concurrency_group) == ("high", "tenant:acme")
    assert (await app.jobs.get(job.id).status()).payload == {"tenant": "acme"}
    status = await app.schedules.status("digest:acme")
    assert (status.target, status.last_job_id, status.is_declared) == ("digest", job.id, False)


async def test_a_run_keeps_its_children_tags_and_account(app, env, open_app):
    @app.step
    async def whose(state):
        return {"account": current().account, "n": state["n"]}

    flow = app.workflow("parent").run_workflow(app.workflow("child").then(whose), "child")
    with app.acting_for("acme", tags={"by": "Ana"}):
        await app.schedules.set("report", flow.tags(kind="daily").bind({"n": 1}), cron="0 * * * *")
    await env.advance(HOUR)
    await (await open_app()).worker().flush()
    await app.worker().flush()
    [run] = await app.workflows.list(name="parent")
    assert (await app.workflows.get(run.id).result(timeout=0))["child"]["account"] == "acme"
    assert run.tags == {"by": "Ana", "kind": "daily"}
    assert run.definition_hash == flow.definition_hash


async def test_a_job_keeps_the_account_that_it_was_set_for(app, env, digest):
    with app.acting_for("acme"):
        await app.schedules.set("digest", digest.bind("acme"), every=HOUR)
    await ran_after(env, HOUR)
    assert [job.account for job in await app.jobs.list()] == ["acme"]


async def test_erasing_an_account_or_tags_removes_their_schedules(app, digest):
    for name, account, tags in (("a", "acme", {}), ("b", None, {"user": "Ana"}), ("c", "other", {})):
        with app.acting_for(account, tags=tags):
            await app.schedules.set(name, digest.bind(name), every=HOUR)
    await app.erase(account="acme")
    await app.erase(tags={"user": "Ana"})
    assert [each.name for each in await app.schedules.list()] == ["c"]


async def test_a_durable_function_can_set_a_schedule_and_be_scheduled(app, env):
    @app.durable
    async def remind(tenant: str) -> str:
        return tenant.upper()

    @app.durable
    async def sign_up(tenant: str) -> None:
        await app.schedules.set(f"remind:{tenant}", remind.bind(tenant), every=HOUR)

    await sign_up.dispatch("acme")
    await app.worker().flush()
    await ran_after(env, HOUR)
    run = app.workflows.get((await app.schedules.status("remind:acme")).last_run_id)
    assert await run.result(timeout=0) == "ACME"
    assert (await run.status()).parent_id is None


async def test_setting_again_changes_the_call_and_keeps_the_tick_of_the_same_timing(app, env, digest):
    await app.schedules.set("digest", digest.bind("first"), every=HOUR)
    await env.advance(HOUR / 2)
    await app.schedules.set("digest", digest.bind("second"), every=HOUR)
    assert await ran_after(env, HOUR / 2) == 1
    await app.schedules.set("digest", digest.bind("third"), every=3 * HOUR)
    assert [await ran_after(env, wait * HOUR) for wait in (2, 1)] == [0, 1]
    assert await results(app) == ["second", "third"]


async def test_a_set_schedule_wins_over_a_declared_one(app, env, digest):
    await app.schedules.set("digest", digest.bind("set"), every=HOUR)
    app.schedule("digest", digest.bind("declared"), every=60)
    assert [await ran_after(env, wait) for wait in (0, 60, HOUR)] == [0, 0, 1]
    assert await results(app) == ["set"]


@pytest.mark.parametrize("how", ["set", "declared"])
async def test_a_paused_schedule_drops_its_ticks_and_keeps_its_phase(app, env, digest, how):
    if how == "set":
        await app.schedules.set("digest", digest.bind("acme"), every=HOUR)
    else:
        app.schedule("digest", digest.bind("acme"), every=HOUR)
    first_tick = (await app.schedules.status("digest")).next_at
    await app.schedules.pause("digest")
    assert await ran_after(env, 2.5 * HOUR) == 0
    assert (await app.schedules.status("digest")).is_paused
    await app.schedules.resume("digest")
    assert (await app.schedules.status("digest")).next_at == first_tick + 2 * HOUR
    assert [await ran_after(env, wait) for wait in (0, HOUR / 2)] == [0, 1]


async def test_resuming_one_that_is_not_paused_loses_no_tick(app, env, digest):
    await app.schedules.set("digest", digest.bind("acme"), every=HOUR)
    await env.advance(HOUR)
    await app.schedules.resume("digest")
    assert await app.worker().flush() == 1


async def test_a_schedule_that_is_declared_under_a_running_worker_fires(app, digest):
    async with app.worker():
        await (await digest.dispatch("first")).result(timeout=20)
        app.schedule("digest", digest.bind("acme"), every=0.05)

        async def has_fired():
            return "acme" in await results(app)

        await eventually(has_fired)


async def test_a_schedule_is_set_or_not_with_the_callers_transaction(app, conn, digest):
    for name, end in (("kept", "COMMIT"), ("dropped", "ROLLBACK")):
        await conn.execute("BEGIN")
        await app.schedules.set(name, digest.bind(name), every=HOUR, connection=conn)
        await conn.execute(end)
    assert [each.name for each in await app.schedules.list()] == ["kept"]


async def test_schedules_are_listed_by_prefix_and_page(app, digest):
    for name in ("a", "digest:1", "digest:2", "digest:3", "digest_", "z"):
        await app.schedules.set(name, digest.bind(name), every=HOUR)
    page = await app.schedules.list(prefix="digest:", limit=2)
    rest = await app.schedules.list(prefix="digest:", after=page[-1].name)
    assert [[each.name[-1] for each in found] for found in (page, rest)] == [["1", "2"], ["3"]]


async def test_mistakes_are_named(app, digest):
    for call in (app.schedules.pause, app.schedules.resume, app.schedules.status):
        with pytest.raises(NotFound, match="no schedule named 'nightly'"):
            await call("nightly")
    with pytest.raises(InvalidDefinition, match=r"'nightly' takes what \.bind"):
        await app.schedules.set("nightly", digest, every=HOUR)
    with pytest.raises(InvalidDefinition, match="'nightly' has a wrong cron"):
        await app.schedules.set("nightly", digest.bind("acme"), cron="at night")


async def test_one_that_cannot_fire_keeps_its_tick_and_holds_up_no_other(app, env, conn, digest, caplog):
    for name in ("a", "damaged", "newer", "too heavy", "z"):
        cost = 2 if name == "too heavy" else 1
        await app.schedules.set(name, digest.options(cost_units=cost).bind(name), every=HOUR)
    await app.queues.set_budget("default", 1)
    call = await conn.fetchval("SELECT call FROM schedules WHERE name = 'damaged'")
    await conn.execute("UPDATE schedules SET call = '[]' WHERE name = 'damaged'")
    await conn.execute("UPDATE schedules SET call_format = 99 WHERE name = 'newer'")
    await env.advance(HOUR)
    async with app.worker():

        async def have_fired(*names):
            return await results(app) == list(names)

        await eventually(lambda: have_fired("a", "z"))
        await eventually(lambda: "the schedule 'damaged'" in caplog.text)
        assert "'too heavy' missed a tick" in caplog.text
        await conn.execute("UPDATE schedules SET call = $1 WHERE name = 'damaged'", call)
        await eventually(lambda: have_fired("a", "damaged", "z"))


@pytest.mark.slow
async def test_one_that_waits_for_a_users_transaction_holds_up_no_other(app, env, conn, digest):
    unique = digest.options(unique=True)
    await app.schedules.set("held", unique.bind("held"), every=HOUR)
    await app.schedules.set("free", digest.bind("free"), every=HOUR)
    async with app.worker(), conn.transaction():
        await unique.options(connection=conn).dispatch("held")
        await env.advance(HOUR)
        await eventually(lambda: results(app))
        assert await results(app) == ["free"]


@pytest.mark.slow
async def test_5000_that_tick_together_fire_once_in_few_transactions(app, env, conn, digest):
    """With a transaction for each, handlers' charges would wait for a connection behind them all."""
    names = [f"{number:04}" for number in range(5000)]
    await asyncio.gather(*(app.schedules.set(name, digest.bind(name), cron="0 8 1 1 *") for name in names))
    await env.advance(timedelta(days=366))
    assert sum(await asyncio.gather(*(app.worker().flush() for _ in range(3)))) == 5000
    assert await results(app) == names
    assert await conn.fetchval("SELECT count(DISTINCT xmin::text) FROM schedules") < 50
