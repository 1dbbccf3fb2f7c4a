"""`queuety work`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any, cast

import typer

from queuety_async.cli.connected import operator_app
from queuety_async.cli.display.logs import LogLevel, set_up_logging
from queuety_async.cli.mistakes import Mistake, needs_extra
from queuety_async.cli.process import child_command, run_here
from queuety_async.cli.target import AppArgument, Dsn, Schema, find_app
from queuety_async.cli.typers import commands
from queuety_async.pool import PoolSettings, run_pool
from queuety_async.values.units import parse_duration, parse_megabytes
from queuety_async.worker.settings import WorkerOptions, WorkerSettings
from queuety_async.worker.worker import Worker

cli = commands()

PARSERS: dict[str, Callable[[str, str], object]] = {
    "lease": parse_duration,
    "drain_timeout": partial(parse_duration, allow_zero=True),
    "time_headroom": partial(parse_duration, allow_zero=True),
    "time_budget": parse_duration,
    "idle_grace": parse_duration,
    "max_memory_mb": parse_megabytes,
    "memory_headroom_mb": partial(parse_megabytes, allow_zero=True),
    "system_memory_headroom_mb": partial(parse_megabytes, allow_zero=True),
}


def setting(name: str, metavar: str | None, about: str) -> Any:
    """An option with its variable. Its default is the worker's own."""
    if (default := getattr(WorkerSettings, name, None)) is not None:
        about += f" Default: {'on' if default is True else format(default, 'g')}."
    return typer.Option(envvar=f"QUEUETY_{name.upper()}", metavar=metavar, help=about, show_default=False)


@cli.command()
def work(
    path: AppArgument = None,
    queue: Annotated[
        list[str] | None,
        typer.Option(
            "--queue",
            "-q",
            envvar=["QUEUETY_QUEUES", "QUEUETY_QUEUE"],
            metavar="NAME",
            help="Serve only these, strictly in order. Repeat it, or use commas.",
        ),
    ] = None,
    concurrency: Annotated[int | None, setting("concurrency", "N", "Jobs at once in each process.")] = None,
    lease: Annotated[
        str | None, setting("lease", "TIME", "A silent worker loses its jobs after this.")
    ] = None,
    drain_timeout: Annotated[
        str | None, setting("drain_timeout", "TIME", "How long running jobs get after SIGTERM.")
    ] = None,
    max_jobs: Annotated[
        int | None, setting("max_jobs", "N", "A process drains after this many jobs.")
    ] = None,
    max_memory_mb: Annotated[
        str | None, setting("max_memory_mb", "SIZE", "The memory that a process may use.")
    ] = None,
    memory_headroom_mb: Annotated[
        str | None, setting("memory_headroom_mb", "SIZE", "Kept free below --max-memory-mb.")
    ] = None,
    system_memory_awareness: Annotated[
        bool | None,
        setting("system_memory_awareness", None, "Start only jobs that fit the container or host."),
    ] = None,
    system_memory_headroom_mb: Annotated[
        str | None, setting("system_memory_headroom_mb", "SIZE", "Kept free in the container or host.")
    ] = None,
    once: Annotated[
        bool, typer.Option("--once", envvar="QUEUETY_ONCE", help="Exit when nothing is left to run.")
    ] = False,
    time_budget: Annotated[
        str | None, setting("time_budget", "TIME", "--once, and within this time.")
    ] = None,
    time_headroom: Annotated[
        str | None, setting("time_headroom", "TIME", "Kept free at the end of --time-budget.")
    ] = None,
    workers: Annotated[int | None, setting("workers", "N", "Keep this many processes.")] = None,
    min_workers: Annotated[int | None, setting("min_workers", "N", "An adaptive pool's fewest.")] = None,
    max_workers: Annotated[int | None, setting("max_workers", "N", "An adaptive pool's most.")] = None,
    idle_grace: Annotated[
        str | None,
        setting("idle_grace", "TIME", "An adaptive pool shrinks after this much spare time. Default: 15."),
    ] = None,
    metrics: Annotated[
        str | None, setting("metrics", "[HOST:]PORT", "Serve Prometheus metrics, by default on 127.0.0.1.")
    ] = None,
    log_level: LogLevel = "info",
    dsn: Dsn = None,
    schema: Schema = None,
) -> int:
    """Run an app's jobs, in one process or in a pool, until SIGTERM or Ctrl-C.

    A TIME is such as 30, 90s or 1h30m. A SIZE is such as 900, 900MB or 2GB.
    """
    if path is None:
        raise Mistake("Name the app, as in `queuety work myapp:app`, or set QUEUETY_APP.")
    options = cast(
        WorkerOptions,
        _parsed(
            queues=queue and [name.strip() for names in queue for name in names.split(",") if name.strip()],
            concurrency=concurrency,
            lease=lease,
            drain_timeout=drain_timeout,
            max_jobs=max_jobs,
            max_memory_mb=max_memory_mb,
            memory_headroom_mb=memory_headroom_mb,
            system_memory_awareness=system_memory_awareness,
            system_memory_headroom_mb=system_memory_headroom_mb,
            time_headroom=time_headroom,
        ),
    )
    WorkerSettings.checked(options)
    sizes = _parsed(workers=workers, min_workers=min_workers, max_workers=max_workers, idle_grace=idle_grace)
    pool = PoolSettings(**sizes) if sizes.keys() - {"idle_grace"} else None
    budget = _parsed(time_budget=time_budget)
    if pool is not None and (once or budget):
        raise Mistake("--once and --time-budget are for one process. Leave out the pool's size.")
    if dsn is not None:
        os.environ["QUEUETY_DSN"] = dsn
    app = find_app(path, dsn, schema)
    set_up_logging(log_level)
    with ExitStack() as exits:
        if metrics is not None:
            with needs_extra():
                from queuety_async.cli.metrics import serving_metrics
            exits.enter_context(serving_metrics(metrics, app, operator_app(path, dsn, schema)))
        if pool is not None:
            return run_pool(app, child_command(path, dsn, schema, options, log_level), options, pool)
        return run_here(app, options, partial(Worker.once, **budget) if once or budget else Worker.run)


def _parsed(**given: Any) -> dict[str, Any]:
    return {
        name: PARSERS[name](value, f"--{name.replace('_', '-')}") if name in PARSERS else value
        for name, value in given.items()
        if value is not None
    }
