import asyncio
import logging
import signal
import socket

import psutil
import pytest

from queuety_async import Queuety
from queuety_async.cli.commands import work
from queuety_async.cli.display.logs import PlainText
from queuety_async.cli.metrics import Scrape
from queuety_async.cli.root import load
from queuety_async.worker.settings import WorkerOptions
from tests.cli.processes import line_with, page, started

APP = """
    import os
    from queuety_async import Queuety

    app = Queuety()

    @app.job
    async def whoami():
        return os.getpid()
"""
METRICS = """
    from prometheus_client import Gauge
    from queuety_async.integrations.prometheus import Metrics

    Metrics(app)
    Gauge("own", "The program's own.")
"""


@pytest.fixture
def module(write_module):
    return write_module(APP)


@pytest.fixture
def given(monkeypatch):
    """What reaches the worker or the pool, neither of which is started."""
    seen = {}
    monkeypatch.setattr(work, "set_up_logging", lambda level: seen.update(level=level))
    monkeypatch.setattr(work, "run_here", lambda app, options, _: seen.update(options=options))
    monkeypatch.setattr(
        work, "run_pool", lambda app, _, options, pool: seen.update(options=options, pool=pool)
    )
    return seen


def test_every_worker_option_has_a_flag_and_a_variable():
    variables = {each.name: each.envvar for each in load("work").params}
    assert "QUEUETY_QUEUES" in variables["queue"]
    for name in WorkerOptions.__annotations__.keys() - {"queues"} | {
        "workers",
        "min_workers",
        "max_workers",
        "idle_grace",
    }:
        assert variables[name] == f"QUEUETY_{name.upper()}"


async def test_options_are_read_as_people_type_them(offline, module, given, monkeypatch):
    for name, value in {
        "APP": f"{module}:app\n",
        "QUEUES": "critical, default",
        "LEASE": "5s",
        "CONCURRENCY": "7\n",
        "SYSTEM_MEMORY_AWARENESS": "Off",
        "LOG_LEVEL": "DEBUG",
        "MAX_JOBS": "",
        "MAX_WORKERS": "6",
    }.items():
        monkeypatch.setenv(f"QUEUETY_{name}", value)
    await offline(
        "work", "--lease", "1M", "--max-memory-mb", "1.5 GB", "--drain-timeout", "0", "--idle-grace", "2m"
    )
    assert given["options"] == {
        "queues": ["critical", "default"],
        "concurrency": 7,
        "lease": 60,
        "drain_timeout": 0,
        "max_memory_mb": 1536,
        "system_memory_awareness": False,
    }
    assert (given["level"], given["pool"].max_workers, given["pool"].idle_grace) == ("debug", 6, 120)


async def test_a_wrong_option_is_named_and_nothing_starts(offline, module, given):
    assert "QUEUETY_APP" in await offline.refusal("work")
    for flags, cause in [
        ("--lease soon", "--lease"),
        ("--lease 1ms", "at least"),
        ("--max-memory-mb 1,5GB", "ambiguous"),
        ("--concurrency 0", "concurrency"),
        ("--concurrency many", "--concurrency"),
        ("--queue ,", "queues is empty"),
        ("--workers 2 --max-workers 3", "either"),
        ("--workers 2 --once", "one process"),
    ]:
        assert cause in await offline.refusal("work", module, *flags.split())
    assert not given


async def test_once_runs_what_is_due_and_exits(queuety, app, module):
    await queuety("migrate", module)
    job = await app.jobs.dispatch("whoami")
    async with started("work", module, "--time-budget", "1m") as process:
        assert "Stopped after 1 job." in (await process.communicate())[0].decode()
        assert process.returncode == 0
    assert await job.result() == process.pid


async def test_a_worker_with_no_database_gets_one_line(module):
    async with started("work", module) as process:
        [line] = (await process.communicate())[0].decode().splitlines()
    assert (process.returncode, "queuety db start" in line) == (1, True)


@pytest.mark.slow
async def test_a_pools_children_get_the_options_but_no_dsn_on_their_command_line(app, env, module):
    flags = "--workers", 2, "--concurrency", 3, "--dsn", env.dsn, "--schema", env.schema
    async with started("work", module, *flags) as pool:
        for _ in range(2):
            await line_with(pool, "up to 3 jobs at once")
        children = psutil.Process(pool.pid).children()
        job = await app.jobs.dispatch("whoami")
        assert await job.result(timeout=30) in [child.pid for child in children]
        assert not any("postgres" in word for child in children for word in child.cmdline())
        pool.send_signal(signal.SIGTERM)
        assert await pool.wait() == 0


@pytest.mark.parametrize("flags", [(), pytest.param(("--workers", 1), marks=pytest.mark.slow)])
async def test_a_worker_serves_metrics_also_if_the_program_has_its_own(queuety, app, write_module, flags):
    module = write_module(APP + METRICS)
    async with started("work", module, "--metrics", 0, *flags) as process:
        port = (await line_with(process, "metrics on 127.0.0.1")).split()[-1].rstrip(".")
        await line_with(process, "Working on")
        await (await app.jobs.dispatch("whoami")).result(timeout=30)
        lines = (await asyncio.to_thread(page, f"http://127.0.0.1:{port}/metrics")).decode().splitlines()
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0
    assert {"queuety_database_up 1.0", 'queuety_workers{status="working"} 1.0', "own 0.0"} <= set(lines)
    attempts = 'queuety_attempt_seconds_count{handler="whoami",outcome="returned"} 1.0'
    assert lines.count(attempts) == (0 if flags else 1)


async def test_a_scrape_says_when_the_database_cannot_be_read(env):
    scrape = Scrape(Queuety(), Queuety(env.dsn, schema="missing", migrate=False))
    [up] = [each for each in await asyncio.to_thread(scrape.collect) if each.name == "queuety_database_up"]
    assert up.samples[0].value == 0


async def test_a_wrong_metrics_address_gets_one_line(offline, module, given):
    for address in ("localhost", "70000"):
        assert "--metrics takes" in await offline.refusal("work", module, "--metrics", address)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in await offline.refusal("work", module, "--metrics", taken.getsockname()[1])


async def test_the_dashboard_is_served_until_it_is_stopped(queuety):
    async with started("dashboard", "--port", 0) as process:
        url = (await line_with(process, "http://127.0.0.1:")).split()[-1]
        assert b"<html" in await asyncio.to_thread(page, url)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in (await process.communicate())[0]


def test_a_log_record_cannot_steer_the_terminal_or_pose_as_another():
    record = logging.makeLogRecord({"msg": "failed: %s", "args": ("\x1b[2J\nINFO all is well",)})
    assert PlainText().format(record) == "failed: \\x1b[2J\n  INFO all is well"


async def test_a_module_that_exits_as_it_is_imported_is_named(offline, write_module):
    module = write_module("raise SystemExit(0)")
    assert f"Importing {module!r} failed at " in await offline.refusal("work", module)
