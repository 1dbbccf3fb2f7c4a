import io
import json
import os
import pty
import sys

import pytest
from rich.console import Console

from queuety_async import Abort, current
from queuety_async.cli.display.output import table

HOSTILE = "[bold red]x[/] :smile: \x1b[2J\x9b31m\u202e"


@pytest.fixture
async def echo(app):
    @app.job(concurrency_group="tenant:{who}", cost_units=2)
    async def echo(who: str = "ana", value: object = None):
        if value == "fail":
            raise Abort(HOSTILE)
        await current().put_artifact("seen", who)
        return value

    await app.worker().flush()
    return echo


async def test_a_dispatch_keeps_the_handlers_options_but_for_those_given(queuety, app, echo):
    flags = "--priority", "HIGH", "--delay", "1h 30m", "--queue", "slow", "--max-attempts", 9
    made = await queuety.json("job", "dispatch", "echo", '{"who": "bo"}', *flags)
    job = await app.jobs.get(made["id"]).status()
    assert (job.concurrency_group, job.cost_units, job.priority, job.queue) == (
        "tenant:bo",
        2,
        "high",
        "slow",
    )
    assert job.max_attempts == 9
    assert (job.run_at - job.created_at).total_seconds() == pytest.approx(5400, abs=5)


async def test_a_dispatch_can_wait_for_its_result(queuety, app, echo):
    async with app.worker():
        done = await queuety.json("job", "dispatch", "echo", '{"value": [1, "é"]}', "--wait")
        assert done["result"] == [1, "é"]
        assert "buried" in await queuety.refusal("job", "dispatch", "echo", '{"value": "fail"}', "--wait")
    assert await queuety.json("job", "artifacts", done["id"]) == {"seen": "ana"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_payload_comes_unchanged_from_a_file_or_standard_input(
    queuety, echo, tmp_path, monkeypatch, encoding
):
    payload = {"value": {"z": 2**80, "a": "żółw\0"}}
    data = (json.dumps(payload, ensure_ascii=False) + "\r\n").encode(encoding)
    (tmp_path / "payload.json").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    for source in (f"@{tmp_path}/payload.json", "-"):
        made = await queuety.json("job", "dispatch", "echo", source)
        shown = await queuety.json("job", "show", made["id"])
        assert json.dumps(shown["payload"]) == json.dumps(payload)


async def test_a_bad_dispatch_names_its_cause_and_stores_nothing(queuety, app, echo):
    for arguments, cause in [
        (["ehco"], "'ehco'"),
        (["echo", "{'who': 1}"], "not valid JSON"),
        (["echo", "[1]"], "must map"),
        (["echo", '{"value": NaN}'], "$.value"),
        (["echo", '{"who": "a", "who": "b"}'], "'who' twice"),
        (["echo", "[" * 100_000], "nested"),
        (["echo", '{"who": "\udce9"}'], "not UTF-8"),
        (["echo", "@missing.json"], "No such file"),
        (["echo", __file__], f"write @{__file__}"),
        (["echo", "--delay", "soon"], "--delay"),
        (["echo", "--run-at", "2030-01-01 09:00"], "time zone"),
        (["echo", "--priority", "top"], "urgent"),
        (["echo", "--after", 999], "999"),
    ]:
        assert cause in await queuety.refusal("job", "dispatch", *arguments)
    assert await app.jobs.list() == []


async def test_a_huge_payload_is_refused_without_being_read_to_its_end(queuety, echo, tmp_path, monkeypatch):
    with (tmp_path / "huge.json").open("wb+") as file:
        file.truncate(3 << 30)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(file))
        for source in (f"@{file.name}", "-"):
            assert "64 MiB" in await queuety.refusal("job", "dispatch", "echo", source)
        assert file.tell() < 65 << 20


async def test_a_list_is_filtered_and_paged(queuety, echo):
    first, second, third = [await echo.dispatch(who) for who in ("a", "b", "b")]
    assert f"--before {second.id}" in (await queuety("job", "list", "-n", 2)).out
    assert [job["id"] for job in await queuety.json("job", "list", "--before", second.id)] == [first.id]
    found = await queuety.json("job", "list", "--group", "tenant:b", "--status", "Pending")
    assert [job["id"] for job in found] == [third.id, second.id]
    assert (await queuety("job", "list", "--status", "buried")).out == "No jobs.\n"


async def test_users_text_stays_text(queuety, app, echo):
    job = await echo.dispatch(HOSTILE, "fail")
    await app.worker().flush()
    await echo.options(queue=HOSTILE).dispatch()
    for command in (["job", "list"], ["job", "show", job.id], ["job", "waiting"], ["queue", "list"], ["top"]):
        shown = (await queuety(*command)).out
        assert r"[bold red]x[/] :smile: \x1b[2J\x9b31m\u202e" in shown
        assert not set("\x1b\x9b\u202e") & set(shown + (await queuety(*command, "--json")).out)
    assert "\x1b" not in await queuety.refusal("job", "dispatch", "echo", "--priority", HOSTILE)


async def test_explain_says_why_a_job_waits(queuety, app, echo):
    job = await echo.dispatch()
    await app.groups.pause("tenant:ana")
    assert "group tenant:ana is paused" in (await queuety("job", "explain", job.id)).out
    assert (await queuety.json("job", "explain", job.id))["scope"] == "group:tenant:ana"


async def test_a_job_is_cancelled_and_retried(queuety, echo):
    job = await echo.dispatch()
    assert "not buried or cancelled" in await queuety.refusal("job", "retry", job.id)
    await queuety("job", "cancel", job.id)
    assert (await job.status()).status == "cancelled"
    assert (await queuety.json("job", "retry", job.id))["status"] == "pending"


async def test_buried_jobs_are_retried_in_bulk_only_when_asked(queuety, app, echo):
    for queue in ("a", "a", "b"):
        await echo.options(queue=queue).dispatch(value="fail")
    await app.worker().flush()
    assert "--all" in await queuety.refusal("job", "retry", "--queue", "a")
    assert await queuety.json("job", "retry", "--buried", "--queue", "a") == {"retried": 2}
    assert [job.queue for job in await app.jobs.list(status="buried")] == ["b"]


async def test_an_unknown_id_is_named(queuety):
    for command in ("show", "explain", "cancel", "retry"):
        assert "no job 77" in await queuety.refusal("job", command, 77)
    assert "at most" in await queuety.refusal("job", "show", 2**70)


async def test_jobs_are_cancelled_retried_and_purged_by_the_filters_of_list(queuety, app, echo):
    await echo.dispatch("bo")
    job = await echo.options(tags={"team": "red"}).dispatch("ana")

    assert "either an id" in await queuety.refusal("job", "cancel", job.id, "--group", "tenant:ana")
    refusal = await queuety.refusal("job", "cancel", "--all", "--group", "tenant:ana")
    assert "cancel all unfinished jobs with group 'tenant:ana'" in refusal
    assert await queuety.json("job", "cancel", "--all", "--group", "tenant:ana", "-y") == {"cancelled": 1}
    assert await queuety.json("job", "retry", "--all", "--status", "CANCELLED") == {"retried": 1}
    await app.worker().flush()
    assert await queuety.json("job", "purge", "--tag", "team=red", "-y") == {"deleted": 1}
    assert len(await app.jobs.list()) == 1


async def test_a_purge_with_no_terminal_needs_yes(queuety, app, env, echo):
    await echo.dispatch()
    await app.worker().flush()
    await env.advance(7200)
    recent = await echo.dispatch()
    await app.worker().flush()
    assert "all completed jobs" in await queuety.refusal("job", "purge")
    assert await queuety.json("job", "purge", "--name", "other", "--yes") == {"deleted": 0}
    assert await queuety.json("job", "purge", "--older-than", "60M", "--yes") == {"deleted": 1}
    assert [job.id for job in await app.jobs.list()] == [recent.id]


@pytest.mark.parametrize(
    ("typed", "left"), [("Y\n", 0), ("n\n", 1), ("\n", 1), ("\x04", 1), ("what\nyes\n", 0)]
)
async def test_a_purge_asks_on_a_terminal(queuety, app, echo, monkeypatch, typed, left):
    await echo.dispatch()
    await app.worker().flush()
    keyboard, terminal = pty.openpty()
    with os.fdopen(terminal) as stdin, os.fdopen(keyboard, "wb", buffering=0) as keys:
        monkeypatch.setattr(sys, "stdin", stdin)
        keys.write(typed.encode())
        answer = await queuety.run("job", "purge", "--name", "echo")
    assert "Delete all completed jobs with name 'echo'?" in answer.err
    assert (answer.code, len(await app.jobs.list())) == (left, left)


def test_a_narrow_terminal_loses_minor_columns_before_a_name_is_broken():
    def shown(width):
        screen = Console(width=width, file=io.StringIO())
        screen.print(
            table(("Name", "Created", "Error"), [("summarize", "2030-01-31 09:00", "no")], spare=["Created"])
        )
        return screen.file.getvalue().split()

    assert shown(20) == ["Name", "Error", "summarize", "no"]
    assert "2030-01-31" in shown(40)
