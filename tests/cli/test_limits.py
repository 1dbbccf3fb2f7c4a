import asyncio
import os
import pty
import signal

import pytest

from queuety_async import Rate
from queuety_async.errors import QueuetyError
from queuety_async.operations.scopes import read_rate
from tests.cli.processes import read_until, started


@pytest.mark.parametrize("kind", ["queue", "group"])
async def test_a_budget_and_a_rate_are_set_unset_and_removed(queuety, open_app, kind):
    await open_app(**{f"{kind}_cost_budgets": {"a": 5}, f"{kind}_rate_limits": {"a": Rate(7, per=60)}})
    assert (await queuety.json(kind, "set-budget", "a", 9))["budget"] == 9
    assert "a budget of 9 and a rate of 100 per 1h" in (await queuety(kind, "set-rate", "a", "100/h")).out
    assert "declared budget 5" in (await queuety(kind, "list")).row("0/9")
    assert (await queuety.json(kind, "unset-budget", "a"))["budget"] == 5
    assert (await queuety.json(kind, "unset-rate", "a"))["rate"] == 7
    assert (await queuety.json(kind, "remove-budget", "a"))["budget"] is None
    await queuety(kind, "remove-rate", "a")
    for command in ("unset-budget", "remove-budget", "unset-rate", "remove-rate", "resume"):
        assert f"The {kind} 'a' " in await queuety.refusal(kind, command, "a")
    assert "at least 1" in await queuety.refusal(kind, "set-budget", "a", 0)


async def test_a_pause_holds_jobs_until_it_is_resumed_by_its_own_name(queuety, app):
    @app.job(concurrency_group="tenant:a")
    async def send(): ...

    await send.dispatch()
    await queuety("group", "pause", "tenant:*")
    assert "'tenant:*'" in await queuety.refusal("group", "resume", "tenant:a")
    assert await app.worker().flush() == 0
    await queuety("group", "resume", "tenant:*")
    assert await app.worker().flush() == 1


@pytest.mark.parametrize("text", ["60/m", "60/1m", "60 / 60", "60 per Minute\n", "6_0/60s"])
def test_a_rate_is_read_as_people_type_it(text):
    assert read_rate(text) == Rate(60, per=60)


@pytest.mark.parametrize("text", ["60", "/m", "1,000/h", "1.5/s", "0/s", "5/0", "5/month", "5/fortnight"])
def test_a_wrong_rate_is_refused(text):
    with pytest.raises(QueuetyError, match=r"[Rr]ate"):
        read_rate(text)


async def test_top_shows_who_holds_a_budget_and_what_waits(queuety, app):
    started, finish = asyncio.Event(), asyncio.Event()

    @app.job(concurrency_group="openai", cost_units=5)
    async def summarize():
        started.set()
        await finish.wait()

    await app.groups.set_budget("openai", 8)
    await app.jobs.dispatch_many([summarize.bind(), summarize.bind()])
    async with app.worker(concurrency=7) as worker:
        await started.wait()
        shown, data = await queuety("top"), await queuety.json("top")
        workers = await queuety("worker", "list")
        assert [each["id"] for each in data["workers"]] == [worker.id]
        finish.set()
    assert "summarize (5)" in shown.row("5/8")
    assert shown.row("has 5 of 8 units in use").startswith("1 summarize default")
    assert "working all 1/7" in workers.row("working")
    assert data["queues"][0]["pending"] == {"value": 1, "is_capped": False}


async def test_a_handler_is_removed_with_its_rate_once_no_worker_has_it(queuety, app, conn):
    @app.job(rate_limit=Rate(5, per=60))
    async def old(): ...

    async with app.worker():
        assert "1 live worker" in await queuety.refusal("handler", "remove", "old")
    assert "5 per 1m" in (await queuety("handler", "list")).row("old")
    await queuety("handler", "remove", "old")
    assert await conn.fetch("SELECT * FROM budget_usage") == []
    assert "'old'" in await queuety.refusal("job", "dispatch", "old")
    assert "'old'" in await queuety.refusal("handler", "remove", "old")


@pytest.mark.slow
async def test_on_a_terminal_top_follows_changes_until_ctrl_c(queuety, app):
    keyboard, terminal = pty.openpty()
    async with started("top", "--interval", "100ms", stdin=terminal, stdout=terminal) as top:
        os.close(terminal)
        await read_until(keyboard, b"No limit is set")
        await app.groups.set_budget("openai", 31)
        await read_until(keyboard, b"0/31")
        top.send_signal(signal.SIGINT)
        await read_until(keyboard, b"\x1b[?1049l")  # it gives the screen back
        assert await top.wait() == 130
    os.close(keyboard)


async def test_pausing_a_name_that_nothing_uses_says_so(queuety, open_app):
    await open_app(group_cost_budgets={"openai": 5})
    assert "check its spelling" in (await queuety("group", "pause", "opnai")).out
    assert "check its spelling" not in (await queuety("group", "pause", "openai")).out
