"""Record a large value of the state by how it changed, so that history grows only by what was added."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Raw, UnsetType

from queuety_async.workflows.engine.state import Patch, raw, split, split_list

SMALLEST_COMPARED = 2048
"""A value of fewer bytes is recorded whole."""

Path = list[str | int]


class Change(msgspec.Struct, omit_defaults=True):
    """One change to the value at `path`, a list of keys and indexes from the top of the state.

    `set` replaces it by `value`, and `remove` deletes it. `extend` adds `value` to the end of a list or a
    string. `splice` replaces the members of a list from `start` up to `stop` by those of `value`.
    """

    op: Literal["set", "remove", "extend", "splice"]
    path: Path
    value: Any | UnsetType = UNSET
    start: int = 0
    stop: int = 0


read_changes = msgspec.json.Decoder(list[Change]).decode


def as_changes(before: Patch, patch: Patch) -> tuple[Patch, list[Change]]:
    """The part of `patch` that is best recorded whole, and the changes that stand for the rest."""
    whole: Patch = {}
    changes: list[Change] = []
    for key, value in patch.items():
        if len(value) >= SMALLEST_COMPARED and key in before:
            found = list(_changes([key], bytes(before[key]), bytes(value)))
            if len(raw(found)) < len(value) // 2:
                changes += found
                continue
        whole[key] = value
    return whole, changes


def apply_change(state: dict[str, Any], change: Change) -> None:
    """`state` is decoded, and is changed in place."""
    holder: Any = state
    *above, last = change.path
    for key in above:
        holder = holder[key]
    match change.op:
        case "set":
            holder[last] = change.value
        case "remove":
            del holder[last]
        case "extend":
            holder[last] += change.value
        case "splice":
            holder[last][change.start : change.stop] = change.value


def _changes(path: Path, old: bytes, new: bytes) -> Iterator[Change]:
    """Both are compact JSON, so the first byte tells the type, and the last one closes the value."""
    if old == new:
        return
    kind = new[:1] if len(new) >= SMALLEST_COMPARED and old[:1] == new[:1] else None
    if kind == b'"' and new.startswith(old[:-1]):
        yield Change("extend", path, Raw(b'"' + new[len(old) - 1 :]))
    elif kind == b"[" and new.startswith(old[:-1] + b","):
        yield Change("extend", path, Raw(b"[" + new[len(old) :]))
    elif kind == b"[":
        yield from _changes_of_list(path, split_list(Raw(old)), split_list(Raw(new)))
    elif kind == b"{":
        yield from _changes_of_object(path, split(Raw(old)), split(Raw(new)))
    else:
        yield Change("set", path, Raw(new))


def _changes_of_object(path: Path, old: Patch, new: Patch) -> Iterator[Change]:
    staying = [key for key in old if key in new]
    if staying != list(new)[: len(staying)]:
        yield Change("set", path, new)  # Changes to single keys could not give this order of keys.
        return
    yield from (Change("remove", [*path, key]) for key in old if key not in new)
    for key, value in new.items():
        if key not in old:
            yield Change("set", [*path, key], value)
        elif value != old[key]:
            yield from _changes([*path, key], bytes(old[key]), bytes(value))


def _changes_of_list(path: Path, old: list[Raw], new: list[Raw]) -> Iterator[Change]:
    start = _count_equal(old, new)
    old, new = old[start:], new[start:]
    if old and new and new[0] in old:
        # A window over the newest members drops some near its front, and keeps those behind them.
        dropped = old.index(new[0])
        yield Change("splice", path, [], start, start + dropped)
        kept = _count_equal(old[dropped:], new)
        start, old, new = start + kept, old[dropped + kept :], new[kept:]
    tail = _count_equal(old[::-1], new[::-1])
    old, new = old[: len(old) - tail], new[: len(new) - tail]
    paired = min(len(old), len(new))
    for index in range(paired):
        if old[index] != new[index]:
            yield from _changes([*path, start + index], bytes(old[index]), bytes(new[index]))
    if len(old) != len(new):
        yield Change("splice", path, new[paired:], start + paired, start + len(old))


def _count_equal(left: list[Raw], right: list[Raw]) -> int:
    """How many members the two begin with alike."""
    differing = (index for index, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differing, min(len(left), len(right)))
