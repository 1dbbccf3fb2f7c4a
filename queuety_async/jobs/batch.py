"""What `@app.batch` makes of a function."""

import inspect
import sys
import typing
from collections.abc import Callable, Coroutine, Sequence
from functools import cached_property, reduce
from operator import or_
from types import UnionType
from typing import Any, Generic, Protocol, Required, TypeVar, Union, overload

from queuety_async.context import running
from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.handler import HandlerOptions
from queuety_async.jobs.job import Job
from queuety_async.jobs.keys import Debounce
from queuety_async.jobs.options import BatchSettings, Options
from queuety_async.jobs.signature import Signature
from queuety_async.values.units import Duration, seconds, whole

Item = TypeVar("Item")
R = TypeVar("R")
Returned = TypeVar("Returned")

LARGEST_BATCH = 10_000


class BatchOptions(HandlerOptions, total=False):
    size: Required[int]
    wait: Duration
    debounce: Debounce


class ItemSignature(Signature):
    """The signature of one item, for a function that takes a list of them and returns a list of results."""

    @cached_property
    def hints(self) -> dict[str, Any]:
        hints = super().hints
        return {name: self._element(hint, name) for name, hint in hints.items()}

    def _element(self, hint: Any, name: str) -> Any:
        if hint in (Any, list, Sequence) or (name == "return" and hint is type(None)):
            return hint if hint is type(None) else Any
        if typing.get_origin(hint) not in (list, Sequence):
            what = "return" if name == "return" else f"take {name} as"
            raise InvalidDefinition(f"The batch handler {self._name!r} must {what} a list, not {hint}.")
        [element] = typing.get_args(hint) or [Any]
        if name != "return":
            return element
        choices = typing.get_args(element) if typing.get_origin(element) in (Union, UnionType) else [element]
        results = [
            each for each in choices if not (inspect.isclass(each) and issubclass(each, BaseException))
        ]
        return reduce(or_, results) if results else Any


class BatchJob(Job[[Item], R, Returned], Generic[Item, R, Returned]):
    """A handler that gets many jobs in one call. Each item is dispatched as a job of its own."""

    takes = BatchOptions

    def _declare(self, options: dict[str, Any]) -> None:
        owner = f"the batch handler {self.name!r}"
        settings = BatchSettings(
            whole(options.pop("size", None), f"size of {owner}", maximum=LARGEST_BATCH),
            seconds(options.pop("wait", 0), f"wait of {owner}", allow_zero=True),
        )
        if len(self.signature.named) != 1 or self.signature.takes_any_name:
            raise InvalidDefinition(
                f"The batch handler {self.name!r} must take one parameter, the list of items."
            )
        super()._declare(options)
        self.signature = ItemSignature(self.function, self.name)
        self.declared = Options(batch=settings).over(self.declared)

    @overload  # type: ignore[override]
    def __call__(self, items: list[Item], /) -> Returned: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, item: Item, /) -> Coroutine[Any, Any, R]: ...
    def __call__(self, given: Any, /) -> Any:
        """In a durable function, this runs one item as a job. Elsewhere it calls the function with a list."""
        context: Any = running.get()
        if context is not None and context._is_durable:
            return context._call_job(self, (given,), {}, sys._getframe(1))
        return self.function(given)


class BatchDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[list[Item]], Coroutine[Any, Any, None]], /
    ) -> BatchJob[Item, None, Coroutine[Any, Any, None]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Item]], Coroutine[Any, Any, Sequence[R | Exception]]], /
    ) -> BatchJob[Item, R, Coroutine[Any, Any, Sequence[R | Exception]]]: ...
    @overload
    def __call__(self, function: Callable[[list[Item]], None], /) -> BatchJob[Item, None, None]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Item]], Sequence[R | Exception]], /
    ) -> BatchJob[Item, R, Sequence[R | Exception]]: ...
