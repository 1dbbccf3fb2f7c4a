"""Turn users' values into JSON and back. What would not come back as it went in is refused."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import msgspec

from queuety_async.errors import InvalidPayload
from queuety_async.values.checks import LARGEST_VALUE as LARGEST_VALUE
from queuety_async.values.checks import check
from queuety_async.values.readers import NOTHING, Reader, is_pydantic

# msgspec quotes a wrong value in its error. That is cut out, since a log must hold no payload.
QUOTED_VALUE = re.compile(r"^(Invalid (?:enum )?value) .*?(?=( - at `[^`]*`)?$)", re.DOTALL)


def _encode_model(value: Any) -> msgspec.Raw:
    if is_pydantic(type(value)):
        # Fields are stored by name, since one may be written under one alias and read under another.
        return msgspec.Raw(value.model_dump_json(by_alias=False, round_trip=True))
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _without_stale_aliases(kind: Any, value: Any) -> Any:
    """Drop a field's alias where its name is there too.

    A state has both when it was dispatched with the alias, and a step then returned a newer value by name.
    """
    if not (aliases := _aliases(kind)) or not isinstance(value, dict):
        return value
    return {key: member for key, member in value.items() if aliases.get(key) not in value}


@lru_cache(maxsize=1024)
def _aliases(kind: Any) -> dict[str, str]:
    """The field's name for each key that pydantic would read in its place."""
    return {
        alias: name
        for name, field in kind.model_fields.items()
        for alias in getattr(field.validation_alias, "choices", [field.validation_alias])
        if isinstance(alias, str) and alias not in kind.model_fields
    }


def _decode_model(kind: Any, value: Any) -> Any:
    if is_pydantic(kind):
        import pydantic

        try:
            return kind.model_validate_json(
                _encode(_without_stale_aliases(kind, value)), by_alias=True, by_name=True
            )
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])
            raise ValueError("; ".join(faults)) from None
    if kind is object:
        return value
    raise TypeError(f"JSON can't be read as {getattr(kind, '__name__', kind)}")


_encode = msgspec.json.Encoder(enc_hook=_encode_model).encode
decode: Callable[[str | bytes | msgspec.Raw], Any] = msgspec.json.Decoder().decode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def dump(value: object) -> str:
    """JSON of a value that needs no checks: our own, or one that was read from JSON."""
    return _encode(value).decode()


def encode(value: object, what: str, *, restored_by: Reader = NOTHING) -> str:
    """A user's value as compact JSON, or `InvalidPayload` with the path to what JSON can't hold.

    Only where an annotation will restore them (`restored_by`, or inside a model) may there be values
    such as dates and bytes, which JSON holds as something else.
    """
    checked, _ = check(value, what, restored_by)
    return encode_checked(checked, what)


def encode_checked(value: object, what: str) -> str:
    try:
        data = _encode(value)
    except (TypeError, ValueError) as error:
        raise InvalidPayload(f"{what} can't be stored: {error}.") from error
    if len(data) > LARGEST_VALUE:
        raise InvalidPayload(f"{what} takes {len(data):,} bytes as JSON; the limit is 64 MiB.")
    return data.decode()


def reader(annotation: Any, what: str) -> Callable[[str], Any]:
    """Reads JSON as `annotation`. What doesn't fit raises `InvalidPayload`, naming the field."""
    decoder = msgspec.json.Decoder(annotation, dec_hook=_decode_model)

    def read(text: str) -> Any:
        try:
            return decoder.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            why = QUOTED_VALUE.sub(r"\1", str(error))
            raise InvalidPayload(f"{what} doesn't fit its types: {why}") from None

    return read


def encodes_back(values: Mapping[str, object], text: str) -> bool:
    """Whether each member of the JSON object `text` is written just as the value of that name would be."""
    try:
        return all(_encode(values[name]) == bytes(member) for name, member in _members(text).items())
    except (TypeError, ValueError):
        return False


def is_same(left: Any, right: Any) -> bool:
    """Equality of JSON values, in which `true` is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(is_same(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(is_same, left, right))
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)
