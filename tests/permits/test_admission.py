import asyncio

import pytest

from queuety_async import (
    BudgetExceeded,
    InvalidDefinition,
    InvalidTransition,
    Queuety,
    Rate,
    current,
    testing,
)
from queuety_async.monitoring import Monitor
from tests.support.waiting import eventually, reaches


async def test_a_permit_waits_for_its_budget_says_why_and_needs_no_poll(
    app, open_app, ask, waiting, no_polls
):
    await app.groups.set_budget("openai", 3)
    first = await ask(uses={"openai": 2}).has_entered()
    second = ask(await open_app(), uses={"tenant:acme": 1, "openai": 2})
    [row] = await waiting()
    assert (row["reason"], row["scope"], row["used"], row["needed"]) == ("group_budget", "group:openai", 2, 2)
    assert not second.entered.is_set()
    await first.leave()
    await second.has_entered()


async def test_a_permit_takes_all_of_its_groups_or_none(app, ask, waiting):
    await app.groups.set_budget("tenant:*", 1)
    await app.groups.set_budget("openai", 2)
    await ask(uses={"tenant:a": 1, "openai": 1}).has_entered()
    ask(uses={"tenant:a": 1, "openai": 1})
    await waiting()
    await ask(uses={"tenant:b": 1, "openai": 1}).has_entered()


async def test_permits_and_jobs_share_one_budget_and_neither_starves(app):
    await app.groups.set_budget("model", 4)
    in_use = most = 0

    async def use(units):
        nonlocal in_use, most
        in_use += units
        most = max(most, in_use)
        await asyncio.sleep(0.005)
        in_use -= units

    @app.job(uses={"model": "{units}"})
    async def job(units: int) -> None:
        await use(units)

    async def call(units):
        async with app.permit(uses={"model": units}):
            await use(units)

    async def keep_busy(start):
        while not is_over:
            await start()

    async def dispatch(units):
        await (await job.dispatch(units)).result(20)

    async with app.worker(system_memory_awareness=False):
        for light, heavy in ((call, dispatch), (dispatch, call)):
            is_over = False
            load = asyncio.gather(*(keep_busy(lambda light=light: light(1)) for _ in range(12)))
            await eventually(lambda: in_use >= 2)
            await asyncio.wait_for(heavy(4), 20)
            is_over = True
            await load
    assert most == 4


async def test_units_that_are_given_back_to_a_rate_can_be_used_at_once(app, open_app, ask, waiting, no_polls):
    await app.groups.set_rate("tokens", Rate(1000, per=3600))
    first = await ask(uses={"tokens": 900}).has_entered()
    second = ask(await open_app(), uses={"tokens": 900})
    assert (await waiting())[0]["reason"] == "group_rate"
    await first.leave(uses={"tokens": 100})
    await second.has_entered()
    await second.leave()
    with pytest.raises(TimeoutError, match="tokens"):
        async with app.permit(uses={"tokens": 1}, timeout=0):
            pass


async def test_a_settle_can_raise_what_a_rate_counts_and_it_leaves_with_the_window(app, env, ask, waiting):
    await app.groups.set_rate("tokens", [Rate(1000, per=60), Rate(5000, per=3600)])
    await (await ask(uses={"tokens": 10}).has_entered()).leave(uses={"tokens": 1500})
    later = ask(uses={"tokens": 10})
    assert (await waiting())[0]["used"] == 1500
    await env.advance(61)
    await later.has_entered()


async def test_a_refund_never_frees_what_later_calls_have_used(app, env, ask, waiting):
    await app.groups.set_rate("tokens", Rate(1000, per=60))
    slow = await ask(uses={"tokens": 1000}).has_entered()
    await env.advance(61)
    await (await ask(uses={"tokens": 1000}).has_entered()).leave()
    await slow.leave(uses={"tokens": 0})
    ask(uses={"tokens": 1})
    assert (await waiting())[0]["used"] == 1000


@pytest.mark.parametrize("name", ["tokens", "tok*"])
async def test_a_permit_from_before_a_rate_was_set_gives_nothing_back_to_it(app, ask, waiting, name):
    await app.groups.set_budget(name, 5000)
    uncounted = await ask(uses={"tokens": 1000}).has_entered()
    await app.groups.set_rate(name, Rate(1000, per=60))
    await (await ask(uses={"tokens": 1000}).has_entered()).leave()
    await uncounted.leave(uses={"tokens": 0})
    with pytest.raises(TimeoutError, match="tokens"):
        async with app.permit(uses={"tokens": 1}, timeout=0):
            pass


@pytest.mark.parametrize(("first", "then"), [("tokens", "tokens"), ("tok*", "tokens"), ("tokens", "tok*")])
async def test_a_permit_from_before_a_window_grew_gives_nothing_back_to_it(app, env, ask, first, then):
    longer = [Rate(1000, per=1), Rate(1000, per=3600)]
    await app.groups.set_rate(first, Rate(1000, per=1))
    if then == "tok*":
        await app.groups.set_rate(then, longer)  # The exact name wins until its rate is removed.
    forgotten = await ask(uses={"tokens": 1000}).has_entered()
    await env.advance(5)
    await app.worker().flush()  # Its retention deletes the count that has expired.
    await (app.groups.remove_rate(first) if then == "tok*" else app.groups.set_rate(then, longer))
    await (await ask(uses={"tokens": 1000}).has_entered()).leave()
    await forgotten.leave(uses={"tokens": 0})
    with pytest.raises(TimeoutError, match="tokens"):
        async with app.permit(uses={"tokens": 1}, timeout=0):
            pass


async def test_a_permit_gives_units_back_to_a_rate_that_has_changed_meanwhile(app, ask):
    await app.groups.set_rate("tokens", Rate(1000, per=60))
    counted = await ask(uses={"tokens": 1000}).has_entered()
    await app.groups.set_rate("tokens", Rate(1001, per=60))
    await counted.leave(uses={"tokens": 0})
    await ask(uses={"tokens": 1001}).has_entered()


async def test_a_pause_holds_permits_and_the_most_urgent_goes_first(app, ask, waiting):
    await app.groups.set_budget("model", 1)
    await app.groups.pause("model")
    await app.queues.pause("*")
    low, urgent = ask(uses={"model": 1}, priority="low"), ask(uses={"model": 1}, priority="URGENT")
    assert {row["reason"] for row in await waiting(2)} == {"group_paused"}
    await app.groups.resume("model")
    await urgent.has_entered()
    assert not low.entered.is_set()


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
async def test_a_permit_that_gives_up_takes_and_charges_nothing(app, ask, waiting, ledger, ending):
    await app.groups.set_budget("model", 1)
    await app.groups.set_rate("tokens", Rate(100, per=3600))
    holder = await ask(uses={"model": 1}).has_entered()
    with app.acting_for("acme"):
        late = ask(uses={"tokens": 100, "model": 1}, spend=5, timeout=0.2 if ending == "timeout" else None)
    if ending == "cancel":
        await waiting()
        late.task.cancel()
    with pytest.raises(TimeoutError if ending == "timeout" else asyncio.CancelledError):
        await late.task
    await holder.leave()
    await ask(uses={"tokens": 100, "model": 1}).has_entered()
    assert await ledger() == []


async def test_a_caller_that_is_cancelled_at_any_moment_leaves_nothing_behind(app, ask, ledger):
    await app.groups.set_rate("tokens", Rate(100, per=3600))
    await (await ask(uses={"tokens": 1}).has_entered()).leave(uses={"tokens": 0})
    entered = 0
    for turns in range(30):
        caller = ask(uses={"tokens": 1}, spend=1)
        await asyncio.sleep(turns * 0.0002)
        caller.task.cancel()
        await asyncio.wait([caller.task])
        entered += caller.entered.is_set()
    assert len(await ledger()) == entered
    await ask(uses={"tokens": 100 - entered}).has_entered()
    assert len((await Monitor(app).permits()).oldest) == 1


async def test_a_permit_that_gives_up_behind_a_full_request_of_endings_is_never_admitted(
    app, ask, waiting, ledger, monkeypatch, caplog
):
    monkeypatch.setattr("queuety_async.permits.line.MOST_AT_ONCE", 1)
    await app.groups.set_budget("model", 1)
    async with app.permit(uses={"model": 1}):
        quitter = ask(uses={"model": 1}, spend=5)
        await waiting()
        patient = ask(uses={"model": 1}, spend=7)
        await waiting(2)
        quitter.task.cancel()
    await patient.has_entered()
    assert await ledger() == [(7, False)]
    assert caplog.text == ""


async def test_the_sum_skips_permits_that_have_ended_and_never_one_that_is_held(app, conn, ask, monkeypatch):
    monkeypatch.setattr("queuety_async.permits.line.ADVANCE_OLDEST_CLAIM_EVERY", 2)
    await app.groups.set_budget("model", 2)

    async def take_a_few():
        for _ in range(4):
            await (await ask(uses={"model": 1}).has_entered()).leave()

    await take_a_few()
    await ask(uses={"model": 1}).has_entered()
    held_claim = await conn.fetchval("SELECT claim FROM jobs")
    await take_a_few()
    with pytest.raises(TimeoutError):
        async with app.permit(uses={"model": 2}, timeout=0):
            pass
    assert await conn.fetchval("SELECT oldest_claim FROM workers WHERE holds_permits") == held_claim


async def test_the_budget_is_freed_however_the_block_ends(app, conn):
    await app.groups.set_budget("model", 1)
    for _ in range(2):
        with pytest.raises(KeyError):
            async with app.permit(uses={"model": 1}, timeout=20):
                raise KeyError
    assert (await Monitor(app).permits()).oldest == []


async def test_what_could_never_fit_is_refused_at_once(app):
    await app.groups.set_budget("model", 3)
    await app.groups.set_rate("tokens", Rate(10))
    for uses, budget in (({"model": 4}, "group_cost_budget"), ({"tokens": 11}, "group_rate_limit")):
        with pytest.raises(BudgetExceeded) as refusal:
            async with app.permit(uses=uses):
                pass
        assert refusal.value.budget == budget


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"uses": ["model"]}, "must be a dict"),
        ({"uses": {"model": -1}}, "units of 'model'"),
        ({"uses": {"model": "{tokens}"}}, "whole number"),
        ({"uses": {"": 1}}, "A group"),
        ({"uses": dict.fromkeys("abcdefghi", 1)}, "limit is 8"),
        ({"spend": 1.5}, "spend"),
        ({"labels": {"model": 7}}, "label"),
        ({"timeout": -1}, "timeout"),
        ({"priority": "soon"}, "priority"),
    ],
)
def test_a_wrong_argument_is_refused_by_name_when_it_is_given(terms, cause):
    with pytest.raises(InvalidDefinition, match=cause):
        Queuety().permit(**terms)


async def test_a_settle_must_name_the_permits_groups_and_come_inside_its_block(app, ledger):
    async with app.permit(uses={"model": 1}, spend=10) as permit:
        with pytest.raises(InvalidDefinition, match=r"'tokens'.*model"):
            permit.settle(spend=4, uses={"tokens": 1})
    with pytest.raises(InvalidTransition, match="has ended"):
        permit.settle(spend=1)
    assert await ledger() == [(4, True)]


async def test_only_its_caller_can_end_a_permit(app, ask, waiting):
    await app.groups.pause("model")
    caller = ask(uses={"model": 1})
    [row] = await waiting()
    with pytest.raises(InvalidTransition, match="is a permit"):
        await app.jobs.get(row["id"]).cancel()
    await app.groups.resume("model")
    await caller.has_entered()


async def test_a_handler_needs_no_slot_and_no_time_for_its_wait(app, env, ask, waiting):
    await app.groups.set_budget("model", 1)
    holder = await ask(uses={"model": 1}).has_entered()

    @app.job(timeout=5, max_attempts=1)
    async def call() -> str:
        async with app.permit(uses={"model": 1}):
            return "called"

    async with app.worker(concurrency=1, lease=3600):
        job = await call.dispatch()
        await waiting()
        await env.advance(20)
        await asyncio.sleep(0.1)
        await holder.leave()
        assert await job.result(20) == "called"


async def test_naming_a_group_on_a_job_and_on_its_permit_warns_once(app, caplog):
    @app.job(uses={"model": 1})
    async def twice() -> None:
        for group in ("other", "model", "model"):
            async with app.permit(uses={group: 1}):
                pass

    async with app.worker():
        for _ in range(2):
            await reaches(await twice.dispatch(), "completed")
    assert caplog.text.count("'twice' takes a permit of a group that its job uses too") == 1


async def test_a_handler_with_permits_can_be_tested_without_a_database():
    app = Queuety()
    with testing.context() as context:
        async with app.permit(uses={"model": 1}, spend=100) as permit:
            assert current() is context
            permit.settle(spend=7)
    assert context.charges == [7]
