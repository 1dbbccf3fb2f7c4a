"""Numbers, times and JSON as people read them."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from queuety_async.monitoring.durations import duration
from queuety_async.operations.result import counted

SIZES = ((2**30, "GB"), (2**20, "MB"), (2**10, "kB"))
MAGNITUDES = ((10**9, "G"), (10**6, "M"), (10**3, "k"))


def number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, float) else f"{value:,}"


def compact(value: float) -> str:
    """`12.5k`, where there is little room."""
    scale, unit = next((pair for pair in MAGNITUDES if value >= pair[0]), (1, ""))
    return f"{value / scale:.3g}{unit}"


def relative(moment: datetime, now: datetime) -> str:
    seconds = round((moment - now).total_seconds())
    if seconds > 0:
        return f"in {duration(seconds)}"
    return f"{duration(-seconds)} ago" if seconds else "just now"


def stamp(moment: datetime, pattern: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return moment.astimezone(UTC).strftime(pattern)


def size(count: int) -> str:
    scale, unit = next((pair for pair in SIZES if count >= pair[0]), (1, "B"))
    return f"{count / scale:,.{0 if scale == 1 or count >= 10 * scale else 1}f} {unit}"


def share(part: float, whole: float) -> str:
    """A length for an SVG attribute."""
    return f"{min(100, 100 * part / whole) if whole else 0:.2f}%"


def indented(text: str) -> str:
    """JSON with an indent. An excerpt is no longer JSON, and stays as it is."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.format(text, indent=2)
    return text


def unquoted(text: str) -> str:
    """A JSON string as its own text. Any other JSON stays as it is."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=str)
    return text


FILTERS: dict[str, Callable[..., str]] = {
    function.__name__: function
    for function in (number, compact, duration, relative, stamp, size, share, indented, unquoted, counted)
}
