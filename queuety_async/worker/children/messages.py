"""What a worker and its child process say to each other. Each message is pickled."""

import importlib
from typing import Any, NamedTuple

from queuety_async.jobs.handler import Handler


class Ready(NamedTuple):
    """The child has imported the handler's module, and will read what it is sent at once."""


class ChildCall(NamedTuple):
    module: str
    qualified_name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    context: dict[str, Any]
    """The attributes of `current()`."""


class ContextCall(NamedTuple):
    """The handler has called a method of `current()`, which the worker carries out."""

    method: str
    arguments: tuple[Any, ...]


class ChildReturned(NamedTuple):
    value: Any


class ChildRaised(NamedTuple):
    error: BaseException
    traceback: str | None = None


def find_function(module: str, qualified_name: str) -> Any:
    """The function that a module has under this name, decorated as a handler or not, or else None."""
    found: Any = importlib.import_module(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found.function if isinstance(found, Handler) else found
