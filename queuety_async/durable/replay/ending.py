"""How a body ends."""

from collections.abc import Iterator

import msgspec

from queuety_async.durable.replay.record import CallId


class StartOver(BaseException):
    """Raised by `start_over`. It is no `Exception`, so that `except Exception` lets it pass."""

    def __init__(self, arguments: str) -> None:
        super().__init__()
        self.arguments = arguments


class Returned(msgspec.Struct, gc=False):
    value: str


class StartedOver(msgspec.Struct, gc=False):
    arguments: str


class Raised(msgspec.Struct):
    error: BaseException
    again: list[CallId] | None
    """The calls that a retry makes again, or `None` if the run must not be retried."""


Ending = Returned | StartedOver | Raised


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and every other that it holds or was raised for."""
    seen: set[int] = set()
    left: list[BaseException | None] = [error]
    while left:
        if (each := left.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            left += [each.__cause__, each.__context__]
            if isinstance(each, BaseExceptionGroup):
                left += each.exceptions


def start_over_in(error: BaseException) -> StartOver | None:
    """A task group wraps it like any other exception."""
    if isinstance(error, BaseExceptionGroup):
        found = [start_over_in(each) for each in error.exceptions]
        return found[0] if all(found) else None
    return error if isinstance(error, StartOver) else None
