"""Allowances, credit, balances and the ledger."""

import asyncio
from datetime import datetime, timedelta

import msgspec
import pytest

from queuety_async import Allowance, InvalidDefinition, Queuety, current, testing
from tests.workflows.scenes import assert_stopped_by, outcome


async def go_to(env, moment):
    await env.advance(datetime.fromisoformat(moment) - await env.now())


async def figures(app, account):
    balance = await app.accounts.balance(account)
    return balance.limit, balance.spent, balance.unsettled, balance.remaining


async def test_an_allowance_can_be_reached_and_not_passed(app, pay, ledger, conn):
    await app.accounts.set_allowance("tenant:*", Allowance(100, per="month"))
    assert await figures(app, "tenant:acme") == (100, 0, 0, 100)

    assert await pay("tenant:acme", 90, 60) is None
    refusal = await pay("tenant:acme", 41)
    assert (refusal.budget, refusal.limit, refusal.needed) == ("allowance", 100, 101)
    assert "'tenant:acme'" in str(refusal)
    assert await pay("tenant:acme", 40) is None
    assert await pay("tenant:globex", 100, 130) is None

    assert await figures(app, "tenant:acme") == (100, 100, 40, 0)
    assert await figures(app, "tenant:globex") == (100, 130, 0, 0)
    assert await ledger("account, amount, is_settled") == [
        ("tenant:acme", 60, True),
        ("tenant:acme", 40, False),
        ("tenant:globex", 130, True),
    ]
    rows = await conn.fetch("SELECT * FROM account_status ORDER BY account")
    assert [dict(row) for row in rows] == [msgspec.structs.asdict(each) for each in await app.accounts.list()]
    assert len(rows) == 2


async def test_an_exact_name_wins_then_the_longest_pattern_and_a_set_value_over_a_declared_one(open_app):
    app = await open_app(allowances={"*": Allowance(1), "tenant:*": Allowance(2), "tenant:big": Allowance(3)})

    async def limits():
        return [(await app.accounts.balance(name)).limit for name in ("staff", "tenant:a", "tenant:big")]

    assert await limits() == [1, 2, 3]
    await app.accounts.set_allowance("tenant:*", Allowance(20))
    await open_app(allowances={"tenant:*": Allowance(2)})
    assert await limits() == [1, 20, 3]
    await app.accounts.set_allowance("tenant:*", None)
    assert await limits() == [1, 2, 3]
    await app.accounts.remove_allowance("tenant:big")
    await app.accounts.remove_allowance("*")
    assert await limits() == [None, 2, 2]


@pytest.mark.parametrize(
    ("per", "timezone", "now", "resets_at"),
    [
        ("day", "UTC", "2099-03-10T23:00Z", "2099-03-11T00:00Z"),
        ("week", "UTC", "2099-03-15T12:00Z", "2099-03-16T00:00Z"),
        ("Month\n", "europe/warsaw", "2099-03-05T12:00Z", "2099-03-31T22:00Z"),
        ("day", "Asia/Kathmandu", "2099-03-10T18:14Z", "2099-03-10T18:15Z"),
    ],
)
async def test_periods_follow_the_calendar_of_their_time_zone(app, env, pay, per, timezone, now, resets_at):
    await go_to(env, now)
    await app.accounts.set_allowance("acme", Allowance(10, per, timezone))
    await app.accounts.credit("acme", 5)
    assert await pay("acme", 15) is None
    resets_at = datetime.fromisoformat(resets_at)
    assert (await app.accounts.balance("acme")).resets_at == resets_at

    await env.advance(resets_at - await env.now() - timedelta(seconds=30))
    assert await pay("acme", 1)
    await env.advance(31)
    assert await figures(app, "acme") == (10, 0, 0, 10)
    assert await pay("acme", 10) is None
    assert await pay("acme", 1)


async def test_an_allowance_holds_in_the_hour_after_a_midnight_that_comes_twice(app, env, pay):
    await go_to(env, "2099-11-01T04:10Z")
    await app.accounts.set_allowance("acme", Allowance(10, "day", "America/Havana"))
    assert await pay("acme", 10) is None
    assert await pay("acme", 1)


async def test_a_settle_belongs_to_the_period_of_its_charge(app, env):
    await go_to(env, "2099-01-31T23:59Z")
    await app.accounts.set_allowance("acme", Allowance(100, per="month"))

    @app.job(account="acme")
    async def straddle():
        january = await current().charge(100)
        await env.advance(120)
        await current().charge(30)
        await january.settle(7)

    await straddle.dispatch()
    await app.worker().flush()
    assert await figures(app, "acme") == (100, 30, 30, 70)
    await app.accounts.set_allowance("acme", Allowance(100))
    assert await figures(app, "acme") == (100, 37, 30, 63)


async def test_an_allowance_that_is_set_later_counts_what_its_period_holds(app, env, pay):
    for day, amount in [("2099-01-31", 1), ("2099-02-01", 20), ("2099-02-02", 300), ("2099-02-03", 4000)]:
        await go_to(env, f"{day}T12:00Z")
        await pay("acme", amount, amount)
    assert await figures(app, "acme") == (None, 4321, 0, None)
    for per, spent in [("day", 4000), ("week", 4300), ("month", 4320), (None, 4321)]:
        await app.accounts.set_allowance("acme", Allowance(5000, per))
        assert (await app.accounts.balance("acme")).spent == spent


async def test_credit_with_no_period_lasts_and_a_key_counts_once_for_each_account(app, env, pay):
    await app.accounts.set_allowance("*", Allowance(0))
    assert await pay("acme", 1)
    added = await asyncio.gather(*(app.accounts.credit("acme", 50, idempotency_key="p1") for _ in range(5)))
    assert sorted(added) == [False] * 4 + [True]
    assert await app.accounts.credit("globex", 7, idempotency_key="p1")
    await env.advance(timedelta(days=90))
    assert await pay("acme", 50) is None
    assert await pay("acme", 1)
    assert (await app.accounts.balance("acme")).resets_at is None


async def test_a_charge_counts_against_its_run_tree_and_account_or_none_of_them(app):
    await app.accounts.set_allowance("acme", Allowance(15))

    @app.step
    async def ask(state):
        await current().charge(10)

    flow = app.workflow("flow").max_tree_spend(100).account("acme").then(ask).then(ask)
    status = await outcome(app, flow)
    assert_stopped_by(status, "allowance", 15, 20)
    assert (status.budget.spend, status.budget.tree_spend) == (10, 10)
    assert [job.attempts for job in await app.jobs.list(workflow_id=status.id)] == [1, 1]

    await app.accounts.credit("acme", 100)
    assert_stopped_by(await outcome(app, flow.max_spend(9)), "max_spend", 9, 10)
    assert (await app.accounts.balance("acme")).spent == 10


async def test_the_ledger_outlives_runs_and_its_purge_changes_no_balance(env, open_app, ledger):
    await go_to(env, "2099-01-01T12:00Z")
    app = await open_app(
        retention=60, ledger_retention=timedelta(days=3), allowances={"acme": Allowance(100, per="month")}
    )

    @app.step
    async def ask(state):
        charge = await current().charge(50, labels={"model": "large"})
        await charge.settle(30, labels={"tokens": "12"})
        await current().charge(5)

    status = await outcome(app, app.workflow("flow").account("acme").tags(team="a").then(ask))
    await env.advance(timedelta(days=1))
    await app.worker().flush()
    assert await app.workflows.list() == []
    assert await ledger("amount, labels, tags, workflow_id, root_id") == [
        (30, '{"model": "large", "tokens": "12"}', '{"team": "a"}', status.id, status.id),
        (5, None, '{"team": "a"}', status.id, status.id),
    ]

    await env.advance(timedelta(days=3))
    await app.worker().flush()
    assert await ledger("amount") == []
    assert await figures(app, "acme") == (100, 35, 5, 65)
    await app.accounts.set_allowance("acme", Allowance(100, per="month", timezone="Asia/Tokyo"))
    assert await figures(app, "acme") == (100, 35, 5, 65)


async def test_workers_that_charge_one_account_at_once_use_it_exactly(app, open_app):
    await app.accounts.set_allowance("acme", Allowance(100))
    apps = [app, await open_app(), await open_app()]
    for each in apps:

        @each.job(account="acme")
        async def ask():
            await current().charge(3)

    jobs = await app.jobs.dispatch_many(ask.bind() for _ in range(60))
    async with apps[0].worker(concurrency=5), apps[1].worker(concurrency=5), apps[2].worker(concurrency=5):
        await asyncio.gather(*(job.result(timeout=20) for job in jobs), return_exceptions=True)
    assert len(await app.jobs.list(status="completed")) == 33
    assert (await app.accounts.balance("acme")).spent == 99


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Allowance(-1), "amount"),
        (lambda: Allowance(1.5), "amount"),
        (lambda: Allowance(2**63), "amount"),
        (lambda: Allowance(1, per="year"), "per.*'year'"),
        (lambda: Allowance(1, per=86_400), "per"),
        (lambda: Allowance(1, per="day", timezone="Mars/Olympus"), "time zone 'Mars/Olympus'"),
        (lambda: Allowance(1, per="day", timezone="CET"), "time zone 'CET'"),
        (lambda: Queuety(allowances={"acme": 100}), "allowance of 'acme'"),
        (lambda: Queuety(allowances={"acme": None}), "allowance of 'acme'"),
        (lambda: Queuety(allowances={"a*b": Allowance(1)}), "star"),
        (lambda: Queuety(allowances=[Allowance(1)]), "allowances"),
        (lambda: Queuety(ledger_retention="soon"), "ledger_retention"),
        (lambda: Queuety().acting_for(""), "account"),
        (lambda: Queuety().acting_for("tenant:*"), "pattern"),
        (lambda: Queuety().acting_for(tags={"request": 7}), "tag 'request'"),
        (lambda: Queuety().workflow("w").account(7), "account"),
        (lambda: Queuety().workflow("w").cleanup_spend(-1), "cleanup_spend"),
        (lambda: Queuety().job(account="tenant:{oops}")(lambda tenant: None), "oops"),
        (lambda: Queuety().job(lambda: None).options(tags=["a"]), "tags"),
        (lambda: Queuety().job(lambda: None).options(detached="yes"), "detached"),
    ],
)
def test_a_bad_setting_is_refused_by_name(make, cause):
    with pytest.raises(InvalidDefinition, match=cause):
        make()


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"model": 4}, "label 'model'"),
        ({"": "a"}, "label's name"),
        ("large", "labels"),
        ({"a": "\x00"}, "label 'a'"),
    ],
)
async def test_a_bad_label_is_refused_by_name(labels, cause):
    with testing.context() as context, pytest.raises(InvalidDefinition, match=cause):
        await context.charge(1, labels=labels)
    assert context.charges == []


@pytest.mark.parametrize("amount", [0, -5, 1.5, True, 2**63])
async def test_a_bad_credit_is_refused(amount):
    with pytest.raises(InvalidDefinition, match="credit's amount"):
        await Queuety().accounts.credit("acme", amount)
