"""The overview, and the pages that list one reading each."""

from queuety_async.dashboard.charts import COLUMNS, PERIODS, charts
from queuety_async.dashboard.pages.limits import is_limited, tightest_first
from queuety_async.dashboard.pages.visit import PAGE, Listing, Values, Visit
from queuety_async.monitoring import Count
from queuety_async.monitoring.schedules import find_schedules
from queuety_async.schedules.schedule import ScheduleStatus

SHOWN_BUDGETS = 5
SHOWN_WAITING = 6
JOBS_NOT_PURGED = "SELECT id FROM queuety.job_status WHERE id = ANY ($1)"


async def overview(visit: Visit) -> Values:
    monitor = visit.monitor
    queues = await monitor.queues()
    budgets = tightest_first(await monitor.budgets(most_idle=SHOWN_BUDGETS + 1))
    return await _charts(visit) | {
        "queues": queues,
        "pending": sum((queue.pending for queue in queues), Count(0)),
        "scheduled": sum((queue.scheduled for queue in queues), Count(0)),
        "buried": sum((queue.buried for queue in queues), Count(0)),
        "budgets": [budget for budget in budgets if is_limited(budget)],
        "shown_budgets": SHOWN_BUDGETS,
        "waiting": await monitor.waiting(limit=SHOWN_WAITING + 1),
        "shown_waiting": SHOWN_WAITING,
        "blocked_keys": await monitor.blocked_keys(),
        "held_permits": await monitor.count_held_permits(),
        "workers": await monitor.workers(),
        "lost": await monitor.lost_jobs(),
    }


async def schedules(visit: Visit) -> Values:
    listing: Listing[ScheduleStatus] = Listing()
    with visit.noting_problems():
        search = visit.fields.name("name", "The name")
        found = await find_schedules(visit.app.db, search, skip=visit.skip, limit=PAGE + 1)
        listing = visit.sliced(found, skipped=visit.skip)
    jobs = await visit.app.db.fetch(JOBS_NOT_PURGED, [each.last_job_id for each in listing.rows])
    return {
        "query": visit.typed("name"),
        "listing": listing,
        "kept_jobs": {row["id"] for row in jobs},
        "kept_runs": await visit.monitor.run_names(
            each.last_run_id for each in listing.rows if each.last_run_id
        ),
    }


async def workers(visit: Visit) -> Values:
    return {"workers": await visit.monitor.workers()}


async def handlers(visit: Visit) -> Values:
    name = visit.fields.name("name", "The handler's name")
    values = await _charts(visit, name)
    stats = await visit.monitor.stats(_seconds(values["period"]))
    return values | {
        "name": name,
        "handlers": await visit.monitor.handlers(),
        "stats": {each.name: each for each in stats},
    }


async def _charts(visit: Visit, name: str | None = None) -> Values:
    period = visit.fields.choice("period", "The period", tuple(PERIODS)) or "1h"
    minutes = await visit.monitor.stats(_seconds(period), by="minute", name=name)
    return {
        "period": period,
        "periods": PERIODS,
        "minutes": minutes,
        "charts": charts(minutes, visit.now, period),
    }


def _seconds(period: str) -> int:
    return (PERIODS[period] * COLUMNS - 1) * 60
