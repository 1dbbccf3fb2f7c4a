"""Find the fields in a JSON value that an annotation would drop in silence.

A shape is plain data, so one version of an app can tell what another version would read.
"""

import dataclasses
import enum
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import inspect

from queuety_async.values.digest import digest_of
from queuety_async.values.readers import UNIONS, is_pydantic

MODELS = (inspect.StructType, inspect.DataclassType, inspect.TypedDictType)
ANYTHING = -1
"""In place of a part's number: a type that keeps whatever it is given."""


class Part(msgspec.Struct, omit_defaults=True):
    """A model, a mapping, a list or a union. It names other parts by number, since a type can recur."""

    fields: dict[str, int] | None = None
    other_keys: int | None = None
    """What reads an object's other members. `None` if they are dropped."""
    required: list[str] = []
    literals: dict[str, list[str | int]] = {}
    """The fields that take only certain values. With `required`, they tell apart the models of a union."""
    defaults: dict[str, str] = {}
    """A digest of each field's default, where that is a constant or an empty collection."""
    items: list[int] | None = None
    """By position. The last one reads all further items too."""
    choices: list[int] | None = None

    @property
    def drops_fields(self) -> bool:
        return self.fields is not None and self.other_keys is None

    @property
    def members(self) -> list[int | None]:
        return [*(self.fields or {}).values(), self.other_keys, *(self.items or ()), *(self.choices or ())]


Shape = list[Part]
"""The first part is the whole. It is empty if the annotation drops nothing."""


def shape_of(annotation: Any) -> Shape:
    builder = _Builder()
    builder.add_annotation(annotation)
    return builder.parts if any(part.drops_fields for part in builder.parts) else []


def drops_nested_fields(shape: Shape) -> bool:
    """Whether it may drop more than the outermost keys. A model that holds itself is nested too."""
    return any(part.drops_fields for part in shape[1:]) or any(0 in part.members for part in shape)


def dropped_fields(shape: Shape, value: Any) -> set[str]:
    """Their paths, such as `.lines[].discount`."""
    return {f"{path}.{key}" for path, key, _, models in _fields_in(shape, value) if not models}


def fields_at_default(shape: Shape, value: Any) -> set[str]:
    """The paths of the fields that hold their default, in every item that has them."""
    is_default: dict[str, bool] = {}
    for outer, key, member, models in _fields_in(shape, value):
        if is_default.get(path := f"{outer}.{key}", True):
            is_default[path] = bool(models) and all(
                key in model.defaults and model.defaults[key] == digest_of(member) for model in models
            )
    return {path for path in is_default if is_default[path]}


def _fields_in(shape: Shape, value: Any) -> Iterator[tuple[str, str, Any, list[Part]]]:
    """For each field: the path of its object, its key, its value, and the models that read it."""
    unread = [([0], value, "")] if shape else []
    while unread:
        numbers, value, path = unread.pop()
        if isinstance(value, list):
            lists = [part.items for part in _alternatives(shape, numbers) if part.items]
            for n, item in enumerate(value if lists else ()):
                if isinstance(item, dict | list):
                    unread.append(([items[min(n, len(items) - 1)] for items in lists], item, f"{path}[]"))
        elif isinstance(value, dict) and (models := _best_fits(_alternatives(shape, numbers), value)):
            for key, member in value.items():
                if owners := [model for model in models if model.fields and key in model.fields]:
                    yield path, key, member, owners
                    if isinstance(member, dict | list):
                        unread.append(
                            ([each.fields[key] for each in owners if each.fields], member, f"{path}.{key}")
                        )
                elif readers := [model.other_keys for model in models if model.other_keys is not None]:
                    unread.append((readers, member, f"{path}[]"))
                else:
                    yield path, key, member, []


def is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith((f"{outer}.", f"{outer}["))


def _alternatives(shape: Shape, numbers: Iterable[int]) -> list[Part]:
    """These parts, with each union replaced by its choices."""
    parts, seen, unseen = [], {ANYTHING}, list(numbers)
    while unseen:
        if (number := unseen.pop()) not in seen:
            seen.add(number)
            if (part := shape[number]).choices is None:
                parts.append(part)
            else:
                unseen += part.choices
    return parts


def _best_fits(parts: list[Part], value: dict[str, Any]) -> list[Part]:
    """Like pydantic, this picks the model that accepts the object and reads the most of its members."""

    def rank(model: Part) -> tuple[bool, int]:
        has_literals = all(value[name] in model.literals[name] for name in model.literals if name in value)
        accepts = has_literals and all(name in value for name in model.required)
        return accepts, len(value.keys() & (model.fields or ()))

    models = [part for part in parts if part.fields is not None]
    if len(models) < 2:
        return models
    best = max(map(rank, models))
    return [model for model in models if rank(model) == best]


def _literals(choices: Mapping[str, Iterable[Any]]) -> dict[str, list[str | int]]:
    """Each field's allowed values as they are stored, where those are all strings and integers."""
    stored = {
        name: [each.value if isinstance(each, enum.Enum) else each for each in values]
        for name, values in choices.items()
    }
    return {name: values for name, values in stored.items() if values and {*map(type, values)} <= {str, int}}


def _defaults(fields: Mapping[str, Any]) -> dict[str, str]:
    """The fields are those of msgspec, pydantic or a dataclass. A factory of the user's is never called."""
    digests = {}
    for name, field in fields.items():
        default = field.default_factory() if field.default_factory in (list, dict, set) else field.default
        with suppress(TypeError, ValueError):  # It has no default, or none that JSON can hold.
            digests[name] = digest_of(msgspec.to_builtins(default, order="sorted"))
    return digests


def _literal_values(annotation: Any) -> tuple[Any, ...]:
    return typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()


def _converts(metadata: Iterable[object]) -> bool:
    """Whether one of pydantic's validators gets the value before its type does."""
    return any(hasattr(each, "func") and type(each).__name__ != "AfterValidator" for each in metadata)


class _Builder:
    def __init__(self) -> None:
        self.parts: Shape = []
        self._models: dict[object, int] = {}

    def add_annotation(self, annotation: Any) -> int:
        try:
            kind = inspect.type_info(annotation)
        except Exception:
            with suppress(Exception):
                return self._add_for_pydantic(annotation)
            return ANYTHING  # Nothing can read it, which is reported where it is used.
        return self._add(kind)

    def _new_part(self, model: object = None) -> tuple[int, Part]:
        if model is not None:
            self._models[model] = len(self.parts)
        self.parts.append(Part())
        return len(self.parts) - 1, self.parts[-1]

    def _add_for_pydantic(self, annotation: Any) -> int:
        """An annotation that msgspec refuses, mostly because it holds a union of several models."""
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Annotated:
            return ANYTHING if _converts(arguments[1:]) else self.add_annotation(arguments[0])
        if origin is None and annotation in self._models:
            return self._models[annotation]
        number, part = self._new_part(annotation if origin is None else None)
        if origin in UNIONS:
            part.choices = [self.add_annotation(each) for each in arguments]
        elif isinstance(origin, type) and issubclass(origin, Mapping) and arguments:
            part.fields, part.other_keys = {}, self.add_annotation(arguments[-1])
        elif isinstance(origin, type) and issubclass(origin, Collection):
            part.items = [self.add_annotation(each) for each in arguments if each is not Ellipsis]
        elif origin is None and hasattr(annotation, "__value__"):  # It was made by a `type` statement.
            part.choices = [self.add_annotation(annotation.__value__)]
        elif dataclasses.is_dataclass(annotation) or hasattr(annotation, "__required_keys__"):
            hints = typing.get_type_hints(annotation)
            part.fields = {name: self.add_annotation(hint) for name, hint in hints.items()}
            part.literals = _literals({name: _literal_values(hint) for name, hint in hints.items()})
            if dataclasses.is_dataclass(annotation):
                part.defaults = _defaults({field.name: field for field in dataclasses.fields(annotation)})
        return number

    def _add(self, kind: inspect.Type) -> int:
        if isinstance(kind, inspect.Metadata):
            return self._add(kind.type)
        model = getattr(kind, "cls", None)
        if model in self._models:
            return self._models[model]
        number, part = self._new_part(model)
        match kind:
            case inspect.StructType(array_like=True) | inspect.NamedTupleType():
                tag = [ANYTHING] if getattr(kind, "tag_field", None) else []
                part.items = [*tag, *(self._add(field.type) for field in kind.fields), ANYTHING]
            case _ if isinstance(kind, MODELS):
                part.fields = {field.encode_name: self._add(field.type) for field in kind.fields}
                part.required = [field.encode_name for field in kind.fields if field.required]
                part.defaults = _defaults({field.encode_name: field for field in kind.fields})
                part.literals = _literals(
                    {field.encode_name: getattr(field.type, "values", ()) for field in kind.fields}
                )
                if isinstance(kind, inspect.StructType) and kind.tag_field and kind.tag is not None:
                    part.literals[kind.tag_field], part.fields[kind.tag_field] = [kind.tag], ANYTHING
            case inspect.CustomType() if is_pydantic(model):
                self._fill_from_pydantic(part, model)
            case inspect.DictType():
                part.fields, part.other_keys = {}, self._add(kind.value_type)
            case inspect.CollectionType():
                part.items = [self._add(kind.item_type)]
            case inspect.TupleType():
                part.items = [self._add(each) for each in kind.item_types]
            case inspect.UnionType():
                part.choices = [self._add(each) for each in kind.types]
        return number

    def _fill_from_pydantic(self, part: Part, model: Any) -> None:
        """What a validator sees first, it may read under any name, so nothing there counts as dropped."""
        decorators = model.__pydantic_decorators__
        if any(each.info.mode != "after" for each in decorators.model_validators.values()):
            return
        converters = [each.info for each in decorators.field_validators.values() if each.info.mode != "after"]
        converted = {name for each in converters for name in each.fields}
        if getattr(model, "__pydantic_root_model__", False):
            part.choices = [] if converted else [self.add_annotation(model.model_fields["root"].annotation)]
            return
        part.fields = {}
        part.other_keys = ANYTHING if model.model_config.get("extra") == "allow" else None
        part.defaults = _defaults(model.model_fields)
        part.literals = _literals(
            {name: _literal_values(field.annotation) for name, field in model.model_fields.items()}
        )
        for name, field in model.model_fields.items():
            if field.is_required() and field.validation_alias is None:
                part.required.append(name)
            is_converted = converted & {name, "*"} or _converts(field.metadata)
            number = ANYTHING if is_converted else self.add_annotation(field.annotation)
            part.fields[name] = number
            for alias in getattr(field.validation_alias, "choices", [field.validation_alias]):
                if isinstance(alias, str):
                    part.fields[alias] = number
                elif alias is not None:
                    part.fields[alias.path[0]] = ANYTHING
