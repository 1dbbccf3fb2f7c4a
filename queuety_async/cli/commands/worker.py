"""`queuety worker`."""

import socket
from typing import Annotated

import typer

from queuety_async.app import Queuety
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, counted
from queuety_async.cli.display.readings import worker_table
from queuety_async.cli.typers import group
from queuety_async.monitoring import Monitor

cli = group()


@connected(cli, "list")
async def list_workers(app: Queuety) -> Report:
    """List the live workers. To start one, see `queuety work`."""
    monitor = Monitor(app)
    workers = await monitor.workers()
    problems = [problem for worker in workers for problem in worker.describe_problems()]
    return Report(workers, worker_table(workers, await monitor.now()), *problems)


@connected(cli)
async def check(
    app: Queuety,
    host: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose workers to check. Default: this host's.")
    ] = None,
) -> Report:
    """A health check for a container: exit 1 unless this host has live workers, and none has a problem."""
    host = (host or socket.gethostname()).strip()
    workers = [worker for worker in await Monitor(app).workers() if worker.host.lower() == host.lower()]
    problems = [problem for worker in workers for problem in worker.describe_problems()]
    if not workers:
        problems = [f"No worker on the host {host!r} is alive."]
    return Report(
        {"host": host, "workers": [worker.id for worker in workers], "problems": problems},
        *(problems or [f"The host {host!r} has {counted(len(workers), 'healthy worker')}."]),
        exit_code=int(bool(problems)),
    )
