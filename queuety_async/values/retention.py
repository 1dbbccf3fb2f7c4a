"""How long workers keep what is done with."""

from datetime import timedelta
from typing import NamedTuple

from queuety_async.values.units import Duration, seconds


class Retention(NamedTuple):
    """`None` keeps for good."""

    work: timedelta | None
    ledger: timedelta | None
    failures: timedelta | None
    keys: timedelta | None


def checked_retention(value: Duration | None, setting: str) -> timedelta | None:
    return None if value is None else timedelta(seconds=seconds(value, setting, allow_zero=True))
