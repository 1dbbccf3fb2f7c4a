"""Windows, as far as it can be simulated: without the modules and functions that only Unix has."""

import subprocess
import sys

PROGRAM = """
import asyncio, os, signal, sys
import anyio, asyncpg, psutil, typer  # Each of these has code of its own for Windows.

for name in ("fcntl", "grp", "pwd", "resource", "termios", "uvloop"):
    sys.modules[name] = None
for name in ("fork", "geteuid", "getuid", "killpg", "pwrite", "register_at_fork", "setpgrp"):
    delattr(os, name)
del signal.SIGKILL, signal.pthread_sigmask

import queuety_async.dashboard, queuety_async.testing
from queuety_async import InvalidDefinition, Queuety
from queuety_async.cli import main

app = Queuety(sys.argv[1], schema=sys.argv[2])
greet = app.job(lambda name: None, name="greet")

async def dispatch():
    async with app:
        print((await greet.dispatch("Ana")).id)
        try:
            await app.worker().flush()
        except InvalidDefinition as refusal:
            print(refusal)

asyncio.run(dispatch())
for command in (["work", "__main__:app", "--workers=2"], ["db", "start"]):
    assert main(command) == 1
"""


async def test_dispatching_works_and_what_needs_unix_is_refused_clearly(env, app):
    command = [sys.executable, "-c", PROGRAM, env.dsn, env.schema]
    done = subprocess.run(command, capture_output=True, text=True)  # noqa: ASYNC221
    assert done.returncode == 0, done.stderr
    job_id, refusal = done.stdout.splitlines()
    for line in (refusal, *done.stderr.splitlines()):
        assert "needs Linux or macOS" in line
    app.job(lambda name: f"Hello, {name}", name="greet")
    await app.worker().flush()
    assert await app.jobs.get(int(job_id)).result(0) == "Hello, Ana"
