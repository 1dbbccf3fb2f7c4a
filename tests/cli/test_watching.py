"""The commands that show permits, keys, calls and streams."""

import pytest

from queuety_async import Abort, current
from tests.dashboard.scene import permits


async def test_permits_are_listed_and_no_command_takes_them_for_jobs(queuety, app):
    await app.groups.set_budget("model", 1)
    async with permits([app] * 3, held=1, uses={"model": 1}, spend=70):
        listed = await queuety("permit", "list")
        assert listed.out.startswith("1 held, 2 waiting.")
        assert listed.row("held  ").startswith("held model (1) 70 ")
        for command in (
            "top",
            "job list",
            "job waiting",
            "queue list",
            "group list",
            "worker list",
            "doctor",
        ):
            assert "(permit" not in (await queuety(*command.split())).out, command
        assert (await queuety("job", "waiting")).row("permits").startswith("2 permits")
        [first, *_] = (await queuety.json("permit", "list", "--search", "MOD"))["oldest"]
        assert "queuety permit list" in await queuety.refusal("job", "show", first["id"])


async def test_a_key_that_a_buried_job_holds_is_listed_and_is_a_problem_for_the_doctor(queuety, app):
    @app.job(ordered_by="{customer}")
    async def apply(customer: str):
        raise Abort("Gone")

    first, second = [await apply.dispatch("acme") for _ in range(2)]
    await app.worker().flush()
    assert (await queuety("job", "blocked")).row("acme").startswith(f"acme 1 {first.id} apply")
    assert [job["id"] for job in await queuety.json("job", "list", "--ordered-by", "acme")] == [
        second.id,
        first.id,
    ]
    assert f"The buried job {first.id} holds the key 'acme'" in (await queuety.run("doctor")).out
    assert "with the key 'acme' go on" in (await queuety("job", "cancel", first.id)).out


async def test_a_functions_calls_and_stream_are_printed(queuety, app):
    @app.job
    async def ask(question: str) -> str:
        await current().charge(7)
        await current().emit({"asked": question})
        return "because"

    @app.durable
    async def wonder() -> None:
        await current().emit("Thinking\x1b[2J")
        await ask("why")

    with app.acting_for("tenant:acme"):
        run = await wonder.dispatch()
    await app.worker().flush()
    row = (await queuety("workflow", "calls", run.id)).row("because")
    assert row.startswith("job ask completed") and row.endswith('1 7 "because"')
    lines = (await queuety("workflow", "stream", run.id)).out.splitlines()
    assert lines == [r"Thinking\x1b[2J", '{"asked": "why"}']
    assert f"run {run.id}" in await queuety.refusal("job", "stream", row.split()[3])
    job = await ask.dispatch("how")
    await app.worker().flush()
    assert (await queuety.json("job", "stream", job.id))["data"] == {"asked": "how"}
    assert (await queuety("account", "busiest", "--search", "ACME")).row("acme") == "tenant:acme 7 7"
    steps = await app.workflow("w").wait_for_signal("go").dispatch({})
    assert "not a durable function" in await queuety.refusal("workflow", "calls", steps.id)


@pytest.mark.parametrize("noun", ["job", "workflow"])
async def test_cancelling_many_says_how_many_first(queuety, app, noun):
    @app.job
    async def work(): ...

    for _ in range(3):
        await work.dispatch()
        await app.workflow("w").wait_for_signal("go").dispatch({})
    assert "(3 now)" in await queuety.refusal(noun, "cancel", "--all")
