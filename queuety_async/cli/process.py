"""One worker process of `queuety work`. Run as a module, it is a pool's child, with its orders as JSON."""

import json
import logging
import os
import sys
from collections.abc import Awaitable, Callable

from queuety_async.app import Queuety
from queuety_async.cli.display.logs import set_up_logging
from queuety_async.cli.display.output import counted
from queuety_async.cli.mistakes import exit_code
from queuety_async.cli.target import find_app
from queuety_async.pool import run_worker_process
from queuety_async.worker.settings import WorkerOptions
from queuety_async.worker.worker import Worker

log = logging.getLogger("queuety")


def run_here(
    app: Queuety,
    options: WorkerOptions,
    work: Callable[[Worker], Awaitable[int]] = Worker.run,
    *,
    in_pool: bool = False,
) -> int:
    async def announced(worker: Worker) -> int:
        async with app:  # first, so that a database that can't be reached gets one line
            log.info(
                "Working on %s in the schema %r, with %s and up to %s at once.",
                ", ".join(worker.settings.queues or ["all queues"]),
                app.db.settings.schema,
                counted(len(app.registry.handlers), "handler"),
                counted(worker.settings.concurrency, "job"),
            )
            count = await work(worker)
            log.info("Stopped after %s.", counted(count, "job"))
            return count

    return run_worker_process(app, options, in_pool=in_pool, work=announced)


def child_command(
    path: str, dsn: str | None, schema: str | None, options: WorkerOptions, log_level: str
) -> list[str]:
    """Anyone can read a command line, so `dsn` is not in it: the child finds that in QUEUETY_DSN."""
    orders = {
        "app": path,
        "has_dsn": dsn is not None,
        "schema": schema,
        "log_level": log_level,
        "options": options,
    }
    return [sys.executable, "-m", __name__, json.dumps(orders)]


def _run_child() -> int:
    orders = json.loads(sys.argv[1])
    app = find_app(orders["app"], os.environ["QUEUETY_DSN"] if orders["has_dsn"] else None, orders["schema"])
    set_up_logging(orders["log_level"])
    return run_here(app, orders["options"], in_pool=True)


if __name__ == "__main__":
    sys.exit(exit_code(_run_child))
