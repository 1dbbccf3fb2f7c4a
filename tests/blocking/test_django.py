import asyncio
import os
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.support.waiting import eventually


@pytest.mark.slow
async def test_a_django_view_under_preloading_gunicorn_dispatches_only_if_it_commits(env, app, conn):
    await conn.execute("CREATE TABLE shop_order (id bigserial PRIMARY KEY, total integer)")
    environment = os.environ | {"QUEUETY_DSN": env.dsn, "QUEUETY_SCHEMA": env.schema}

    def start(*arguments):
        return asyncio.create_subprocess_exec(sys.executable, "-m", *arguments, env=environment)

    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        socket = Path(directory, "socket")
        options = ["--preload", "--workers=2", "--threads=4", f"--bind=unix:{socket}"]
        environment["HOME"] = directory  # gunicorn keeps a control socket there.
        processes = [await start("gunicorn", *options, "tests.blocking.shop:create_application()")]
        try:
            await eventually(socket.exists, 60)
            transport = httpx.AsyncHTTPTransport(uds=str(socket))
            async with httpx.AsyncClient(transport=transport, base_url="http://shop", timeout=60) as client:
                replies = await asyncio.gather(*(client.post(f"/checkout/{total}") for total in range(20)))
            assert [reply.status_code for reply in replies] == [201, 500] * 10
            assert len(await app.workflows.list()) == 10

            processes.append(await start("queuety_async", "work", "tests.blocking.shop:app"))
            totals = [await app.jobs.get(job.id).result(60) for job in await app.jobs.list()]
            assert sorted(totals) == list(range(0, 20, 2))
        finally:
            for process in processes:
                process.terminate()
            assert [await process.wait() for process in processes] == [0] * len(processes)
