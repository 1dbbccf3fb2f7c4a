"""Make one of the app's calls for a body, and store what it returns so that it comes back the same."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import msgspec

from queuety_async.context import current
from queuety_async.durable.requests import Attempts
from queuety_async.jobs.handle import JobHandle
from queuety_async.jobs.handler import Registry
from queuety_async.values import codec
from queuety_async.workflows.handle import RunHandle

OPERATION_ATTEMPTS = Attempts(most=25)
"""What the app refuses is raised in the body at once. Only an outage or a conflict is tried again."""


class Stored(msgspec.Struct, omit_defaults=True):
    """A value that the app has returned. `kind` is the name of its class, unless it is plain JSON."""

    value: Any = None
    kind: str | None = None
    items: list["Stored"] | None = None
    created: bool = False


_read_stored = msgspec.json.Decoder(Stored).decode


@lru_cache(maxsize=256)
def takes_connection(method: Callable[..., Any]) -> bool:
    return "connection" in inspect.signature(method).parameters


async def make_once(method: Callable[..., Any], owner: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call that can join a transaction commits with its place in the record, and so happens only once."""
    if takes_connection(method):
        kwargs = kwargs | {"connection": await current().transaction()}
    return await method(owner, *args, **kwargs)


def encode(value: object) -> str:
    return codec.dump(_stored(value))


def decode(registry: Registry, result_readers: Sequence[Callable[[str], Any]], text: str) -> Any:
    """`result_readers` are those of the jobs or functions that the call dispatched, in order."""
    return _restored(_read_stored(text), registry, iter(result_readers))


def _stored(value: Any) -> Stored:
    if isinstance(value, JobHandle):
        return Stored(value.id, "JobHandle")
    if isinstance(value, RunHandle):
        return Stored(value.id, type(value).__name__, created=value.created)
    if isinstance(value, list):
        return Stored(items=[_stored(item) for item in value])
    return Stored(value, type(value).__name__ if isinstance(value, msgspec.Struct) else None)


def _restored(stored: Stored, registry: Registry, readers: Iterator[Callable[[str], Any]]) -> Any:
    if stored.items is not None:
        return [_restored(item, registry, readers) for item in stored.items]
    if stored.kind is None:
        return stored.value
    if stored.kind == "JobHandle":
        return JobHandle(registry.db, stored.value, next(readers, codec.decode))
    kind = _class_named(stored.kind)
    if issubclass(kind, RunHandle):
        return kind(registry, stored.value, created=stored.created, decode=next(readers, codec.decode))
    return msgspec.convert(stored.value, kind)


@cache
def _class_named(name: str) -> type[Any]:
    """The app returns only classes of its own, each of which is a run's handle or a struct."""
    left: list[type[Any]] = [RunHandle, msgspec.Struct]
    while (kind := left.pop()).__name__ != name or not kind.__module__.startswith("queuety_async."):
        left += kind.__subclasses__()
    return kind
