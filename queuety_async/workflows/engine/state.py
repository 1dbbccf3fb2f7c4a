"""A run's state: a JSON object, handled key by key without parsing its values."""

import enum
from collections.abc import Callable
from typing import Any, Final, TypeAlias

import msgspec

from queuety_async.errors import InvalidPayload
from queuety_async.values import codec

State: TypeAlias = dict[str, Any]
Patch: TypeAlias = dict[str, msgspec.Raw]

END: Final = "<end>"
"""As a step's `_next_step`, completes the run."""


class Itself(enum.Enum):
    SELF = "SELF"


SELF: Final = Itself.SELF
"""As the definition of a run's children, the run's own."""

split: Callable[[str | msgspec.Raw], Patch] = msgspec.json.Decoder(Patch).decode
split_list: Callable[[str | msgspec.Raw], list[msgspec.Raw]] = msgspec.json.Decoder(list[msgspec.Raw]).decode


def raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def encode_object(value: object, what: str, allowed: str | None = None) -> str:
    """A state, a signal or an output as JSON. Of the reserved keys it may have only `allowed`."""
    if value is None:
        return "{}"
    text = codec.encode(value, what)
    if text[0] != "{":
        raise InvalidPayload(f"{what} must be a dict, a model or None, not a {type(value).__name__}.")
    refuse_reserved(text, what, allowed)
    return text


def refuse_reserved(text: str, what: str, allowed: str | None = None) -> None:
    if text[0] == "{" and '"_' in text:
        for key in split(text):
            if key.startswith("_") and key != allowed:
                raise InvalidPayload(
                    f"{what} has the key {key!r}, but keys that start with '_' are reserved. Rename it."
                )
