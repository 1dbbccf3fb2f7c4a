"""Work that draws on several groups."""

import asyncio
import json
import random
from collections import Counter

import pytest

from queuety_async import BudgetExceeded, InvalidDefinition, InvalidPayload, Rate, RetryLater
from tests.resources.gates import waits_for
from tests.support.waiting import eventually


@pytest.mark.parametrize("seed", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (30, 81))])
async def test_no_group_is_ever_over_its_budget_and_all_work_ends(app, start_worker, no_polls, seed):
    budgets = {"a": 5, "b": 7, "c": 6, "tenant:0": 3, "tenant:1": 3}
    held, highest, ended = Counter(), Counter(), []

    @app.job
    async def work(uses: dict[str, int], seconds: float):
        held.update(uses)
        highest.update(held - highest)
        await asyncio.sleep(seconds)
        held.subtract(uses)
        ended.append(uses)

    def call():
        uses = {name: chance.choice([1, 1, 2, budgets[name]]) for name in chance.sample(list(budgets), 3)}
        return work.options(uses=uses, queue=chance.choice("xy")).bind(uses, chance.random() / 300)

    chance = random.Random(seed)
    for name in "abc":
        await app.groups.set_budget(name, budgets[name])
    await app.groups.set_budget("tenant:*", 3)
    await app.jobs.dispatch_many(call() for _ in range(150))
    for queues in (None, ["x"], ["y"]):
        await start_worker(queues=queues)
    await eventually(lambda: len(ended) == 150, 12)
    assert highest == budgets


async def test_a_job_takes_all_of_its_groups_or_none_and_names_the_one_that_refuses(
    app, conn, gates, start_worker
):
    await app.groups.set_budget("tenant", 5)
    await app.groups.set_rate("tokens", Rate(100, per=600))
    await app.groups.set_budget("provider", 2)
    await start_worker()
    await gates.start("first", uses={"provider": 2})
    job = await gates.dispatch("second", uses={"tenant": 3, "tokens": 60, "provider": 1})
    why = await waits_for(job, "group_budget")
    assert str(why) == "group provider has 2 of 2 units in use; this job needs 1"
    usage = "SELECT name, active_units, rate_used FROM budget_usage WHERE kind = 'group' ORDER BY name"
    assert [tuple(row) for row in await conn.fetch(usage)] == [
        ("provider", 2, 0),
        ("tenant", 0, 0),
        ("tokens", 0, 0),
    ]
    gates.open("first")
    await gates.running("second")
    assert [tuple(row) for row in await conn.fetch(usage)] == [
        ("provider", 1, 0),
        ("tenant", 3, 0),
        ("tokens", 60, 60),
    ]


@pytest.mark.parametrize("order", [list, reversed], ids=["tenant first", "provider first"])
async def test_a_full_tenant_reserves_nothing_of_the_provider(app, gates, start_worker, no_polls, order):
    def uses(tenant, units):
        return dict(order([(f"tenant:{tenant}", 1), ("provider", units)]))

    await app.groups.set_budget("tenant:*", 1)
    await app.groups.set_budget("provider", 4)
    await start_worker()
    await gates.start("first", uses=uses("full", 1))
    heavy = await gates.dispatch("heavy", uses=uses("full", 4))
    for tenant in "abc":
        await gates.start(tenant, uses=uses(tenant, 1))
    assert (await heavy.explain()).scope == "group:tenant:full"


async def test_a_job_that_is_heavy_in_two_busy_groups_is_not_starved(app, start_worker):
    started = []

    @app.job
    async def work(name, seconds):
        started.append(name)
        await asyncio.sleep(seconds)

    for group in "ab":
        await app.groups.set_budget(group, 4)
        light = work.options(uses={group: 1}, queue="light")
        await app.jobs.dispatch_many(light.bind("light", 0.02 + n % 7 / 100) for n in range(1000))
    for queue in ("light", "heavy"):
        await start_worker(queues=[queue])
    await eventually(lambda: len(started) > 16)
    heavy = await work.options(uses={"a": 4, "b": 4}, queue="heavy").dispatch("heavy", 0)
    before = len(started)
    await heavy.result(20)
    assert started.index("heavy") - before < 100


async def test_tenants_take_turns_at_one_provider_while_others_use_another(app, gates):
    gates.open_all()
    await app.groups.set_budget("scarce", 1)
    for tenant in "ace":
        await gates.dispatch_many(tenant, 6, uses={tenant: 1, "scarce": 1})
    for tenant in "bd":
        await gates.dispatch_many("other", 100, uses={tenant: 1, "ample": 1})
    await app.worker(concurrency=8, system_memory_awareness=False).flush()
    order = [name for name in gates.started if name != "other"]
    assert [sorted(order[n : n + 3]) for n in range(0, 18, 3)] == [["a", "c", "e"]] * 6


async def test_a_pause_of_any_group_holds_even_work_that_takes_nothing_of_it(app, gates):
    gates.open_all()
    await app.groups.pause("b")
    job = await gates.dispatch("job", uses={"a": 1, "b": 0})
    assert await app.worker().flush() == 0
    assert str(await job.explain()) == "group b is paused"
    await app.groups.resume("b")
    assert await app.worker().flush() == 1


async def test_amounts_for_one_group_add_up(app, gates, start_worker):
    await app.groups.set_budget("g", 5)
    await start_worker()
    await gates.start("first", concurrency_group="g", concurrency_limit=2, cost_units=2, uses={"g": 1})
    job = await gates.dispatch(
        "second", concurrency_group="g", concurrency_limit=2, cost_units=2, uses={"g": 1}
    )
    assert str(await waits_for(job, "group_budget")) == "group g has 3 of 5 units in use; this job needs 3"


async def test_templates_are_filled_for_every_kind_of_work(app, open_app, conn):
    uses = {"tenant:{tenant}": 1, "tokens": "{tokens}"}

    @app.job(uses=uses)
    async def call(tenant: str, tokens: int): ...

    @app.job(uses={"tokens": 100_000})
    async def fixed(): ...

    @app.step(uses=uses)
    async def step(state): ...

    @app.step
    async def branch(state, item): ...

    @app.step(uses=uses)
    async def action(state, event): ...

    await app.groups.set_rate("tokens", Rate(10**9, per=600))
    await app.worker().flush()
    await call.dispatch("typed", 1)
    await (await open_app()).jobs.dispatch("call", {"tenant": "named", "tokens": 10})
    await conn.execute(
        "SELECT dispatch('call', $1::text), dispatch('fixed')", json.dumps({"tenant": "sql", "tokens": 100})
    )
    workflow = app.workflow("w").then(step).for_each("items", branch, "results", uses={"tokens": "{item}"})
    await workflow.dispatch({"tenant": "run", "tokens": 1000, "items": [4000, 6000]})
    machine = app.machine("m").state("idle").on("go", "busy").state("busy").action(action).on("go", "idle")
    await (await machine.dispatch({"tenant": "machine", "tokens": 1_000_000})).send("go")
    assert await app.worker().flush() == 8
    assert await conn.fetchval("SELECT rate_used FROM budget_usage WHERE name = 'tokens'") == 1_111_111
    with pytest.raises(InvalidPayload, match="tokens"):
        await call.dispatch("typed", -1)


async def test_work_that_could_never_fit_is_refused_or_set_aside(app, gates):
    @app.step(uses={"a": 1, "b": 9})
    async def step(state): ...

    gates.open_all()
    early = await gates.dispatch("early", uses={"a": 1, "b": 9})
    await app.groups.set_rate("b", [Rate(100, per=600), Rate(8, per=1)])
    for refused in (gates.dispatch("late", uses={"a": 1, "b": 9}), app.workflow("w").then(step).dispatch()):
        with pytest.raises(BudgetExceeded, match="group 'b'"):
            await refused
    await gates.dispatch("light", uses={"a": 1, "b": 1})
    assert await app.worker().flush() == 1
    assert (await early.explain()).reason == "oversized"
    await app.groups.set_rate("b", None)
    assert await app.worker().flush() == 1


async def test_a_retried_job_still_uses_its_groups(app, gates):
    job = await gates.dispatch("job", uses={"a": 1})
    await job.cancel()
    await job.retry()
    await app.groups.pause("a")
    assert await app.worker().flush() == 0


@pytest.mark.parametrize(
    ("uses", "problem"),
    [
        (["openai"], "must be a dict"),
        ({"": 1}, "non-empty"),
        ({"a": -1}, "units of 'a'"),
        ({"a": 1.5}, "units of 'a'"),
        ({"a": "many"}, "one field"),
        ({"a:{": 1}, "malformed"),
        ({"a:{nobody}": 1}, "'nobody'"),
        (dict.fromkeys("abcdefghi", 1), "the limit is 8"),
    ],
)
def test_a_bad_uses_is_refused_by_name(app, uses, problem):
    with pytest.raises(InvalidDefinition, match=problem):
        app.job(lambda: None, name="bad", uses=uses)


async def test_a_claim_that_gives_up_a_reservation_goes_on_to_the_next_job(app, gates, start_worker, caplog):
    await app.groups.set_budget("provider", 2)
    await app.groups.set_budget("tenant:*", 1)
    await start_worker()
    await gates.start("holder", uses={"provider": 1})
    heavy = await gates.dispatch("heavy", uses={"tenant:a": 1, "provider": 2})
    await eventually(lambda: app.db.fetch("SELECT FROM queuety.live_reservations"))
    await gates.dispatch("light", uses={"tenant:b": 1, "provider": 1})
    await app.groups.pause("tenant:a")
    await gates.running("light")
    assert (await heavy.explain()).reason == "group_paused"
    assert "failed" not in caplog.text


@pytest.mark.parametrize("own", [{"uses": {"tenant": 1, "provider": 1}}, {"concurrency_group": "tenant"}])
async def test_retry_later_pauses_the_provider_wherever_it_stands_among_the_groups(app, gates, own):
    @app.job(**{"uses": {"provider": 1}} | own)
    async def throttled():
        raise RetryLater(600, pause="group")

    await throttled.dispatch()
    await app.worker().flush()
    for group in ("provider", "tenant"):
        other = await gates.dispatch(group, uses={"another tenant": 1, group: 1})
        assert (await other.explain()).scope == f"group:{group}"
