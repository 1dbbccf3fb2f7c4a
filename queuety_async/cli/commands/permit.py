"""`queuety permit`."""

from queuety_async.app import Queuety
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, status, table
from queuety_async.cli.inputs import Search
from queuety_async.cli.typers import group
from queuety_async.monitoring import Monitor

cli = group()


@connected(cli, "list")
async def list_permits(app: Queuety, search: Search = None) -> Report:
    """List the permits that have waited longest, and those that have been held longest."""
    monitor = Monitor(app)
    permits, now = await monitor.permits(search), await monitor.now()
    rows = (
        (
            status(each.status),
            ", ".join(f"{name} ({units})" for name, units in each.uses.items()),
            each.account,
            each.spend,
            each.job_id,
            f"{each.host}:{each.pid}",
            now - each.since,
            each.why_it_waits,
        )
        for each in permits.oldest
    )
    headers = "Status", "Uses", "Account", "Spend", "Job", "Process", "For", "Why"
    return Report(
        permits,
        f"{permits.held:,} held, {permits.waiting} waiting.",
        *([table(headers, rows, spare=("Process", "Job", "Spend"))] if permits.oldest else []),
    )
