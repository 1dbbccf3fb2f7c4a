"""Find what JSON can't hold in a value, and where, before any memory goes to encoding it.

msgspec judges single values: strings, keys and types that JSON lacks. This module adds what msgspec
accepts in silence, such as NaN or keys that collide, and measures a value without expanding it.
"""

import enum
import math
from collections import deque
from collections.abc import Awaitable, Iterable
from datetime import datetime, time, timedelta
from itertools import islice
from typing import Any

import msgspec

from queuety_async.errors import InvalidPayload
from queuety_async.values.fields import field_readers, fields_of, has_defaults_on_class, with_defaults
from queuety_async.values.plain import plain_size
from queuety_async.values.readers import NOTHING, PYDANTIC, Members, Reader
from queuety_async.values.text import brief

LARGEST_VALUE = 64 * 1024 * 1024
DEEPEST_NESTING = 128
LARGEST_INTEGER = 10**4000  # Python refuses to parse much longer ones.
WORTH_REMEMBERING = 256
SLICE = 1024
"""A list or dict with more members than this is measured that many at a time."""
TEXT_SLICE = 2**20
LONGEST_PATH = 12
TOO_LARGE = "it takes more than the limit of 64 MiB as JSON"


class _Walk(dict[tuple[int, Reader, int], tuple[int, object]]):
    """The sizes of the parts measured so far, so that a part with many references is walked only once.

    Each part is kept beside its size, since another object could otherwise take its id.
    """

    needs_defaults = False


class _Refusal(Exception):
    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.path: list[object] = []


def check(value: object, what: str, reader: Reader, name: str | None = None) -> tuple[object, int]:
    """What to encode for `value`, and its least size as JSON. `value` itself is never changed.

    What can't be stored raises `InvalidPayload`, with a path that begins with `name`.
    """
    walk = _Walk()
    try:
        size = _measure(value, reader, 0, walk)
    except _Refusal as refusal:
        keys = ([] if name is None else [name]) + refusal.path[::-1]
        path = "".join(map(_path_step, keys[:LONGEST_PATH])) + ("..." if len(keys) > LONGEST_PATH else "")
        raise InvalidPayload(f"{what} can't be stored: at ${path}, {refusal.args[0]}.") from None
    return with_defaults(value) if walk.needs_defaults else value, size


def _path_step(key: object) -> str:
    return f".{key}" if isinstance(key, str) and len(key) < 80 and key.isidentifier() else f"[{brief(key)}]"


def _measure(value: Any, reader: Reader, depth: int, walk: _Walk) -> int:
    kind = type(value)
    if kind is str:
        if len(value) > LARGEST_VALUE:
            raise _Refusal(TOO_LARGE)
        return len(value) + 2 if value.isascii() else _measure_text(value)
    if kind is int:
        bits: int = value.bit_length()
        if bits > 64 and abs(value) >= LARGEST_INTEGER:
            raise _Refusal("an integer has more than 4000 digits")
        return bits >> 2 or 1
    if kind is float:
        if not math.isfinite(value):
            raise _Refusal(f"JSON has no {value}")
        return 3
    if value is None or kind is bool:
        return 4
    if walk and (known := walk.get((id(value), reader, depth))):
        return known[0]
    size = _measure_compound(value, reader, depth, walk)
    if size > WORTH_REMEMBERING and depth:
        walk[id(value), reader, depth] = size, value
    return size


def _measure_text(text: str) -> int:
    size = 2
    for start in range(0, len(text), TEXT_SLICE):
        try:
            size += len(msgspec.json.encode(text[start : start + TEXT_SLICE])) - 2
        except UnicodeEncodeError:
            raise _Refusal("a string has a lone surrogate") from None
        _refuse_past_limit(size)
    return size


def _refuse_past_limit(size: int) -> None:
    if size > LARGEST_VALUE:
        raise _Refusal(TOO_LARGE)


def _measure_compound(value: Any, reader: Reader, depth: int, walk: _Walk) -> int:
    members: Iterable[tuple[Any, Any]]
    readers: dict[Any, Reader] | None = None
    kind: Any = type(value)
    if isinstance(value, dict):
        members, size = value.items(), _measure_keys(value, reader, walk)
        if len(value) > SLICE:
            count, size = _measure_plain_start(value.values(), size, depth)
            members = islice(members, count, None)
    elif isinstance(value, (list, tuple)) or (reader and _is_collection(value, reader)):
        members, size = enumerate(value), len(value)
        if size > SLICE:
            _refuse_past_limit(size * len("0,"))
            count, size = _measure_plain_start(value, size, depth)
            members = enumerate(islice(value, count, None), count)
    elif (fields := fields_of(value)) is not None:
        members, readers = fields.items(), field_readers(kind, reader == PYDANTIC)
        if has_defaults_on_class(value, fields):
            walk.needs_defaults = True
        is_array = isinstance(value, msgspec.Struct) and value.__struct_config__.array_like
        size = 0 if is_array else sum(map(len, fields))
    else:
        return _measure_other(value, reader, depth, walk)
    if readers is None and isinstance(reader, Members):
        readers = dict(enumerate(reader.by_position)) or None
        reader = reader.each
    if depth >= DEEPEST_NESTING:
        raise _Refusal(f"it is nested deeper than the limit of {DEEPEST_NESTING}")
    for key, member in members:
        try:
            size += _measure(
                member, reader if readers is None else readers.get(key, NOTHING), depth + 1, walk
            )
        except _Refusal as refusal:
            refusal.path.append(key)
            raise
        if size > LARGEST_VALUE:
            raise _Refusal(TOO_LARGE)
    return size + 1


def _measure_plain_start(members: Iterable[Any], size: int, depth: int) -> tuple[int, int]:
    """Add slices of members to `size` for as long as they are plain. Gives their count, and the new size."""
    rest, count = iter(members), 0
    while part := list(islice(rest, SLICE)):
        if (as_list := plain_size(part, DEEPEST_NESTING - depth - 1)) is None:
            break
        punctuation = len(part) + 1
        count, size = count + len(part), size + as_list - punctuation
        _refuse_past_limit(size)
    return count, size


def _is_collection(value: object, reader: Reader) -> bool:
    return isinstance(value, (set, frozenset, deque) if reader == PYDANTIC else (set, frozenset))


def _measure_keys(mapping: dict[Any, Any], reader: Reader, walk: _Walk) -> int:
    if len(mapping) > SLICE:
        # There are few keys of under three characters, so this refuses nothing that would fit.
        _refuse_past_limit(len(mapping) * len('"ab":0,'))
    if type(mapping) is not dict and list(mapping) != list(dict.keys(mapping)):
        raise _Refusal(f"a reordered {type(mapping).__name__} would lose its order. Pass dict(it)")
    # Keys that are all strings, or all integers, can't collide.
    if len(mapping) > SLICE and set(map(type, mapping)) in ({str}, {int}):
        count, size = _measure_plain_start(mapping, len(mapping) * len(":,"), 0)
        if count == len(mapping):
            return size
    size = 0
    for key in mapping:
        if type(key) is not str or not key.isascii():
            return _measure_unusual_keys(mapping, reader, walk)
        size += len(key) + 4
    return size


def _measure_unusual_keys(mapping: dict[Any, Any], reader: Reader, walk: _Walk) -> int:
    keys: dict[str, object] = {}
    size = 0
    for key in mapping:
        size += _measure(key, reader, 1, walk)
        _refuse_past_limit(size)
        try:
            [text] = msgspec.json.decode(msgspec.json.encode({key: 0}))
        except TypeError:
            if reader != PYDANTIC:
                raise _Refusal(f"the key {brief(key)} is neither a string nor a number") from None
            text = str(key)
        if keys.setdefault(text, key) is not key:
            raise _Refusal(f"the keys {brief(keys[text])} and {brief(key)} are the same as strings")
    return sum(map(len, keys))


def _measure_other(value: Any, reader: Reader, depth: int, walk: _Walk) -> int:
    name = type(value).__name__
    if isinstance(value, enum.Enum) and (reader or isinstance(value, str | int)):
        return _measure(value.value, reader, depth, walk)
    if hasattr(value, "get_secret_value"):
        raise _Refusal(f"a {name} would be stored masked. Pass a reference to the secret instead")
    if isinstance(value, datetime | time) and (value.utcoffset() or timedelta()) % timedelta(minutes=1):
        raise _Refusal(f"a {name}'s offset would be rounded to whole minutes. Convert it to UTC")
    if reader == PYDANTIC:
        return len(value) if isinstance(value, bytes | str) else 1
    try:
        if isinstance(value, msgspec.Raw):
            raise TypeError
        size = len(value) if isinstance(value, bytes | bytearray) else len(msgspec.json.encode(value))
    except (TypeError, ValueError):
        cure = ". Await it first" if isinstance(value, Awaitable) else ""
        raise _Refusal(f"JSON can't hold a value of type {name}{cure}") from None
    if not reader:
        raise _Refusal(
            f"a value of type {name} would come back as something else. "
            "Convert it, or annotate its type in a model or in a job's signature"
        )
    _refuse_past_limit(size)
    return size
