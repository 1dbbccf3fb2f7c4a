"""`queuety account` and `queuety spend`."""

from datetime import datetime

import pytest

from queuety_async import current


@pytest.fixture
async def charged(app, env):
    @app.job(account="tenant:{tenant}")
    async def ask(tenant: str, model: str, amount: int):
        charge = await current().charge(100, labels={"model": model})
        if amount != 100:
            await charge.settle(amount)

    for moment, calls in {
        "2099-01-31T23:30Z": [("acme", "large", 30), ("globex", "large", 100)],
        "2099-02-02T12:00Z": [("acme", "small", 2), ("acme", "large", 40)],
    }.items():
        await env.advance(datetime.fromisoformat(moment) - await env.now())
        for call in calls:
            await ask.options(tags={"team": call[1]}).dispatch(*call)
        await app.worker().flush()


async def test_allowances_and_credit_can_be_set_and_seen(queuety, charged):
    assert (
        "per month (UTC)"
        in (await queuety("account", "set-allowance", "tenant:*", 500, "--per", "Month")).out
    )
    assert (await queuety("account", "allowances")).row("tenant:*") == "tenant:* 500 month UTC set"
    credit = ("account", "credit", "tenant:acme", 50, "--idempotency-key", "p1")
    assert (await queuety(*credit)).row("Remaining") == "Remaining 508"
    assert "nothing was added" in (await queuety(*credit)).out
    assert (await queuety("account", "list")).row("acme").startswith("tenant:acme 42 0 550 508 month")
    assert (await queuety.json("account", "show", "tenant:globex"))["spent"] == 0

    await queuety("account", "unset-allowance", "tenant:*")
    assert (await queuety("account", "show", "tenant:globex")).row("Spent") == "Spent 100"
    assert "no allowance" in await queuety.refusal("account", "remove-allowance", "tenant:*")


async def test_spend_is_summed_as_asked(queuety, charged):
    async def totals(*arguments):
        return [(*each["by"].values(), each["spent"]) for each in await queuety.json("spend", *arguments)]

    assert (await queuety("spend")).row("globex") == "tenant:globex 100 100 1"
    assert await totals("--by", "month", "--by", "label:model", "--account", "tenant:acme") == [
        ("2099-01", "large", 30),
        ("2099-02", "large", 40),
        ("2099-02", "small", 2),
    ]
    assert await totals("--until", "2099-02", "--account", "tenant:g*") == [("tenant:globex", 100)]
    assert await totals("--by", "Month", "--timezone", "europe/warsaw") == [("2099-02", 172)]
    assert await totals("--since", "1d", "--tag", "team=large", "--by", "day,tag:team") == [
        ("2099-02-02", "large", 40)
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["spend", "--by", "colour"], "'colour'"),
        (["spend", "--since", "2099-13-01"], "--since"),
        (["spend", "--timezone", "Mars"], "'Mars'"),
        (["account", "set-allowance", "acme", 5, "--per", "year"], "'year'"),
        (["account", "set-allowance", "acme", 5], "--per"),
        (["account", "credit", "tenant:*", 5], "pattern"),
    ],
)
async def test_a_mistake_is_named(queuety, arguments, cause):
    assert cause in await queuety.refusal(*arguments)


async def test_single_charges_are_listed_and_exported(queuety, charged):
    found = await queuety.json("account", "charges", "tenant:acme", "--label", "model=large")
    assert [each["amount"] for each in found] == [40, 30]
    assert "tenant:globex 100 no" in (await queuety("account", "charges", "--unsettled")).row("globex")
    assert len((await queuety("account", "charges", "--csv", "--since", "2099-02")).out.splitlines()) == 3
