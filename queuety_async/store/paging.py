"""Filter the rows of a view, to list them a page at a time, count them, or act on them in batches."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from queuety_async.store.database import Database
from queuety_async.values.units import Duration, seconds, whole

LARGEST_PAGE = 10_000
PAGE_BYTES = 4 * 1024 * 1024
"""A page of chunks, results or artifacts ends with the value that brings it to this size."""


NO_VALUE = object()
"""The value of a condition that has no `{}`."""

OnProgress = Callable[[int], object] | None
"""Called after each batch with the count so far."""


class Selection:
    """The rows of one of our views that meet some conditions.

    Each statement binds its limit. That makes PostgreSQL keep planning for the values given, and so use the
    partial indexes.
    """

    def __init__(self, db: Database, view: str, conditions: Mapping[str, object]) -> None:
        """`conditions` maps SQL of ours, with `{}` for the value, to values. `None` leaves one out."""
        self._db = db
        self._view = view
        self._conditions = {sql: value for sql, value in conditions.items() if value is not None}

    def where(self, sql: str, value: object = NO_VALUE) -> "Selection":
        return Selection(self._db, self._view, {**self._conditions, sql: value})

    async def ended_before(self, age: Duration) -> "Selection":
        """Those of them that have ended at least this long ago."""
        [(time,)] = await self._db.fetch(
            "SELECT queuety.now() - $1 * interval '1 second'", seconds(age, "older_than", allow_zero=True)
        )
        return self.where("finished_at <= {}", time)

    async def page(self, select: str, limit: int) -> list[Any]:
        """The newest. `select` reads from the view."""
        page = whole(limit, "limit", maximum=LARGEST_PAGE)
        return await self._fetch(select + " {where} ORDER BY id DESC {limit}", page)

    async def count(self, limit: int | None) -> int:
        [row] = await self._fetch(
            f"SELECT count(*) FROM (SELECT FROM queuety.{self._view} {{where}} {{limit}}) AS found",
            None if limit is None else whole(limit, "limit"),
        )
        return int(row["count"])

    async def apply(
        self, action: Callable[[list[int]], Awaitable[int]], batch_size: int, on_progress: OnProgress
    ) -> int:
        """Call `action` with each batch of ids, oldest first, and add up what it returns.

        Rows that are made meanwhile are left alone, and no row is met twice, so it always comes to an end.
        """
        # With max(), PostgreSQL would read every row of a view that joins tables.
        [(newest,)] = await self._db.fetch(
            f"SELECT coalesce((SELECT id FROM queuety.{self._view} ORDER BY id DESC LIMIT 1), 0)"
        )
        read_ids = f"SELECT ARRAY(SELECT id FROM queuety.{self._view} {{where}} ORDER BY id {{limit}}) AS ids"
        rest, count = self.where("id <= {}", newest), 0
        while ids := (await rest._fetch(read_ids, batch_size))[0]["ids"]:
            count += await action(ids)
            if on_progress is not None:
                on_progress(count)
            if len(ids) < batch_size:
                break
            rest = rest.where("id > {}", ids[-1])
        return count

    async def _fetch(self, sql: str, limit: int | None) -> list[Any]:
        """`sql` has `{where}` and `{limit}` in the places of those clauses."""
        tests, values = [], []
        for test, value in self._conditions.items():
            if value is not NO_VALUE:
                values.append(value)
            tests.append(test.format(f"${len(values)}"))
        where, bound = f"WHERE {' AND '.join(tests) or 'true'}", f"LIMIT ${len(values) + 1}"
        sql = sql.replace("{where}", where).replace("{limit}", bound)
        return await self._db.fetch(sql, *values, limit)


def refuse_unknown_filters(given: Mapping[str, object], known: type) -> None:
    """A misspelt filter would otherwise select everything."""
    for name in given.keys() - known.__annotations__.keys():
        raise TypeError(f"There is no filter {name!r}. The filters are: {', '.join(known.__annotations__)}.")


def checked_id(id: object, what: str) -> int:
    return whole(id, f"the id of a {what}", minimum=-(2**63))
