"""Decide which of the values that several versions of an app declare is to be stored."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

Value: TypeAlias = Any
"""Plain JSON, and never `None`."""
Tightest: TypeAlias = Callable[[list[Value]], Value]


def decide(
    of_live_workers: Iterable[Value], last_opened: Value, stored: Value | None, tightest: Tightest | None
) -> Value:
    """The value that holds for one name.

    Args:
        tightest: Combines limits that differ. Other kinds have none, and keep the stored value.
    """
    live: list[Value] = []
    for value in of_live_workers:
        if value not in live:
            live.append(value)
    if not live:
        return last_opened
    if len(live) == 1:
        return live[0]
    if tightest is not None:
        return tightest(live)
    return last_opened if stored is None else stored
