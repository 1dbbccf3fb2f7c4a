"""What one version of a handler takes, so that a process without its code can check a payload."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from queuety_async.values.digest import digest_of
from queuety_async.values.readers import is_pydantic
from queuety_async.values.shapes import Shape, dropped_fields, fields_at_default, shape_of

JSON_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class ParameterType(msgspec.Struct, frozen=True):
    digest: str
    """Of the whole type, with all that is nested in it."""
    kinds: list[str] | None
    """The kinds of JSON value that it can be read from, or `None` if it may be any."""
    is_required: bool
    shape: Shape = []

    def takes_kind_of(self, value: object) -> bool:
        kind = JSON_KINDS[type(value)]
        return self.kinds is None or kind in self.kinds or (kind == "integer" and "number" in self.kinds)


class Interface(msgspec.Struct, frozen=True):
    parameters: dict[str, ParameterType]
    takes_any_name: bool

    @property
    def digest(self) -> str:
        return digest_of(self)

    def dropped_fields(self, arguments: Mapping[str, Any]) -> set[str]:
        """The paths of the fields inside these arguments that this version would not read."""
        return self._paths(dropped_fields, arguments)

    def fields_at_default(self, arguments: Mapping[str, Any]) -> set[str]:
        """The paths of those that this version would fill in with the same values, if they were left out."""
        return self._paths(fields_at_default, arguments)

    def _paths(self, find: Callable[[Shape, Any], set[str]], arguments: Mapping[str, Any]) -> set[str]:
        return {
            name + path
            for name, parameter in self.parameters.items()
            for path in find(parameter.shape, arguments.get(name))
        }

    def find_fault(self, arguments: Mapping[str, Any]) -> str | None:
        """Why these arguments can't fit. It checks only their names and their outermost kinds of value."""
        for name, value in arguments.items():
            parameter = self.parameters.get(name)
            if parameter is None and not self.takes_any_name:
                return f"it has no parameter {name!r}, only: {', '.join(self.parameters) or 'none'}"
            if parameter is not None and not parameter.takes_kind_of(value):
                expected = " or ".join(parameter.kinds or ())
                return f"{name!r} must be of type {expected}, not {JSON_KINDS[type(value)]}"
        for name, parameter in self.parameters.items():
            if parameter.is_required and name not in arguments:
                return f"{name!r} is missing"
        return None


def parameter_type(annotation: Any, *, is_required: bool) -> ParameterType:
    try:
        schema = msgspec.json.schema(annotation, schema_hook=_schema_of_other)
    except Exception:  # No worker can read such a type either, and that is reported where it is used.
        schema = {}
    return ParameterType(
        digest_of(schema), _kinds(schema, schema.get("$defs", {})), is_required, shape_of(annotation)
    )


def _schema_of_other(kind: Any) -> dict[str, Any]:
    """A pydantic model may convert from any kind of value, so its own schema only goes into the digest."""
    return {"model": kind.model_json_schema()} if is_pydantic(kind) else {"model": None}


def _kinds(schema: dict[str, Any], definitions: dict[str, Any]) -> list[str] | None:
    if "$ref" in schema:
        return _kinds(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        choices = [_kinds(choice, definitions) for choice in schema["anyOf"]]
        return None if None in choices else sorted({kind for kinds in choices for kind in kinds or ()})
    if "enum" in schema:
        return sorted({JSON_KINDS[type(choice)] for choice in schema["enum"]})
    # A decimal is written as a string, but is read from a number too.
    return [schema["type"]] if "type" in schema and schema.get("format") != "decimal" else None
