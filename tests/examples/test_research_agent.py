import asyncio
import os
import re
import sys
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from examples.research_agent.prompts import questions_in
from examples.research_agent.provider import seconds_until
from examples.research_agent.research import app as research_app
from examples.research_agent.research import research
from queuety_async import Rate, WorkflowFailed
from tests.examples.programs import ROOT, new_database
from tests.examples.provider import Provider
from tests.support.waiting import reaches

QUESTION = "What did the closure of the bridge do to Marrow?"
DOCUMENTS = ROOT / "examples/research_agent/documents"


@pytest.fixture
async def provider(monkeypatch):
    async with Provider().serving() as provider:
        monkeypatch.setenv("RESEARCH_BASE_URL", provider.url)
        monkeypatch.setenv("RESEARCH_MODEL", "test")
        monkeypatch.delenv("RESEARCH_API_KEY", raising=False)
        yield provider


@pytest.fixture
def queuety_app(provider):
    return research_app


async def start(max_tokens=20_000, question=QUESTION, folder=DOCUMENTS):
    return await research.max_tree_spend(max_tokens).dispatch({"question": question, "folder": str(folder)})


async def drafted(app, run):
    async with app.worker():
        return await reaches(run, "waiting_for_signal")


async def test_the_bill_matches_and_only_an_approved_draft_is_published(app, provider):
    run = await start()
    status = await drafted(app, run)

    assert provider.served == 1 + 4 + 1
    assert status.budget.tree_spend == provider.billed
    assert await run.artifacts() == {}

    await run.signal("approval", {"approved": True})
    await app.worker().flush()

    report = (await run.artifacts())["report"]
    assert report == f"{provider.answer}\n\nSources: bridge.md, ferry.md, market.md"


async def test_a_rejected_draft_is_not_published(app):
    run = await start()
    await run.signal("approval", {"approved": False})
    async with app.worker():
        with pytest.raises(WorkflowFailed, match="rejected"):
            await run.result(timeout=20)

    assert await run.artifacts() == {}


@pytest.mark.parametrize("max_tokens", [100, 700, 1200])
async def test_the_bill_never_passes_the_budget(app, provider, max_tokens):
    provider.answer = "word " * 200
    run = await start(max_tokens)
    async with app.worker():
        status = await reaches(run, "failed")

    assert status.budget.tree_spend == provider.billed <= max_tokens
    assert "max_tree_spend" in status.error


async def test_runs_on_two_workers_share_the_providers_budget(app, provider):
    provider.plan = "Why did the bridge close?"
    runs = [await start() for _ in range(4)]
    async with app.worker(), app.worker():
        statuses = [await reaches(run, "waiting_for_signal") for run in runs]

    assert provider.breaches == 0
    assert sum(status.budget.tree_spend for status in statuses) == provider.billed


async def test_calls_weigh_on_the_budget_by_their_cost(app, provider):
    provider.calls_at_once = 3
    run = await start()
    await drafted(app, run)

    assert (provider.most_active, provider.breaches) == (3, 0)


async def test_calls_wait_for_the_tokens_per_minute(app, env, provider):
    provider.tokens_per_minute = 1200
    await app.groups.set_rate("provider", Rate(1200, per=60))
    run = await start()
    minutes = 0
    while (await run.status()).status != "waiting_for_signal":
        await app.worker().flush()
        provider.skipped_seconds += 61
        await env.advance(61)
        minutes += 1
        assert minutes < 10

    assert minutes > 2
    assert provider.breaches == 0
    assert (await run.status()).budget.tree_spend == provider.billed


async def test_a_429_pauses_every_call_for_its_retry_after_and_costs_nothing(app, env, provider):
    provider.refusals = {0: (429, {"Retry-After": "600"})}
    refused = await start()
    await app.worker().flush()
    other = await start()
    await env.advance(540)
    await app.worker().flush()

    assert len(provider.prompts) == 1

    await env.advance(61)
    statuses = [await drafted(app, run) for run in (refused, other)]

    assert sum(status.budget.tree_spend for status in statuses) == provider.billed
    assert {job.attempts for job in await app.jobs.list(name="call_model")} == {1}


@pytest.mark.parametrize("refusal", [(401,), (429, None, "insufficient_quota")])
async def test_a_refusal_that_waiting_cannot_mend_fails_the_run_at_once(app, provider, refusal):
    provider.refusals = {0: refusal}
    run = await start()
    await app.worker().flush()

    status = await run.status()
    assert (status.status, status.budget.tree_spend, len(provider.prompts)) == ("failed", 0, 1)
    assert f"Refused with {refusal[0]}" in status.error


async def test_a_call_of_unknown_cost_stays_charged_and_is_retried(app, env, provider):
    provider.refusals = {0: (500,)}
    run = await start()
    await app.worker().flush()
    charged = (await run.status()).budget.tree_spend
    await env.advance(60)

    assert (await drafted(app, run)).budget.tree_spend == charged + provider.billed > provider.billed


async def test_a_server_that_reports_no_usage_is_charged_the_worst_case(app, provider):
    provider.reports_usage = False

    assert (await drafted(app, await start())).budget.tree_spend > provider.billed


async def test_one_failed_agent_does_not_fail_the_research(app, provider):
    provider.refusals = {2: (400,)}

    assert len((await drafted(app, await start())).state["agent_results"]) == 3


@pytest.mark.parametrize(
    ("plan", "agents"),
    [
        (None, 1),
        ("I cannot help.", 1),
        ("".join(f"Is the ferry number {n}? " for n in range(30)), 4),
    ],
    ids=["empty", "useless", "endless"],
)
async def test_any_plan_leads_to_a_draft(app, provider, plan, agents):
    provider.plan = plan

    assert (await drafted(app, await start())).budget.started_workflows == agents


async def test_a_draft_that_ran_out_of_tokens_says_so(app, provider):
    provider.answer = "word " * 200

    assert "word [cut off]" in (await drafted(app, await start())).state["draft"]


async def test_a_folder_with_nothing_to_read_is_named(app, tmp_path):
    run = await start(folder=tmp_path)
    await app.worker().flush()

    assert str(tmp_path) in (await run.status()).error


async def test_a_call_larger_than_the_whole_rate_fails_instead_of_waiting(app, provider):
    run = await start(question="why " * 20_000)
    await app.worker().flush()

    assert "RESEARCH_TOKENS_PER_MINUTE" in (await run.status()).error


def test_questions_are_picked_out_of_an_untidy_plan():
    reply = 'Sure:\n\n1. **Why did it close?**\n- "why did it close?"\n3) Who paid for it?\n4. And wh'

    assert questions_in(reply, first="Who paid for it?") == ["Who paid for it?", "Why did it close?"]


def test_answers_that_a_planner_adds_are_not_taken_for_questions():
    reply = "1. Why did it close?\n\nThis closure was for safety.\n\n2. Did other cities do so?\n"

    assert questions_in(reply, first="Why?") == ["Why?", "Why did it close?", "Did other cities do so?"]


def test_retry_after_may_be_seconds_a_date_or_nonsense():
    in_a_minute = format_datetime(datetime.now(UTC) + timedelta(minutes=1), usegmt=True)

    assert [seconds_until(text) for text in ("7", "0.5", "0", "", "soon", "-1")] == [7, 0.5, 1, 10, 10, 10]
    assert 30 < seconds_until(in_a_minute) <= 60


async def command(*arguments, **variables):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "examples.research_agent", *map(str, arguments)),
        cwd=ROOT,
        env=os.environ | variables,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await process.communicate()
    return process.returncode, output.decode()


@pytest.mark.slow
async def test_the_commands_of_the_readme_lead_to_a_report(provider, queuety_dsn):
    provider.answer = "Trade \x1b[2Jfell."
    async with new_database(queuety_dsn) as dsn:
        code, asked = await command("ask", QUESTION, DOCUMENTS, QUEUETY_DSN=dsn)
        assert code == 0, asked
        assert f"Spent {provider.billed} of 20000 tokens." in asked
        assert "\x1b" not in asked
        run_id = re.match(r"Run (\d+)", asked)[1]

        assert await command("resume", run_id, QUEUETY_DSN=dsn) == (0, asked)
        code, report = await command("review", run_id, "--approve", QUEUETY_DSN=dsn)

    assert (code, provider.served) == (0, 6)
    assert report.endswith("fell.\n\nSources: bridge.md, ferry.md, market.md\n")


@pytest.mark.slow
async def test_there_is_no_default_endpoint():
    code, output = await command("ask", QUESTION, DOCUMENTS, RESEARCH_BASE_URL="", QUEUETY_DSN="")

    assert (code, output) == (1, "Set RESEARCH_BASE_URL: this agent has no default endpoint or model.\n")
