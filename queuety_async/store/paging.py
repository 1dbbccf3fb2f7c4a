"""List the rows of a view, filtered, newest first and a page at a time."""

from collections.abc import Mapping
from typing import Any

from queuety_async.store.database import Database
from queuety_async.values.units import whole

LARGEST_PAGE = 10_000
PAGE_BYTES = 4 * 1024 * 1024
"""A page of chunks, results or artifacts ends with the value that brings it to this size."""


async def fetch_page(
    db: Database, select: str, filters: Mapping[str, object], before: int | None, limit: int
) -> list[Any]:
    """`filters` maps conditions of ours, with `{}` for the value, to values; `None` leaves one out."""
    before = None if before is None else whole(before, "before", minimum=0)
    given = {
        condition: value for condition, value in {**filters, "id < {}": before}.items() if value is not None
    }
    where = " AND ".join(condition.format(f"${n}") for n, condition in enumerate(given, 1)) or "true"
    page = whole(limit, "limit", maximum=LARGEST_PAGE)
    # With the limit bound, PostgreSQL keeps planning for the values given, and so uses the partial indexes.
    sql = f"{select} WHERE {where} ORDER BY id DESC LIMIT ${len(given) + 1}"
    return await db.fetch(sql, *given.values(), page)


def checked_id(id: object, what: str) -> int:
    return whole(id, f"the id of a {what}", minimum=-(2**63))
