import socket

from queuety_async import current
from tests.support.waiting import eventually


async def test_the_health_check_and_the_doctor_name_what_a_worker_fails_at(app, conn, queuety):
    @app.job
    async def nothing() -> None: ...

    assert (await queuety.run("worker", "check")).code == 1
    async with app.worker(lease=2) as worker:
        assert "1 healthy worker" in (await queuety("worker", "check")).out
        assert (await queuety.run("worker", "check", "--host", "elsewhere")).code == 1
        await queuety("worker", "check", "--host", f"{socket.gethostname().upper()}\n")

        await conn.execute("ALTER TABLE jobs ADD CONSTRAINT no_starts CHECK (status <> 'processing')")
        await nothing.dispatch()
        await eventually(lambda: conn.fetchval("SELECT problems <> '{}' FROM worker_status"))
        for command in (["worker", "check"], ["doctor"]):
            answer = await queuety.run(*command)
            assert answer.code == 1
            assert "no_starts" in answer.row(f"Claiming jobs fails on worker {worker.id}")


async def test_the_doctor_names_a_run_that_changed_code_holds(app, open_app, queuety):
    def declare(on, prompt):
        @on.job(name="ask")
        async def ask(prompt: str) -> None: ...

        @on.durable(name="agent")
        async def agent() -> None:
            await ask(prompt)
            await current().wait_for_signal("go")

        return agent

    changed = await open_app()
    declare(changed, "new")
    run = await declare(app, "old").dispatch()
    await app.worker().flush()
    await run.signal("go")
    async with changed.worker():
        await eventually(
            lambda: app.db.fetch("SELECT FROM queuety.waiting_jobs WHERE reason = 'needs_other_code'")
        )
        answer = await queuety.run("doctor")
    assert answer.code == 1
    assert f"Run {run.id} is held" in " ".join(answer.out.split())
