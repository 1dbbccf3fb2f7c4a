"""What `@app.guard` makes of a function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.handler import Registry
from queuety_async.jobs.signature import Signature
from queuety_async.machines.state import Event
from queuety_async.values import codec
from queuety_async.values.text import checked_name

S = TypeVar("S")


class Guard(Generic[S]):
    """A named, pure and synchronous test of `(state, event)`. Calling it still runs the plain function."""

    def __init__(self, registry: Registry, function: Callable[[S, Event], bool], name: str | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.name = checked_name(name or getattr(function, "__name__", None), "a guard's name")
        self._function = function
        self._signature = Signature(function, self.name)
        if inspect.iscoroutinefunction(function) or len(self._signature.inspected.parameters) != 2:
            raise InvalidDefinition(f"The guard {self.name!r} must be a plain def that takes (state, event).")
        if self.name in registry.guards:
            raise InvalidDefinition(f"Two guards are named {self.name!r}. Give one of them name=.")
        registry.guards[self.name] = self._passes

    def __call__(self, state: S, event: Event) -> bool:
        return self._function(state, event)

    @functools.cached_property
    def _read_state(self) -> Callable[[str], Any]:
        first = next(iter(self._signature.inspected.parameters))
        return self._signature.reader(
            self._signature.hints.get(first, Any), f"The state given to {self.name!r}"
        )

    def _passes(self, state: str, name: str, payload: str) -> bool:
        return bool(self._function(self._read_state(state), Event(name, codec.decode(payload))))
