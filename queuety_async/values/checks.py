"""Find what JSON can't hold in a value, and where, before any memory goes to encoding it."""

import dataclasses
import enum
import math
import re
import typing
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import datetime, time, timedelta
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec

from queuety_async.errors import InvalidPayload
from queuety_async.values.plain import plain_size
from queuety_async.values.readers import NOTHING, PYDANTIC, Members, Reader, is_pydantic, reader_of, restores
from queuety_async.values.text import brief

LARGEST_VALUE = 64 * 1024 * 1024
DEEPEST_NESTING = 128
LARGEST_INTEGER = 10**4000  # Python refuses to parse much longer ones
WORTH_REMEMBERING = 256
LONG_LIST = 1024
LONGEST_PATH = 12
SURROGATE = re.compile("[\ud800-\udfff]")
TOO_LARGE = "it takes more than the limit of 64 MiB as JSON"

# A part that is referred to many times is walked once. Keeping it keeps its id from being reused.
Measured = dict[tuple[int, Reader, int], tuple[int, object]]


class _Unfit(Exception):
    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.path: list[object] = []


def check(value: object, what: str, reader: Reader, name: str | None = None) -> int:
    """The least size of `value` as JSON, or `InvalidPayload` with a path, which `name` begins."""
    try:
        return _measure(value, reader, 0, {})
    except _Unfit as unfit:
        keys = ([] if name is None else [name]) + unfit.path[::-1]
        path = "".join(map(_path_step, keys[:LONGEST_PATH])) + ("..." if len(keys) > LONGEST_PATH else "")
        raise InvalidPayload(f"{what} can't be stored: at ${path}, {unfit.args[0]}.") from None


def _path_step(key: object) -> str:
    return f".{key}" if isinstance(key, str) and len(key) < 80 and key.isidentifier() else f"[{brief(key)}]"


def _measure(value: Any, reader: Reader, depth: int, measured: Measured) -> int:
    kind = type(value)
    if kind is str:
        if len(value) > LARGEST_VALUE:
            raise _Unfit(TOO_LARGE)
        if not value.isascii() and SURROGATE.search(value):
            raise _Unfit("a string has a lone surrogate")
        return len(value) + 2
    if kind is int:
        bits: int = value.bit_length()
        if bits > 64 and abs(value) >= LARGEST_INTEGER:
            raise _Unfit("an integer has more than 4000 digits")
        return bits >> 2 or 1
    if kind is float:
        if not math.isfinite(value):
            raise _Unfit(f"JSON has no {value}")
        return 3
    if value is None or kind is bool:
        return 4
    if measured and (known := measured.get((id(value), reader, depth))):
        return known[0]
    size = _measure_compound(value, reader, depth, measured)
    if size > WORTH_REMEMBERING and depth:
        measured[id(value), reader, depth] = size, value
    return size


def _measure_compound(value: Any, reader: Reader, depth: int, measured: Measured) -> int:
    members: Iterable[tuple[Any, Any]]
    readers: dict[Any, Reader] | None = None
    kind: Any = type(value)
    if isinstance(value, dict):
        members, size = value.items(), _measure_keys(value, reader, measured)
    elif isinstance(value, (list, tuple)) or (reader and _is_collection(value, reader)):
        members, size = enumerate(value), len(value)
        if size > LONG_LIST:
            members, size = _measure_long(value, depth)
    elif (fields := _fields(value)) is not None:
        members, readers = fields.items(), _field_readers(kind, reader == PYDANTIC)
        is_array = isinstance(value, msgspec.Struct) and value.__struct_config__.array_like
        size = 0 if is_array else sum(map(len, fields))
    else:
        return _measure_other(value, reader, depth, measured)
    if readers is None and isinstance(reader, Members):
        readers = dict(enumerate(reader.by_position)) or None
        reader = reader.each
    if depth >= DEEPEST_NESTING:
        raise _Unfit(f"it is nested deeper than the limit of {DEEPEST_NESTING}")
    for key, member in members:
        try:
            size += _measure(
                member, reader if readers is None else readers.get(key, NOTHING), depth + 1, measured
            )
        except _Unfit as unfit:
            unfit.path.append(key)
            raise
        if size > LARGEST_VALUE:
            raise _Unfit(TOO_LARGE)
    return size + 1


def _measure_long(value: Any, depth: int) -> tuple[Iterable[tuple[int, Any]], int]:
    """Measure a list in slices for as long as its members are plain. Gives the rest, and the size so far."""
    size, start = len(value), 0
    if size > LARGEST_VALUE // 2:
        raise _Unfit(TOO_LARGE)
    while type(value) is list and (part := value[start : start + LONG_LIST]):
        if (known := plain_size(part, DEEPEST_NESTING - depth - 1)) is None:
            break
        size, start = size + known - len(part) - 1, start + len(part)
        if size > LARGEST_VALUE:
            raise _Unfit(TOO_LARGE)
    return enumerate(islice(value, start, None), start), size


def _is_collection(value: object, reader: Reader) -> bool:
    return isinstance(value, (set, frozenset, deque) if reader == PYDANTIC else (set, frozenset))


def _measure_keys(mapping: dict[Any, Any], reader: Reader, measured: Measured) -> int:
    if type(mapping) is not dict and list(mapping) != list(dict.keys(mapping)):
        raise _Unfit(f"a reordered {type(mapping).__name__} would lose its order. Pass dict(it)")
    size = 0
    for key in mapping:
        if type(key) is not str or not key.isascii():
            return _measure_unusual_keys(mapping, reader, measured)
        size += len(key) + 4
    return size


def _measure_unusual_keys(mapping: dict[Any, Any], reader: Reader, measured: Measured) -> int:
    keys: dict[str, object] = {}
    for key in mapping:
        _measure(key, reader, 1, measured)
        try:
            [text] = msgspec.json.decode(msgspec.json.encode({key: 0}))
        except TypeError:
            if reader != PYDANTIC:
                raise _Unfit(f"the key {brief(key)} is neither a string nor a number") from None
            text = str(key)
        if keys.setdefault(text, key) is not key:
            raise _Unfit(f"the keys {brief(keys[text])} and {brief(key)} are the same as strings")
    return sum(map(len, keys))


def _fields(value: Any) -> dict[str, Any] | None:
    kind: Any = type(value)
    if is_pydantic(kind):
        stored = [name for name, field in kind.model_fields.items() if not field.exclude]
        return {name: getattr(value, name, None) for name in stored} | (value.model_extra or {})
    names = _field_names(kind)
    if names is None:
        return None
    unset = msgspec.UNSET
    fields = {name: field for name in names if (field := getattr(value, name, unset)) is not unset}
    # In a dataclass that msgspec has read, defaults stay on the class, and it would not write those.
    own = getattr(value, "__dict__", fields)
    if not own.keys() >= fields.keys() and dataclasses.is_dataclass(kind):
        own.update(fields | own)
    return fields


@lru_cache(maxsize=1024)
def _field_names(kind: Any) -> Sequence[str] | None:
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return [field.name for field in kind.__attrs_attrs__] if hasattr(kind, "__attrs_attrs__") else None


@lru_cache(maxsize=1024)
def _field_readers(kind: Any, is_in_pydantic: bool) -> dict[str, Reader]:
    """A field such as `dict[str, Any]` restores nothing, though its model does."""
    if is_pydantic(kind):
        hints = {name: field.annotation for name, field in kind.model_fields.items()}
    else:
        try:
            hints = typing.get_type_hints(kind)
        except NameError:
            hints = dict.fromkeys(_field_names(kind) or (), kind)
    if is_in_pydantic or is_pydantic(kind):
        return {name: PYDANTIC for name, hint in hints.items() if restores(hint)}
    return {name: reader_of(hint) for name, hint in hints.items()}


def _measure_other(value: Any, reader: Reader, depth: int, measured: Measured) -> int:
    name = type(value).__name__
    if isinstance(value, enum.Enum) and (reader or isinstance(value, str | int)):
        return _measure(value.value, reader, depth, measured)
    if hasattr(value, "get_secret_value"):
        raise _Unfit(f"a {name} would be stored masked. Pass a reference to the secret instead")
    if isinstance(value, datetime | time) and (value.utcoffset() or timedelta()) % timedelta(minutes=1):
        raise _Unfit(f"a {name}'s offset would be rounded to whole minutes. Convert it to UTC")
    if reader == PYDANTIC:
        return len(value) if isinstance(value, bytes | str) else 1
    try:
        if isinstance(value, msgspec.Raw):
            raise TypeError
        size = len(value) if isinstance(value, bytes | bytearray) else len(msgspec.json.encode(value))
    except (TypeError, ValueError):
        raise _Unfit(f"JSON can't hold a value of type {name}") from None
    if not reader:
        raise _Unfit(
            f"a value of type {name} would come back as something else. "
            "Convert it, or annotate its type in a model or in a job's signature"
        )
    if size > LARGEST_VALUE:
        raise _Unfit(TOO_LARGE)
    return size
