import socket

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
