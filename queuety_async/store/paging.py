"""Filter the rows of a view, to list them a page at a time, count them, or act on them in batches."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from queuety_async.store.database import Database
from queuety_async.values.units import Duration, seconds, whole

LARGEST_PAGE = 10_000
IDS_AT_ONCE = 50_000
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
        count = 0
        async for found in self._read_ahead():
            for start in range(0, len(found), batch_size):
                ids = found[start : start + batch_size]
                if start and not (ids := await self._still_matching(ids)):
                    continue
                count += await action(ids)
                if on_progress is not None:
                    on_progress(count)
        return count

    async def _read_ahead(self) -> AsyncIterator[list[int]]:
        """The ids of many batches at a time, since with stale statistics each read sorts all that match."""
        view = f"queuety.{self._view}"
        # With max(), PostgreSQL would read every row of a view that joins tables.
        [(newest,)] = await self._db.fetch(
            f"SELECT coalesce((SELECT id FROM {view} ORDER BY id DESC LIMIT 1), 0)"
        )
        rest = self.where("id <= {}", newest)
        while ids := await rest._ids(view, IDS_AT_ONCE):
            yield ids
            if len(ids) < IDS_AT_ONCE:
                break
            rest = rest.where("id > {}", ids[-1])

    async def _still_matching(self, ids: list[int]) -> list[int]:
        """A row may have changed while the batches before it were acted on."""
        # OFFSET 0 keeps the subquery apart, so that it is one lookup for each id.
        row = f"SELECT * FROM queuety.{self._view} WHERE id = wanted OFFSET 0"
        return await self._ids(f"unnest($1::bigint[]) AS wanted, LATERAL ({row}) AS found", len(ids), ids)

    async def _ids(self, rows: str, limit: int, *values: object) -> list[int]:
        sql = f"SELECT ARRAY(SELECT id FROM {rows} {{where}} ORDER BY id {{limit}})"
        [(ids,)] = await self._fetch(sql, limit, *values)
        return list(ids)

    async def _fetch(self, sql: str, limit: int | None, *own_values: object) -> list[Any]:
        """`sql` has `{where}` and `{limit}` in the places of those clauses, and `own_values` from $1 on."""
        tests, values = [], list(own_values)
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
