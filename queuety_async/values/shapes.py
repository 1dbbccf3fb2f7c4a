"""Find the fields in a JSON value that an annotation would drop in silence.

A shape is plain data, so one version of an app can tell what another version would read.
"""

from typing import Any

import msgspec
from msgspec import inspect

from queuety_async.values.readers import is_pydantic

MODELS = (inspect.StructType, inspect.DataclassType, inspect.TypedDictType)
ANYTHING = -1
"""In place of a part's number: a type that keeps whatever it is given."""


class Part(msgspec.Struct, omit_defaults=True):
    """A model, a mapping, a list or a union. It names other parts by number, since a type can recur."""

    fields: dict[str, int] | None = None
    other_keys: int | None = None
    """What reads an object's other members. `None` if they are dropped."""
    tag: tuple[str, str | int] | None = None
    """The field and the value by which a union picks this struct."""
    items: list[int] | None = None
    """By position. The last one reads all further items too."""
    choices: list[int] | None = None


Shape = list[Part]
"""The first part is the whole. It is empty if the annotation drops nothing."""


def shape_of(annotation: Any) -> Shape:
    builder = _Builder()
    builder.add_annotation(annotation)
    drops = any(part.fields is not None and part.other_keys is None for part in builder.parts)
    return builder.parts if drops else []


def dropped_fields(shape: Shape, value: Any) -> set[str]:
    """Their paths, such as `.lines[].discount`."""
    dropped = set()
    unread = [(0, value, "")] if shape else []
    while unread:
        number, value, path = unread.pop()
        if number == ANYTHING or not isinstance(value, dict | list):
            continue
        part = shape[number]
        if part.choices is not None:
            unread += [(each, value, path) for each in part.choices if _is_picked(shape, each, value)]
        elif isinstance(value, list):
            if items := part.items:
                unread += [(items[min(n, len(items) - 1)], each, f"{path}[]") for n, each in enumerate(value)]
        elif part.fields is not None:
            for key, member in value.items():
                if key in part.fields:
                    unread.append((part.fields[key], member, f"{path}.{key}"))
                elif part.other_keys is not None:
                    unread.append((part.other_keys, member, f"{path}[]"))
                else:
                    dropped.add(f"{path}.{key}")
    return dropped


def _is_picked(shape: Shape, number: int, value: Any) -> bool:
    tag = None if number == ANYTHING else shape[number].tag
    return tag is None or (isinstance(value, dict) and value.get(tag[0]) == tag[1])


class _Builder:
    def __init__(self) -> None:
        self.parts: Shape = []
        self._models: dict[object, int] = {}

    def add_annotation(self, annotation: Any) -> int:
        try:
            kind = inspect.type_info(annotation)
        except Exception:  # Only pydantic can read it, or nothing can, which is reported where it is used.
            return ANYTHING
        return self._add(kind)

    def _add(self, kind: inspect.Type) -> int:
        if isinstance(kind, inspect.Metadata):
            return self._add(kind.type)
        model = getattr(kind, "cls", None)
        if model in self._models:
            return self._models[model]
        number, part = len(self.parts), Part()
        self.parts.append(part)
        if model is not None:
            self._models[model] = number
        match kind:
            case inspect.StructType(array_like=True) | inspect.NamedTupleType():
                tag = [ANYTHING] if getattr(kind, "tag_field", None) else []
                part.items = [*tag, *(self._add(field.type) for field in kind.fields), ANYTHING]
            case _ if isinstance(kind, MODELS):
                part.fields = {field.encode_name: self._add(field.type) for field in kind.fields}
                if isinstance(kind, inspect.StructType) and kind.tag_field and kind.tag is not None:
                    part.tag, part.fields[kind.tag_field] = (kind.tag_field, kind.tag), ANYTHING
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
        for name, field in model.model_fields.items():
            is_converted = converted & {name, "*"} or any(hasattr(each, "func") for each in field.metadata)
            number = ANYTHING if is_converted else self.add_annotation(field.annotation)
            part.fields[name] = number
            for alias in getattr(field.validation_alias, "choices", [field.validation_alias]):
                if isinstance(alias, str):
                    part.fields[alias] = number
                elif alias is not None:
                    part.fields[alias.path[0]] = ANYTHING
