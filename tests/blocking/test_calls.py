"""`app.blocking`, in real processes, since it keeps the app open until they exit."""

import asyncio
import os
import sys
import textwrap

import pytest

from queuety_async import InvalidTransition, current

PRELUDE = """
import os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from queuety_async import DatabaseUnavailable, Queuety

@asynccontextmanager
async def resources():
    print("opened", flush=True)
    yield
    print("closed", flush=True)

app = Queuety(schema=os.environ["SCHEMA"], resources=resources)

@app.job
async def double(n: int) -> int:
    return n * 2
"""


@pytest.fixture
def run(env):
    async def run(program):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-W", "error", "-W", "ignore::DeprecationWarning", "-c"),
            PRELUDE + textwrap.dedent(program),
            env=os.environ | {"QUEUETY_DSN": env.dsn, "SCHEMA": env.schema},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            output, errors = await asyncio.wait_for(process.communicate(), 60)
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        assert (process.returncode, errors.decode()) == (0, "")
        return output.decode().split()

    return run


@pytest.mark.slow
async def test_threads_share_one_open_app_which_outlasts_errors_and_closes_at_exit(run):
    assert await run("""
        dsn, os.environ["QUEUETY_DSN"] = os.environ["QUEUETY_DSN"], "postgresql:///none?host=/nowhere"
        try:
            app.blocking(double.dispatch(0))
        except DatabaseUnavailable:
            print("unavailable")
        os.environ["QUEUETY_DSN"] = dsn

        with ThreadPoolExecutor(8) as threads:
            jobs = list(threads.map(lambda n: app.blocking(double.dispatch(n)), range(40)))

        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            app.blocking(jobs[0].result())
        except KeyboardInterrupt:
            print("interrupted")

        app.blocking(app.worker().flush())
        print(sum(app.blocking(job.result(20)) for job in jobs))
    """) == ["unavailable", "opened", "interrupted", "1560", "closed"]


async def test_a_forked_child_opens_the_app_anew_and_leaves_its_parents_connections_alone(run):
    assert await run("""
        import gc
        backend = lambda: app.blocking(backend_of_app())

        async def backend_of_app():
            return (await app.db.session.dedicated.fetch("SELECT pg_backend_pid()"))[0][0]

        parents = backend()
        for uses_app in (True, False):
            if (child := os.fork()) == 0:
                if uses_app:
                    app.blocking(double.dispatch(1))
                    assert backend() != parents
                gc.collect()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        assert backend() == parents
        print(len(app.blocking(app.jobs.list())))
    """) == ["opened", "opened", "closed", "1", "closed"]


async def test_a_plain_def_step_uses_its_workers_loop_and_what_it_starts_is_its_child(app):
    child = app.workflow("child").wait_for_signal("go")

    @app.step(max_attempts=1)
    def start(state):
        app.blocking(current().charge(3))
        return {"child": app.blocking(child.dispatch()).id}

    run = await app.workflow("parent").then(start).dispatch()
    await app.worker().flush()

    assert (await app.workflows.get((await run.result(0))["child"]).status()).parent_id == run.id
    assert (await run.status()).budget.spend == 3


async def test_it_refuses_to_block_an_event_loop_or_to_take_what_is_no_call(app):
    with pytest.raises(InvalidTransition, match="Await the call"):
        app.blocking(app.jobs.list())
    with pytest.raises(TypeError, match="what you would await"):
        app.blocking(app.jobs.list)
