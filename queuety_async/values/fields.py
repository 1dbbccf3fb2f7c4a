"""Read the fields of a user's models: dataclasses, structs, attrs classes and pydantic's models."""

import copy
import dataclasses
import typing
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from queuety_async.values.readers import PYDANTIC, Reader, is_pydantic, reader_of, restores


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields that will be stored, by name, or None if `value` is not a model."""
    kind: Any = type(value)
    if is_pydantic(kind):
        stored = [name for name, field in kind.model_fields.items() if not field.exclude]
        return {name: getattr(value, name, None) for name in stored} | (value.model_extra or {})
    names = _field_names(kind)
    if names is None:
        return None
    unset = msgspec.UNSET
    return {name: field for name in names if (field := getattr(value, name, unset)) is not unset}


@lru_cache(maxsize=1024)
def _field_names(kind: Any) -> Sequence[str] | None:
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):  # msgspec leaves out the private fields of an attrs class.
        return [field.name for field in kind.__attrs_attrs__ if not field.name.startswith("_")]
    return None


@lru_cache(maxsize=1024)
def field_readers(kind: Any, is_in_pydantic: bool) -> dict[str, Reader]:
    """What will read each field back. A field such as `dict[str, Any]` gives only JSON's own types."""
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


def has_defaults_on_class(value: Any, fields: dict[str, Any]) -> bool:
    """Whether it is a dataclass with fields that msgspec would not write.

    msgspec writes only what is on the instance, but leaves defaults on the class when it reads one.
    """
    return not getattr(value, "__dict__", fields).keys() >= fields.keys() and dataclasses.is_dataclass(value)


def with_defaults(value: Any) -> Any:
    """A copy to encode in place of `value`, in which each dataclass is a dict of all its fields."""
    if isinstance(value, dict):
        return {key: with_defaults(member) for key, member in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [with_defaults(member) for member in value]
    if is_pydantic(type(value)) or (fields := fields_of(value)) is None:
        return value
    if not isinstance(value, msgspec.Struct):
        return with_defaults(fields)
    # A struct stays one, since it may have a tag, or store its fields under other names.
    struct = copy.copy(value)
    for name, field in fields.items():
        msgspec.structs.force_setattr(struct, name, with_defaults(field))
    return struct
