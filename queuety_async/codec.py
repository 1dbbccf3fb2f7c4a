"""Turn users' values into JSON and back. What would not come back as it went in is refused."""

import dataclasses
import enum
import math
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from queuety_async.errors import InvalidPayload
from queuety_async.text import brief

LARGEST_VALUE = 64 * 1024 * 1024
DEEPEST_NESTING = 128
LARGEST_INTEGER = 10**4000  # Python refuses to parse much longer ones
SURROGATE = re.compile("[\ud800-\udfff]")
JSON_TYPES = {Any, object, str, int, float, bool, list, dict, tuple, type(None), Mapping, Sequence}
UNIONS = {typing.Union, types.UnionType}


def _is_pydantic(kind: object) -> bool:
    return hasattr(kind, "model_validate_json")


def _encode_model(value: Any) -> msgspec.Raw:
    if _is_pydantic(type(value)):
        return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True))
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _decode_model(kind: Any, value: Any) -> Any:
    if _is_pydantic(kind):
        return kind.model_validate_json(_encode(value))
    if kind is object:
        return value
    raise TypeError(f"JSON can't be read as {getattr(kind, '__name__', kind)}")


_encode = msgspec.json.Encoder(enc_hook=_encode_model).encode
decode: Callable[[str | bytes | msgspec.Raw], Any] = msgspec.json.Decoder().decode


def dump(value: object) -> str:
    """JSON of a value that needs no checks: our own, or one that was read from JSON."""
    return _encode(value).decode()


def encode(value: object, what: str, *, is_typed: bool = False) -> str:
    """A user's value as compact JSON, or `InvalidPayload` with the path to what JSON can't hold.

    Only where an annotation will restore them (`is_typed`, or inside a model) may there be values
    such as dates and bytes, which JSON holds as something else.
    """
    check(value, what, is_typed=is_typed)
    return encode_checked(value, what)


def encode_checked(value: object, what: str) -> str:
    try:
        data = _encode(value)
    except (TypeError, ValueError) as error:
        raise InvalidPayload(f"{what} can't be stored: {error}.") from error
    if len(data) > LARGEST_VALUE:
        raise InvalidPayload(f"{what} takes {len(data):,} bytes as JSON; the limit is 64 MiB.")
    return data.decode()


def check(value: object, what: str, *, is_typed: bool = False, depth: int = 0) -> None:
    try:
        _check(value, is_typed, depth)
    except _Unfit as unfit:
        path = "".join(reversed(unfit.path[-12:])) + ("..." if len(unfit.path) > 12 else "")
        raise InvalidPayload(f"{what} can't be stored: at ${path}, {unfit.args[0]}.") from None


class _Unfit(Exception):
    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.path: list[str] = []


def _check(value: Any, is_typed: bool, depth: int) -> None:
    if isinstance(value, str):
        if len(value) > LARGEST_VALUE:
            raise _Unfit("a string is longer than the limit of 64 MiB")
        if not value.isascii() and SURROGATE.search(value):
            raise _Unfit("a string has a lone surrogate")
    elif isinstance(value, int):
        if abs(value) >= LARGEST_INTEGER:
            raise _Unfit("an integer has more than 4000 digits")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise _Unfit(f"JSON has no {value}")
    elif value is not None:
        _check_container(value, is_typed, depth)


def _check_container(value: Any, is_typed: bool, depth: int) -> None:
    members: Any
    if isinstance(value, dict):
        members = value.items()
        for key in value:
            if type(key) is not str or not key.isascii():
                _check_keys(value, is_typed)
                break
    elif isinstance(value, list | tuple) or (is_typed and isinstance(value, set | frozenset)):
        members = enumerate(value)
    elif (fields := _fields(value)) is not None:
        members, is_typed = fields.items(), True
    else:
        return _check_rich(value, is_typed)
    if depth >= DEEPEST_NESTING:
        raise _Unfit(f"it is nested deeper than the limit of {DEEPEST_NESTING}")
    for key, member in members:
        try:
            _check(member, is_typed, depth + 1)
        except _Unfit as unfit:
            unfit.path.append(f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{brief(key)}]")
            raise
    return None


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if _is_pydantic(type(value)):
        # Its own serializers know more types than msgspec, so only what they would distort is checked.
        return _distortable(value.model_dump())  # type: ignore[no-any-return]
    return None


def _distortable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _distortable(member) for key, member in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_distortable(member) for member in value]
    return value if isinstance(value, str | int | float) or hasattr(value, "get_secret_value") else None


def _check_rich(value: Any, is_typed: bool) -> None:
    name = type(value).__name__
    try:
        msgspec.json.encode(value)
    except (TypeError, ValueError):
        raise _Unfit(f"JSON can't hold a value of type {name}") from None
    if not is_typed and value is not msgspec.UNSET:
        raise _Unfit(
            f"a value of type {name} would come back as something else. Convert it, or annotate its type"
        )


def _check_keys(mapping: dict[Any, Any], is_typed: bool) -> None:
    seen: dict[str, object] = {}
    for key in mapping:
        _check(key, is_typed, 0)
        try:
            [text] = decode(msgspec.json.encode({key: 0}))
        except TypeError:
            raise _Unfit(f"the key {brief(key)} is neither a string nor a number") from None
        if seen.setdefault(text, key) is not key:
            raise _Unfit(f"the keys {brief(seen[text])} and {brief(key)} are the same as strings")


def restores(annotation: Any) -> bool:
    """Whether an annotation names some type that JSON lacks, and so brings such values back."""
    origin = typing.get_origin(annotation) or annotation
    if origin is typing.Literal:
        return any(isinstance(choice, enum.Enum) for choice in typing.get_args(annotation))
    if origin is not Ellipsis and origin not in JSON_TYPES and origin not in UNIONS:
        return True
    return any(restores(argument) for argument in typing.get_args(annotation))


def reader(annotation: Any, what: str) -> Callable[[str], Any]:
    """Reads JSON as `annotation`. What doesn't fit raises `InvalidPayload`, naming the field."""
    decoder = msgspec.json.Decoder(annotation, dec_hook=_decode_model)

    def read(text: str) -> Any:
        try:
            return decoder.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidPayload(f"{what} doesn't fit its types: {error}") from None

    return read


def is_same(left: Any, right: Any) -> bool:
    """Equality of JSON values, in which `true` is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(is_same(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(is_same, left, right))
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)
