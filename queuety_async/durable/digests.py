"""The hash by which a replay knows that a call has the arguments that it had before."""

from hashlib import blake2b
from typing import Any

import msgspec

from queuety_async.jobs.dispatch import JobCall
from queuety_async.jobs.handler import Handler
from queuety_async.values.readers import is_pydantic
from queuety_async.workflows.storage.dispatch import RunCall


def _plain(value: Any) -> Any:
    """What stands for a value that JSON has no form for."""
    if is_pydantic(type(value)):
        return dict(value)
    if isinstance(value, JobCall):
        return [value.spec.handler, _of_json(value.payload)]
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    return getattr(value, "id", None)


# The members of a set of strings come in another order in every process, so they are sorted.
_encode_sorted = msgspec.json.Encoder(enc_hook=_plain, order="deterministic").encode
_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def digest(arguments: object) -> str:
    try:
        data = _encode_sorted(arguments)
    except TypeError:  # Not every kind of key or member can be sorted.
        data = _encode(arguments)
    return blake2b(data, digest_size=12).hexdigest()


def by_name(handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """So that it makes no difference whether an argument is passed by position or by name."""
    return dict(zip(handler.signature.named, args), **kwargs)  # noqa: B905 - zip is slower with a keyword.


def digestible(argument: object) -> object:
    """A run's call holds its whole definition, of which only the name says which call it is."""
    if isinstance(argument, RunCall):
        return [argument.bundle.definition.name, _of_json(argument.payload), argument.key]
    return [digestible(each) for each in argument] if isinstance(argument, list) else argument


def _of_json(payload: str) -> Any:
    return msgspec.json.decode(payload)
