"""Each claim of the README, tried on the README's own program."""

import asyncio
import re
import signal
import subprocess
import sys
import types

import pytest

from queuety_async import Allowance, WorkflowFailed
from tests.docs.test_examples import ROOT, database, examples  # noqa: F401
from tests.support.waiting import eventually

README = ROOT / "README.md"
[SOURCE] = examples(README)
PROGRAM = SOURCE.removesuffix("asyncio.run(main())\n")


@pytest.fixture
def readme(monkeypatch):
    module = types.ModuleType("readme")
    monkeypatch.setitem(sys.modules, "readme", module)
    exec(PROGRAM, vars(module))
    return module


@pytest.fixture
def queuety_app(readme):
    return readme.app


@pytest.mark.usefixtures("database")
def test_it_prints_what_it_says_each_time():
    said = re.findall(r"print\(.*\)  # (.*)", SOURCE)
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", SOURCE], cwd=ROOT, text=True).split() == said


def test_its_links_and_the_changelogs_lead_somewhere():
    text = README.read_text() + (ROOT / "CHANGELOG.md").read_text()
    assert [path for path in re.findall(r"\]\(([^)#]+)", text) if not (ROOT / path).exists()] == []


@pytest.mark.slow
async def test_a_run_outlives_its_worker_and_repeats_only_the_call_that_was_under_way(readme, env, conn):
    dies_in_the_third_call = f"""
import os, signal
{PROGRAM.replace("app = Queuety(", f"app = Queuety({env.dsn!r}, schema={env.schema!r},")}

@app.middleware
async def die(context, call_next):
    if (reply := await call_next()) == "done":
        os.kill(os.getpid(), signal.SIGKILL)
    return reply

asyncio.run(app.worker(lease=1).run())
"""
    run = await readme.agent.options(account="tenant:acme").dispatch(["tides"])
    await run.signal("approval", {"by": "ana"})
    worker = await asyncio.create_subprocess_exec(sys.executable, "-c", dies_in_the_third_call, cwd=ROOT)
    assert await worker.wait() == -signal.SIGKILL

    async with env.app.worker():
        assert await run.result(timeout=30) == "ana"
    assert [job.attempts for job in await env.app.jobs.list(name="think")] == [2, 1, 1]
    assert await conn.fetchval("SELECT sum(amount) FROM spend_ledger") == 4 * 900


async def test_several_workers_keep_to_one_budget_and_the_waiting_job_says_why(readme, app):
    started, may_end = [], asyncio.Event()

    @app.middleware
    async def hold(context, call_next):
        started.append(context.job_id)
        await may_end.wait()
        return await call_next()

    jobs = await app.jobs.dispatch_many(readme.think.bind([]) for _ in range(21))
    async with app.worker(concurrency=15), app.worker(concurrency=15):
        await eventually(lambda: len(started) >= 20)
        [waiting] = [job for job in jobs if job.id not in started]
        explanation = await waiting.explain()
        may_end.set()
    assert f"`{explanation}`" in README.read_text()


async def test_several_workers_keep_to_one_rate(readme, app):
    await app.jobs.dispatch_many(readme.think.bind([]) for _ in range(520))
    await asyncio.gather(app.worker().flush(), app.worker().flush())
    await app.worker().flush()
    assert await app.jobs.count(status="completed") == 500


async def test_a_loop_stops_at_its_runs_cap(readme, app):
    @app.middleware
    async def never_done(context, call_next):
        reply = await call_next()
        return "more" if reply == "done" else reply

    run = await readme.agent.dispatch([])
    async with app.worker():
        with pytest.raises(WorkflowFailed, match="max_tree_spend is 50000"):
            await run.result(timeout=30)
    assert (await run.status()).budget.spend == 52 * 900


async def test_a_loop_stops_at_its_tenants_allowance_and_each_charge_is_in_the_ledger(readme, app, conn):
    await app.accounts.set_allowance("tenant:acme", Allowance(5_000, per="month"))
    run = await readme.agent.options(account="tenant:acme").dispatch([])
    async with app.worker():
        with pytest.raises(WorkflowFailed, match="allowance is 5000, but 5800"):
            await run.result(timeout=30)
    rows = await conn.fetch("SELECT account, amount FROM spend_ledger")
    assert [tuple(row) for row in rows] == [("tenant:acme", 900)] * 2
