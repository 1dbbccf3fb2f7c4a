"""Place a durable function's calls on one axis of time."""

from collections.abc import Sequence
from datetime import datetime
from itertools import accumulate, pairwise

import msgspec

from queuety_async.monitoring.calls import RecordedCall

# A stretch of more seconds than this in which nothing happens is drawn short. Otherwise a wait of three days
# would leave no room for the calls around it.
LONG_WAIT = 30.0


class Bar(msgspec.Struct, frozen=True):
    """The three places are shares of the axis. The call waits from the first, and runs from the second."""

    call: RecordedCall
    called: float
    started: float
    ended: float
    waited_seconds: float
    ran_seconds: float


class TimeAxis(msgspec.Struct, frozen=True):
    bars: list[Bar]
    start: datetime
    end: datetime
    shortened: list[float]
    """The middle of each stretch that is drawn shorter than it was."""


def time_axis(calls: Sequence[RecordedCall], now: datetime) -> TimeAxis:
    spans = [
        sorted((call.called_at, call.started_at or call.ended_at or now, call.ended_at or now))
        for call in calls
    ]
    moments = sorted({moment for span in spans for moment in span}) or [now]
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(moments)]
    short = sum(gap for gap in gaps if gap <= LONG_WAIT) / 2 or 1
    lengths = [gap if gap <= LONG_WAIT else short for gap in gaps]
    whole = sum(lengths) or 1
    offsets = [offset / whole for offset in accumulate(lengths, initial=0.0)]
    place = dict(zip(moments, offsets, strict=True))
    bars = [
        Bar(
            call,
            place[called],
            place[started],
            place[ended],
            (started - called).total_seconds(),
            (ended - started).total_seconds(),
        )
        for call, (called, started, ended) in zip(calls, spans, strict=True)
    ]
    shortened = [sum(ends) / 2 for gap, ends in zip(gaps, pairwise(offsets), strict=True) if gap > LONG_WAIT]
    return TimeAxis(bars, moments[0], moments[-1], shortened)
