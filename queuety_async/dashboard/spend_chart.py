"""An account's spend through time, as a running total against its limit."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import msgspec

QUARTER = timedelta(minutes=15)
MOST_COLUMNS = 62
WIDTHS = [QUARTER * quarters for quarters in (1, 2, 4, 12, 24, 48, 96)]


class Column(msgspec.Struct, frozen=True):
    """`total` is the running total at the column's end, and `spent` is what the column added to it."""

    start: datetime
    spent: int
    total: int


class SpendChart(msgspec.Struct, frozen=True):
    """`columns` reach up to now, and there are `places` for columns up to the end."""

    start: datetime
    end: datetime
    columns: list[Column]
    places: int
    limit: int | None
    top: int


def column_starts(start: datetime, end: datetime) -> list[datetime]:
    """Each is a quarter of an hour, because an account's totals are kept for those."""
    start -= (start - datetime.fromtimestamp(0, UTC)) % QUARTER
    width = next((each for each in WIDTHS if (end - start) / each <= MOST_COLUMNS), WIDTHS[-1])
    return [start + width * place for place in range(-((start - end) // width))]


def spend_chart(
    starts: Sequence[datetime], end: datetime, spent_since: Sequence[int], total: int, limit: int | None
) -> SpendChart:
    """`spent_since` has a figure for each start that has come. `total` is where the last column ends."""
    columns = [
        Column(start, since_start - since_end, total - since_end)
        for start, (since_start, since_end) in zip(starts, pairwise([*spent_since, 0]), strict=False)
    ]
    return SpendChart(starts[0], end, columns, len(starts), limit, max(total, limit or 0, 1))
