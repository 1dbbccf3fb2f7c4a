"""Check the durations, counts and sizes that settings take, from Python or as people type them."""

import re
from datetime import timedelta
from decimal import Decimal
from typing import TypeAlias

from queuety_async.errors import InvalidDefinition
from queuety_async.values.text import brief

Duration: TypeAlias = float | timedelta

LONGEST_DURATION = 100 * 365.25 * 86_400
LONGEST_TEXT = 100
MOST_MEGABYTES = 2**24  # 16 TB: a larger bare number was surely meant as bytes

SECONDS_IN = {
    name: Decimal(size)
    for size, names in {
        "0.001": "ms msec msecs millisecond milliseconds",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hrs hour hours",
        "86400": "d day days",
        "604800": "w wk wks week weeks",
    }.items()
    for name in names.split()
}
CALENDAR_UNITS = {"mo", "mon", "month", "months", "y", "yr", "yrs", "year", "years"}
# Powers of 1024 whatever the spelling, as in Docker and PostgreSQL.
MEGABYTES_IN = {
    name: Decimal(1024) ** power
    for power, prefix in enumerate(("kilo", "mega", "giga", "tera"), start=-1)
    for name in (*(prefix[0] + end for end in ("", "b", "i", "ib")), f"{prefix}byte", f"{prefix}bytes")
}

AMOUNT = re.compile(r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*([a-z]*)(?:,?\s*(?=[0-9.])|\Z)")


def seconds(value: Duration, setting: str, *, allow_zero: bool = False) -> float:
    """`value` in seconds, or an `InvalidDefinition` that names `setting`."""
    amount = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(amount, bool) or not isinstance(amount, int | float):
        raise _refusal(setting, "a number of seconds or a timedelta", value)
    if not (amount >= 0 if allow_zero else amount > 0):  # NaN fails both
        raise _refusal(setting, "0 seconds or more" if allow_zero else "more than 0 seconds", value)
    if amount > LONGEST_DURATION:
        raise _refusal(setting, "at most 100 years", value)
    return float(amount)


def whole(value: object, setting: str, *, minimum: int = 1, maximum: int = 2**63 - 1) -> int:
    """`value` if it is an integer within the bounds, or an `InvalidDefinition` that names `setting`."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise _refusal(setting, "a whole number", value)
    if value < minimum:
        raise _refusal(setting, f"at least {minimum}", value)
    if value > maximum:
        raise _refusal(setting, f"at most {maximum}", value)
    return int(value)


def parse_duration(text: str, setting: str, *, allow_zero: bool = False) -> float:
    """The seconds in `90`, `1.5h`, `1h30m`, `2 days` or `500ms`, in either letter case."""
    expected = "a duration such as 90, 500ms, 1.5h, 1h30m or 2 days"
    amounts = _amounts(text, setting, expected)
    units = [unit for _, unit in amounts]
    if CALENDAR_UNITS.intersection(units):
        raise _ambiguity(setting, text, "months and years differ in length. Give it in days")
    if not all(unit in SECONDS_IN for unit in units if unit):
        raise _refusal(setting, expected, text)
    if "" in units and len(units) > 1:
        raise _ambiguity(setting, text, "a number has no unit. Give each its own, as in 1h30m")
    sizes = [SECONDS_IN[unit or "s"] for unit in units]
    if len(set(sizes)) < len(sizes):
        raise _ambiguity(setting, text, "one unit stands twice. Give each once")
    total = sum(number * size for (number, _), size in zip(amounts, sizes, strict=True))
    return seconds(float(total), setting, allow_zero=allow_zero)


def parse_megabytes(text: str, setting: str, *, allow_zero: bool = False) -> int:
    """The megabytes (of 2**20 bytes, rounded down) in `900`, `900MB`, `2 GiB` or `1.5g`."""
    expected = "a size such as 900, 900MB or 2GB"
    (number, unit), *others = _amounts(text, setting, expected)
    if others or (unit and unit not in MEGABYTES_IN):
        raise _refusal(setting, expected, text)
    if not unit and (number > MOST_MEGABYTES or number % 1):
        raise _ambiguity(setting, text, "that doesn't look like megabytes. Add a unit, as in 900MB or 1.5GB")
    megabytes = number * MEGABYTES_IN[unit or "mb"]
    if megabytes < 1 and not (allow_zero and megabytes == 0):
        raise _refusal(setting, "at least 1MB", text)
    if megabytes > MOST_MEGABYTES:
        raise _refusal(setting, "at most 16TB", text)
    return int(megabytes)


def _amounts(text: str, setting: str, expected: str) -> list[tuple[Decimal, str]]:
    """Each number in `text`, with the unit after it or an empty one."""
    rest = text.strip().lower()
    if not rest or len(rest) > LONGEST_TEXT:
        raise _refusal(setting, expected, text)
    if rest.startswith("-"):
        raise InvalidDefinition(f"{setting} can't be negative, but is {brief(text)}.")
    if re.search(r"[0-9],[0-9]", rest):
        raise _ambiguity(setting, text, "a comma may mark decimals or thousands. Write 1.5 or 1500")
    if re.search(r"[0-9]:[0-9]", rest):
        raise _ambiguity(setting, text, f"a colon names no units. Give {expected}")
    amounts = []
    while rest:
        match = AMOUNT.match(rest)
        if not match:
            raise _refusal(setting, expected, text)
        amounts.append((Decimal(match[1]), match[2]))
        rest = rest[match.end() :]
    return amounts


def _refusal(setting: str, expected: str, value: object) -> InvalidDefinition:
    return InvalidDefinition(f"{setting} must be {expected}, not {brief(value)}.")


def _ambiguity(setting: str, text: str, reason: str) -> InvalidDefinition:
    return InvalidDefinition(f"{setting} is {brief(text)}, which is ambiguous: {reason}.")
