"""Options that are filled from a job's arguments, or from a step's state and item."""

from collections.abc import Mapping
from functools import lru_cache
from string import Formatter
from typing import Any

from queuety_async.errors import InvalidDefinition, InvalidPayload
from queuety_async.values.text import brief

Path = tuple[str, ...]


@lru_cache(maxsize=1024)
def parse(template: str) -> tuple[str | Path, ...]:
    """Its literal texts and its `{dotted.paths}`, in order."""
    parts: list[str | Path] = []
    try:
        for text, field, spec, conversion in Formatter().parse(template):
            parts += [text] if text else []
            if field is not None:
                path = tuple(name.strip() for name in field.split("."))
                if spec or conversion or not all(path) or "[" in field:
                    raise ValueError("a field is a name, or names joined by dots")
                parts.append(path)
    except ValueError as error:
        raise InvalidDefinition(
            f"The template {template!r} is malformed: {error}. Write a literal brace twice."
        ) from None
    return tuple(parts)


def roots(template: object) -> set[str]:
    """The names that an option reads."""
    return (
        {part[0] for part in parse(template) if isinstance(part, tuple)}
        if isinstance(template, str)
        else set()
    )


def fill_text(template: str, values: Mapping[str, Any]) -> str:
    texts = []
    for part in parse(template):
        if isinstance(part, str):
            texts.append(part)
            continue
        value = _follow(part, values, template)
        if isinstance(value, bool) or not isinstance(value, (str, int)):
            raise InvalidPayload(
                f"The template {template!r} needs a string or an integer, not {brief(value)}."
            )
        texts.append(str(value))
    return "".join(texts)


def fill_units(template: str, values: Mapping[str, Any], minimum: int) -> int:
    [path] = parse(template)
    assert isinstance(path, tuple)
    value = _follow(path, values, template)
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value < 2**63:
        raise InvalidPayload(
            f"The template {template!r} needs a 64-bit whole number of at least {minimum}, "
            f"not {brief(value)}."
        )
    return value


def _follow(path: Path, values: Mapping[str, Any], template: str) -> Any:
    value: Any = values
    for depth, name in enumerate(path, 1):
        if not isinstance(value, (dict, Mapping)) or name not in value:
            raise InvalidPayload(
                f"The template {template!r} can't be filled: there is no {'.'.join(path[:depth])!r}."
            )
        value = value[name]
    return value
