import csv
import io
import re
from datetime import datetime

import pytest

from queuety_async import Allowance, current
from queuety_async.monitoring import ledger
from tests.dashboard.reading import follow, words


@pytest.fixture
def charge(app):
    """Makes a charge, and settles it unless it is of 100."""

    @app.job
    async def ask(model: str, amount: int):
        made = await current().charge(100, labels={"model": model, "tokens": str(amount)})
        if amount != 100:
            await made.settle(amount)

    async def charge(account, amount, model="large"):
        await ask.options(account=account).dispatch(model, amount)
        await app.worker().flush()

    return charge


def amounts(response):
    rows = re.findall(r'<tr id="charge-.*?</tr>', response.text, re.DOTALL)
    return [int(re.findall(r"<b>(\d+)</b>", row)[0]) for row in rows]


async def test_an_account_shows_its_period_through_time_and_by_label(app, env, mount, charge):
    await app.accounts.set_allowance("tenant:*", Allowance(1000, per="month"))
    for day, amount, model in (
        ("01-31", 7, "large"),
        ("02-01", 30, "large"),
        ("02-02", 2, "small"),
        ("02-04", 100, "large"),
    ):
        await env.advance(datetime.fromisoformat(f"2099-{day}T13:00Z") - await env.now())
        await charge("tenant:acme", amount, model)
    await charge("tenant:globex", 5)
    client = await mount()

    listing = words(await client.get("accounts"))
    assert re.search("tenant:acme 100 100 unsettled 132 / 1,000 868 .* tenant:globex", listing)
    assert "acme" not in words(await client.get("accounts?name=GLOB"))

    page = await client.get("account?name=tenant:acme")
    assert re.findall(r"From (\d+ \w+) [^<]*: ([1-9]\d*), making (\d+)", page.text) == [
        ("01 Feb", "30", "30"),
        ("02 Feb", "2", "32"),
        ("04 Feb", "100", "132"),
    ]
    assert "large 2 100 unsettled 130 small 1 2" in words(page)
    assert amounts(page) == [100, 2, 30]
    assert amounts(await client.get("account?name=tenant:acme&span=7d")) == [100, 2, 30, 7]
    for query, found in {
        "account=tenant:acme&label=model=large": [100, 30, 7],
        "status=unsettled": [100],
        "since=2099-02-01&until=2099-02-04": [2, 30],
    }.items():
        assert amounts(await client.get(f"charges?{query}")) == found
    assert "such as 2027-01-31" in words(await client.get("charges?since=yesterday"), 400)


async def test_a_run_shows_what_its_whole_tree_spent_on_and_the_charges_outlast_it(app, mount):
    @app.step
    async def ask(state):
        call = state.get("item", state)
        await (await current().charge(50, labels={"model": call["model"]})).settle(call["amount"])

    child = app.workflow("child").then(ask)
    root = await (app.workflow("root").then(ask).start_workflows("items", child)).dispatch(
        {"model": "large", "amount": 40, "items": [{"model": "small", "amount": 3}]}
    )
    await app.worker().flush()
    client = await mount()
    assert re.search(
        "Spent on 43 in 2 charges .* large 1 40 small 1 3", words(await client.get(f"runs/{root.id}"))
    )
    for _ in range(2):
        assert amounts(await client.get(f"charges?run={root.id}")) == [3, 40]
        await app.workflows.purge()


async def test_charges_beyond_the_window_are_paged_to_and_exported(mount, conn, monkeypatch):
    monkeypatch.setattr(ledger, "WINDOW", 100)
    await conn.execute("""
        INSERT INTO charges (id, at, amount, is_settled, account)
        SELECT n, now() - (300 - n) / 7 * interval '1 second', n, n > 1, 'acme'
        FROM generate_series(1, 260) AS n""")
    client = await mount()
    for query, expected in (("", list(range(260, 0, -1))), ("status=unsettled", [1])):
        page = await client.get(f"charges?{query}")
        assert "newest" in words(page)
        found = amounts(page)
        while 'rel="next"' in page.text:
            found += amounts(page := await follow(client, page, "next"))
        assert found == expected
        exported = csv.DictReader(io.StringIO((await client.get(f"charges.csv?{query}")).text))
        assert [int(row["amount"]) for row in exported] == expected


async def test_exported_cells_stay_text_in_a_spreadsheet(mount, charge):
    risky = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "007", "1e5", "TRUE", "March 1"]
    for account in [*risky, 'żółć, "a"']:
        await charge(account, 5)
    response = await (await mount()).get("charges.csv")
    rows = list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))[::-1]
    assert [row["account"] for row in rows] == [*(f"'{name}" for name in risky), 'żółć, "a"']
    assert (rows[0]["job_id"][0], rows[0]["labels"]) == ("#", '{"model":"large","tokens":"5"}')


async def test_allowances_and_credit_are_set_and_a_repeat_counts_once(app, post, charge):
    await charge("tenant:acme", 30)
    acme = {"name": "tenant:acme", "per": "month"}
    assert "Did you mean tenant:acme?" in await post(
        "accounts/set-allowance", 202, typed_name="acme", amount="9", per="day"
    )
    assert "spent 30 already" in await post("accounts/set-allowance", 202, **acme, amount="20", seen="")
    assert "changed to 20" in await post("accounts/set-allowance", 409, **acme, amount="900", seen="")
    await post("accounts/set-allowance", 400, **acme, amount=" ")
    await post("accounts/set-allowance", **acme, amount="1,000", seen="20")
    for _ in range(2):
        assert "1,020 left" in await post("accounts/credit", name="tenant:acme", amount="50", once="k")
    await post("accounts/unset-allowance", 409, name="tenant:acme", seen="20")
    assert "Nothing limits it" in await post("accounts/unset-allowance", name="tenant:acme", seen="1000")
