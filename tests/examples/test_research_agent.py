import asyncio
import importlib
import os
import re
import signal
import sys

import pytest

from queuety_async import Allowance, WorkflowFailed
from tests.examples.programs import ROOT, new_database
from tests.support import model_provider as fake
from tests.support.waiting import eventually, reaches

QUESTION = "What did the closure of the bridge do to Marrow?"
PARTS = ["Why did the bridge close?", "How many used the ferry?", "Where did the market move?"]
DOCUMENTS = ROOT / "examples/research_agent/documents"
MODULE = "examples.research_agent.research"
DRAFT = "From bridge.md. From ferry.md. From market.md."


def model(body):
    """The lead delegates three parts and joins the answers. A researcher names its first passage's file."""
    is_lead = body["tools"][0]["function"]["name"] == "delegate"
    results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    if is_lead:
        return " ".join(results) or [("delegate", {"question": part}) for part in PARTS]
    if results:
        return f"From {re.search(r'[a-z]+[.]md', results[0])[0]}."
    return [("search", {"words": body["messages"][-1]["content"]})]


@pytest.fixture
async def provider(monkeypatch):
    async with fake.model_provider() as provider:
        provider.model = model
        monkeypatch.setenv("RESEARCH_BASE_URL", f"{provider.url}/v1")
        monkeypatch.setenv("RESEARCH_MODEL", "my-model")
        monkeypatch.setenv("RESEARCH_PRICE", f"{fake.INPUT},{fake.OUTPUT},{fake.CACHED},0,{fake.REASONING}")
        monkeypatch.delenv("RESEARCH_API_KEY", raising=False)
        yield provider


@pytest.fixture
async def example(provider):
    """It reads its settings as it is imported."""
    example = importlib.import_module(MODULE)
    del sys.modules[MODULE]
    async with example.http:
        yield example


@pytest.fixture
def queuety_app(example):
    return example.app


@pytest.fixture
def start(example):
    def start(tenant="acme", **limits):
        options = example.research.options(account=f"tenant:{tenant}", **limits)
        return options.dispatch(QUESTION, str(DOCUMENTS))

    return start


async def test_the_bill_matches_and_a_draft_waits_days_for_its_approval(app, env, provider, start):
    run = await start()
    await app.worker().flush()
    await env.advance(6 * 86_400)
    await app.worker().flush()
    assert (await run.status()).status == "waiting_for_signal"

    await run.signal("review", {"approved": True})
    await app.worker().flush()

    assert await run.result(timeout=0) == DRAFT
    budget = (await run.status()).budget
    assert (len(provider.uses), budget.started_workflows) == (2 + 3 * 2, 3)
    assert budget.tree_spend == (await app.accounts.balance("tenant:acme")).spent == provider.billed


async def test_a_rejected_draft_is_not_the_result(app, start):
    run = await start()
    await run.signal("review", {"approved": False})
    await app.worker().flush()

    with pytest.raises(WorkflowFailed, match="rejected"):
        await run.result(timeout=0)


async def test_a_tenant_that_is_out_of_money_stops_alone_and_goes_on_after_paying(app, provider, start):
    await app.accounts.set_allowance("tenant:poor", Allowance(100, per="month"))
    poor, rich = await start("poor"), await start("rich")
    async with app.worker(), app.worker():
        assert "allowance is 100" in (await reaches(poor, "failed")).error
        await reaches(rich, "waiting_for_signal")
        await app.accounts.credit("tenant:poor", 100_000)
        await poor.retry()
        await reaches(poor, "waiting_for_signal")

    balances = [await app.accounts.balance(f"tenant:{name}") for name in ("poor", "rich")]
    assert [balance.spent for balance in balances] == [provider.billed / 2] * 2


async def test_researchers_that_ramble_never_take_the_bill_past_the_limit(app, provider, start):
    provider.faults = ["rambles"] * 10
    run = await start(max_tree_spend=30_000)
    await app.worker().flush()

    status = await run.status()
    assert (status.status, "max_tree_spend" in status.error) == ("failed", True)
    assert 20_000 < status.budget.tree_spend == provider.billed <= 30_000


async def test_a_researcher_that_never_stops_leaves_a_gap(app, provider, start):
    def stubborn(body):
        is_stuck = any(message.get("content") == PARTS[1] for message in body["messages"])
        return [("search", {"words": "xyzzy"})] if is_stuck else model(body)

    provider.model = stubborn
    run = await start()
    await run.signal("review", {"approved": True})
    await app.worker().flush()

    gap = "The researcher failed. Go on without this answer."
    assert await run.result(timeout=0) == DRAFT.replace("From ferry.md.", gap)


def command(*arguments, **variables):
    return asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "examples.research_agent", *map(str, arguments)),
        cwd=ROOT,
        env=os.environ | variables,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )


async def outcome(starting):
    process = await starting
    output, _ = await process.communicate()
    return process.returncode, output.decode()


@pytest.mark.slow
async def test_the_commands_of_the_readme_lead_to_a_report_through_a_ctrl_c(provider, queuety_dsn):
    provider.model = lambda body: said if isinstance(said := model(body), list) else f"\x1b{said}"
    provider.faults = [None] * 7 + ["stalls"]
    ask = ("ask", "acme", QUESTION, DOCUMENTS)
    async with new_database(queuety_dsn) as dsn:
        interrupted = await command(*ask, QUEUETY_DSN=dsn)
        await eventually(lambda: len(provider.uses) == 8, timeout=60)
        interrupted.send_signal(signal.SIGINT)
        run_id = re.search(rb"Run (\d+)", (await interrupted.communicate())[0])[1].decode()

        code, asked = await outcome(command(*ask, QUEUETY_DSN=dsn))
        assert code == 0, asked
        assert f"Run {run_id}\n" in asked
        assert f"\n{DRAFT}\n\nSpent $0." in asked
        reviewed = await outcome(command("review", run_id, "--approve", QUEUETY_DSN=dsn))

    assert (reviewed, len(provider.uses)) == ((0, f"{DRAFT}\n"), 8 + 1)


@pytest.mark.slow
async def test_there_is_no_default_endpoint():
    code, output = await outcome(
        command("ask", "acme", QUESTION, DOCUMENTS, RESEARCH_BASE_URL="", QUEUETY_DSN="")
    )

    assert (code, output.partition(":")[0]) == (1, "Set RESEARCH_BASE_URL and RESEARCH_MODEL")
