"""The keys of lanes, as `queuety.lane_key` makes them, and sets of their ranges.

A key is the queue, \\x01, the priority's digit and the group, \\x01, and a hash. No name holds \\x01, and
Python sorts these strings as the database does.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

FIRST_KEY = "\x02"
"""The lanes before it belong to no queue."""
LAST_KEY = chr(0x10FFFF) * 256
PERMIT_KEYS = "(permits ", "(permits!"
"""The range that has the queues of all holders of permits."""


def queue_of(key: str) -> str:
    return key[: key.index("\x01")]


def level_of(key: str) -> str:
    """What the keys of one queue's lanes of one priority begin with."""
    return key[: key.index("\x01") + 2]


def end_of_level(level: str) -> str:
    return level[:-1] + chr(ord(level[-1]) + 1)


def group_of(key: str) -> str:
    """The same as `queuety.group_key`."""
    return key[: key.rindex("\x01")]


def end_of(name: str) -> str:
    """The key just after all the lanes of a queue or a group, or just after one lane."""
    return name + "\x02"


class KeyRanges:
    """A set of keys, kept as sorted ranges that include their start and not their end."""

    def __init__(self) -> None:
        self._bounds: list[str] = []
        """The start and the end of each range in turn, so a key is inside if an odd number are up to it."""

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def __contains__(self, key: str) -> bool:
        return bisect_right(self._bounds, key) % 2 == 1

    def copy(self) -> "KeyRanges":
        copy = KeyRanges()
        copy._bounds = self._bounds.copy()
        return copy

    def add(self, start: str, end: str) -> None:
        self._set(start, end, 0)

    def remove(self, start: str, end: str) -> None:
        self._set(start, end, 1)

    def ends_at(self, key: str) -> bool:
        position = bisect_left(self._bounds, key)
        return position % 2 == 1 and self._bounds[position] == key

    def overlaps(self, start: str, end: str) -> bool:
        position = bisect_right(self._bounds, start)
        return position % 2 == 1 or position < bisect_left(self._bounds, end)

    def gaps(self, start: str, end: str) -> Iterator[tuple[str, str]]:
        """The parts of a range that are not in the set."""
        bounds = self._bounds
        position = bisect_right(bounds, start)
        if position % 2 == 1:
            start, position = bounds[position], position + 1
        while position < len(bounds) and bounds[position] < end:
            yield start, bounds[position]
            start, position = bounds[position + 1], position + 2
        if start < end:
            yield start, end

    def _set(self, start: str, end: str, parity_of_new_bounds: int) -> None:
        if start < end:
            first, last = bisect_left(self._bounds, start), bisect_right(self._bounds, end)
            new_bounds = [start] if first % 2 == parity_of_new_bounds else []
            if last % 2 == parity_of_new_bounds:
                new_bounds.append(end)
            self._bounds[first:last] = new_bounds
