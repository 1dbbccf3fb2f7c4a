"""`queuety group`."""

from queuety_async.app import Queuety
from queuety_async.cli.commands.scopes import add_limits
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report
from queuety_async.cli.display.readings import usage_table
from queuety_async.cli.inputs import Search
from queuety_async.cli.typers import group
from queuety_async.monitoring import Monitor

cli = group()


@connected(cli, "list")
async def list_groups(app: Queuety, search: Search = None) -> Report:
    """Show the use of each group's limits, and who holds it, the fullest first."""
    budgets = sorted(await Monitor(app).budgets("group", search=search), key=lambda each: -each.fullness)
    return Report(budgets, usage_table(budgets))


add_limits(cli, "group")
