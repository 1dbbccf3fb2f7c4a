"""`queuety queue`."""

from queuety_async.app import Queuety
from queuety_async.cli.commands.scopes import add_limits
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report
from queuety_async.cli.display.readings import queue_table, usage_table
from queuety_async.cli.typers import group
from queuety_async.monitoring import Monitor

cli = group()


@connected(cli, "list")
async def list_queues(app: Queuety) -> Report:
    """Show each queue's jobs, and the use of its limits."""
    monitor = Monitor(app)
    queues, budgets = await monitor.queues(), await monitor.budgets("queue")
    limits = ("", usage_table(budgets)) if budgets else ()
    return Report({"queues": queues, "budgets": budgets}, queue_table(queues, await monitor.now()), *limits)


add_limits(cli, "queue")
