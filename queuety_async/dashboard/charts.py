"""Handlers' statistics as the columns of three charts."""

import math
from collections.abc import Callable
from datetime import datetime, timedelta

import msgspec

from queuety_async.dashboard.formats import compact, number
from queuety_async.monitoring import HandlerStats
from queuety_async.monitoring.durations import duration

COLUMNS = 60
PERIODS = {"1h": 1, "6h": 6, "24h": 24}
"""The minutes in each column."""


class Chart(msgspec.Struct, frozen=True):
    """`columns` has each one's start, its value, and that value as text."""

    title: str
    note: str
    tone: str
    top: float
    top_label: str
    columns: list[tuple[datetime, float, str]]


def charts(minutes: list[HandlerStats], now: datetime, period: str) -> list[Chart]:
    width = timedelta(minutes=PERIODS[period])
    start = now.replace(second=0, microsecond=0) + timedelta(minutes=1) - width * COLUMNS
    completed, failed, waited = ([0.0] * COLUMNS for _ in range(3))
    for stats in minutes:
        if stats.minute and 0 <= (column := (stats.minute - start) // width) < COLUMNS:
            completed[column] += stats.completed
            failed[column] += stats.failed
            waited[column] += stats.waited_seconds
    waits = [total / max(1, good + bad) for total, good, bad in zip(waited, completed, failed, strict=True)]

    def chart(title: str, note: str, tone: str, values: list[float], text: Callable[[float], str]) -> Chart:
        top = _round_up(max(values))
        columns = [(start + width * n, value, text(value)) for n, value in enumerate(values)]
        return Chart(title, note, tone, top, compact(top) if text is number else text(top), columns)

    each = f"per {duration(width.total_seconds())}"
    return [
        chart("Throughput", f"completed {each}", "good", completed, number),
        chart("Failures", f"failed attempts {each}", "bad", failed, number),
        chart("Waiting time", "mean, until a start", "busy", waits, duration),
    ]


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value or 1))
    return next(step * power for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * power >= value)
