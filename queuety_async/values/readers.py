"""Tell from an annotation which types beyond JSON's own it brings back."""

import enum
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

JSON_TYPES = {Any, object, str, int, float, bool, list, dict, tuple, type(None), Mapping, Sequence}
CONTAINERS = {list, tuple, set, frozenset, dict, Mapping, Sequence}
UNIONS = {typing.Union, types.UnionType}

# A reader says what will decode a value: plain JSON, msgspec with an annotation, or pydantic.
# Only the last two can restore types that JSON lacks, such as dates.
NOTHING: Final = 0
ANNOTATION: Final = 1
PYDANTIC: Final = 2


class Members(NamedTuple):
    """An annotation of a container that restores only some members, such as `tuple[date, Any]`."""

    each: "Reader"
    by_position: "tuple[Reader, ...]" = ()


Reader: TypeAlias = int | Members


def is_pydantic(kind: object) -> bool:
    return hasattr(kind, "model_validate_json")


def restores(annotation: Any) -> bool:
    """Whether an annotation names some type that JSON lacks, and so brings such values back."""
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Annotated:
        return restores(arguments[0])
    if origin is typing.Literal:
        return any(isinstance(choice, enum.Enum) for choice in arguments)
    if origin is not Ellipsis and origin not in JSON_TYPES and origin not in UNIONS:
        return True
    return any(map(restores, arguments))


def reader_of(annotation: Any) -> Reader:
    if not restores(annotation):
        return NOTHING
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    kinds = [kind for kind in arguments if kind is not Ellipsis and kind is not type(None)]
    if origin is typing.Annotated or (origin in UNIONS and len(kinds) == 1):
        return reader_of(kinds[0])
    if origin is tuple and Ellipsis not in arguments:
        return Members(NOTHING, tuple(map(reader_of, arguments)))
    if (
        kinds
        and origin in CONTAINERS
        and (each := reader_of(arguments[-1] if len(kinds) > 1 else kinds[0])) != ANNOTATION
    ):
        return Members(each)
    return ANNOTATION
