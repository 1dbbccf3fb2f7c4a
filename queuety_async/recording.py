"""Let the body of a durable function record the app's calls, so that a replay doesn't make them again."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from queuety_async.context import running

C = TypeVar("C", bound=type)


def recorded_in_bodies(cls: C) -> C:
    """In a body, each public `async def` of the class is made once, and its result is recorded."""
    for name, method in list(vars(cls).items()):
        if not name.startswith("_") and inspect.iscoroutinefunction(method):
            setattr(cls, name, _recorded(method))
    return cls


def _recorded(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    async def call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        context: Any = running.get()
        if context is not None and context._is_body:
            return await context._record(method, self, args, kwargs)
        return await method(self, *args, **kwargs)

    return call
