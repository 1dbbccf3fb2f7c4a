"""Find schedules among many, by a part of a name."""

from queuety_async.schedules.schedule import STATUSES, ScheduleStatus
from queuety_async.store.database import Database
from queuety_async.values.text import checked_name

FIND = STATUSES + "WHERE queuety.has_text(lower($1), name, target) ORDER BY name OFFSET $2 LIMIT $3"


async def find_schedules(
    db: Database, search: str | None, *, skip: int = 0, limit: int | None = None
) -> list[ScheduleStatus]:
    """Those whose name, or whose target's name, contains `search` in either case."""
    search = checked_name(search, "the search") if search else None
    return [ScheduleStatus(**row) for row in await db.fetch(FIND, search, skip, limit)]
