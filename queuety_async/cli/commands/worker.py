"""`queuety worker`."""

from queuety_async.app import Queuety
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report
from queuety_async.cli.display.readings import worker_table
from queuety_async.cli.typers import group
from queuety_async.monitoring import Monitor

cli = group()


@connected(cli, "list")
async def list_workers(app: Queuety) -> Report:
    """List the live workers. To start one, see `queuety work`."""
    monitor = Monitor(app)
    workers = await monitor.workers()
    return Report(workers, worker_table(workers, await monitor.now()))
