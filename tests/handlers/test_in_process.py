"""Handlers that run in a child process. Each is a module's own function, so that the child can import it."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import anyio
import psutil
import pytest

from queuety_async import Abort, InvalidDefinition, JobFailed, Queuety, RetryLater, current
from tests.resources.overlap import peak
from tests.support.waiting import eventually, reaches
from tests.support.workers import worker_processes

own_app = Queuety("postgresql:///never-opened?host=/nonexistent")


@dataclass
class Page:
    number: int
    pid: int = 0


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def turn(page: Page) -> Page:
    return Page(page.number + 1, os.getpid())


@own_app.batch(size=2, in_process=True)
def turn_all(pages: list[Page]) -> list[Page | Exception]:
    return [turn(page) if page.number else Abort("no page 0") for page in pages]


def spin(path: str):
    helper = subprocess.Popen(["sleep", "600"])
    Path(path + ".new").write_text(f"{os.getpid()} {helper.pid}")
    os.rename(path + ".new", path)
    while True:
        pass


def misbehave(how: str):
    if how == "crash" and current().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "dispatch":
        own_app.blocking(own_app.jobs.dispatch("other"))
    elif how != "crash":
        raise {
            "abort": Abort("no"),
            "later": RetryLater(600),
            "awkward": Awkward(1, 2),
            "exit": SystemExit(3),
        }[how]


def report(state):
    context = current()
    charge = anyio.from_thread.run(context.charge, 10)
    anyio.from_thread.run(charge.settle, 4)
    anyio.from_thread.run(context.put_artifact, "draft", [1])
    return {"step": context.step_name, "draft": anyio.from_thread.run(context.get_artifact, "draft")}


def have_ended(path):
    pids = map(int, path.read_text().split())
    return all(not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie" for pid in pids)


async def test_typed_values_go_to_one_child_and_back_and_it_ends_with_the_worker(app):
    job = app.job(turn, in_process=True)
    async with app.worker():
        first, second = [await (await job.dispatch(Page(n))).result(20) for n in (1, 2)]
    assert (first.number, second.number) == (2, 3)
    assert first.pid == second.pid != os.getpid()
    assert not psutil.pid_exists(first.pid)


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
@pytest.mark.slow_after_first
async def test_a_timeout_or_a_cancel_ends_the_process_and_what_it_started(env, app, tmp_path, ending):
    path = tmp_path / "pids"
    async with app.worker():
        job = await app.job(spin, in_process=True, max_attempts=1, timeout=60).dispatch(str(path))
        await eventually(path.exists)
        await (job.cancel() if ending == "cancel" else env.advance(61))
        await reaches(job, "cancelled" if ending == "cancel" else "buried")
        await eventually(lambda: have_ended(path))


async def test_a_crash_or_an_error_fails_only_that_attempt(app):
    job = app.job(misbehave, in_process=True, max_attempts=2, backoff=[0])
    async with app.worker():
        crashed = await job.dispatch("crash")
        await crashed.result(20)
        assert (await crashed.status()).attempts == 2
        causes = {
            "abort": "Abort: no",
            "awkward": "Awkward: 1 and 2",
            "exit": "SystemExit",
            "dispatch": "in_process",
        }
        for how, cause in causes.items():
            failed = await job.dispatch(how)
            with pytest.raises(JobFailed, match=cause):
                await failed.result(20)
            assert "in misbehave" in (await failed.status()).traceback
        assert (await reaches(await job.dispatch("later"), "scheduled")).attempts == 0


async def test_a_step_in_a_child_can_charge_and_store(app):
    run = await app.workflow("flow").then(app.step(report, in_process=True)).dispatch({})
    await app.worker().flush()
    assert await run.result(0) == {"step": "report", "draft": [1]}
    assert (await run.status()).budget.spend == 4


def test_what_a_child_could_not_run_is_refused_when_it_is_declared():
    def local(): ...

    for function, cause in (
        (local, "top of a module"),
        (lambda: 1, "top of a module"),
        (anyio.sleep, "plain def"),
    ):
        with pytest.raises(InvalidDefinition, match=cause):
            Queuety().job(function, name="it", in_process=True)


@pytest.mark.slow
async def test_the_process_ends_with_a_worker_that_is_killed(env, app, tmp_path):
    source = f"from {__name__} import spin\napp.job(spin, in_process=True)"
    await app.job(spin).dispatch(str(tmp_path / "pids"))
    async with worker_processes(env.dsn, env.schema, source=source) as workers:
        worker = await workers.start()
        await eventually((tmp_path / "pids").exists)
        await worker.kill()
        await eventually(lambda: have_ended(tmp_path / "pids"))


@pytest.mark.slow
async def test_the_childrens_memory_counts_in_admission(env, app):
    source = """
    @app.job(in_process=True)
    def heavy():
        began, memory = time.monotonic(), b"x" * (200 << 20)
        time.sleep(1)
        note("ran", began=began, ended=time.monotonic())
    """
    heavy = app.job(lambda: None, name="heavy")
    await app.jobs.dispatch_many(heavy.bind() for _ in range(9))
    async with worker_processes(env.dsn, env.schema, source=source) as workers:
        await workers.start("--max-memory-mb", 900)
        assert 2 <= peak(await workers.ledger.wait_for("ran", 9, timeout=60)) <= 3


@pytest.mark.slow
async def test_a_script_can_run_its_own_function_in_a_child(env, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import asyncio, dataclasses
from queuety_async import Queuety

app = Queuety({env.dsn!r}, schema={env.schema!r})
Box = dataclasses.make_dataclass("Box", [("n", int)])
Box.__module__ = __name__

@app.job(in_process=True)
def double(box: Box) -> Box:
    return Box(box.n * 2)

async def main():
    async with app, app.worker():
        print(await (await double.dispatch(Box(21))).result(20))

if __name__ == "__main__":
    asyncio.run(main())
""")
    assert (await anyio.run_process([sys.executable, script])).stdout == b"Box(n=42)\n"


async def test_a_durable_function_can_call_a_job_in_a_child(app):
    job = app.job(turn, in_process=True)

    @app.durable
    async def read() -> int:
        return (await job.options()(Page(1))).number

    async with app.worker():
        assert await (await read.dispatch()).result(20) == 2


async def test_a_batch_runs_in_a_child_too(app):
    job = app.batch(size=2, in_process=True)(turn_all.function)
    bad, good = await app.jobs.dispatch_many([job.bind(Page(0)), job.bind(Page(1))])
    await app.worker().flush()
    assert (await good.result(0)).pid not in (0, os.getpid())
    assert "no page 0" in (await bad.status()).error
