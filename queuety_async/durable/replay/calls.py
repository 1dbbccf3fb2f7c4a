"""What a body can wait for: a call, or a timer."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from types import FrameType
from typing import Any, Protocol, TypeVar

from queuety_async.durable.replay.loop import BodyLoop, Callback
from queuety_async.durable.replay.record import CallId, CallKind, Failure, Result
from queuety_async.errors import InvalidPayload, InvalidTransition

T = TypeVar("T")


class Caller(Protocol):
    """What a call asks of the body that makes it."""

    loop: BodyLoop
    calls_written: int
    unawaited: dict[int, "Call[Any]"]

    def identify(self, kind: CallKind, name: str, digest: str) -> CallId: ...

    def wait_for(self, call: "Call[Any]") -> None: ...

    def give_up(self, call: "Call[Any]") -> None: ...

    def error_of(self, call: CallId, failure: Failure) -> Exception: ...

    def stops_at_misfit(self, call: "Call[Any]", result: Result, error: InvalidPayload) -> bool: ...


class Call(Coroutine[Any, Any, T]):
    """A recorded call. Like any coroutine, it is made when it is first awaited.

    `request` tells the worker how to make it, and `decode` reads its result.
    """

    __slots__ = (
        "_digest", "_file", "_line", "_number", "_steps", "body", "decode", "future", "id", "kind",
        "name", "request",
    )  # fmt: skip

    id: CallId
    future: asyncio.Future[Result]

    def __init__(
        self,
        body: Caller,
        kind: CallKind,
        name: str,
        digest: str,
        request: Any,
        decode: Callable[[str], T],
        caller: FrameType,
    ) -> None:
        self.body = body
        self.kind = kind
        self.name = name
        self.request = request
        self.decode = decode
        self._digest = digest
        self._file, self._line = caller.f_code.co_filename, caller.f_lineno
        self._steps: Generator[Any, None, T] | None = None
        self._number = body.calls_written = body.calls_written + 1
        body.unawaited[self._number] = self

    @property
    def line(self) -> str:
        return f"{self._file}, line {self._line}"

    def __hash__(self) -> int:
        """By the order of creation, so that a set of calls has a repeatable order."""
        return self._number

    def __repr__(self) -> str:
        return f"<call of {self.name!r}>"

    def __await__(self) -> Generator[Any, None, T]:
        body = self.body
        if not body.loop.is_in_callback:
            raise InvalidTransition(
                f"The call of {self.name!r} ({self.line}) can be awaited only in the body that wrote it, "
                "not in a step or in another function."
            )
        if body.unawaited.pop(self._number, None) is None:
            raise RuntimeError(f"The call of {self.name!r} ({self.line}) was awaited twice.")
        self.future = asyncio.Future(loop=body.loop)
        self.id = body.identify(self.kind, self.name, self._digest)
        body.wait_for(self)
        try:
            result = yield from self.future
        except BaseException:
            body.give_up(self)
            raise
        if result.failure is not None:
            raise body.error_of(result.call, result.failure)
        assert result.value is not None
        try:
            return self.decode(result.value)
        except InvalidPayload as error:
            if body.stops_at_misfit(self, result, error):
                yield from asyncio.Future(loop=body.loop)  # This lasts until the body leaves memory.
            raise

    def send(self, value: None, /) -> Any:
        if self._steps is None:
            self._steps = self.__await__()
        return self._steps.send(value)

    def throw(self, error: Any, /, *_: Any) -> Any:
        if self._steps is None:
            self.close()
            raise error
        return self._steps.throw(error)

    def close(self) -> None:
        self.body.unawaited.pop(self._number, None)
        if self._steps is not None:
            self._steps.close()


class BodyTimer:
    """What `call_at` returns. It is known by its length, and its firing is recorded as its result."""

    __slots__ = ("callback", "due", "id", "loop_time", "timers")

    def __init__(
        self, timers: dict[CallId, "BodyTimer"], id: CallId, loop_time: float, due: float, callback: Callback
    ) -> None:
        self.timers = timers
        """Those of its body that are set."""
        self.id = id
        self.loop_time = loop_time
        """The time that the body asked for."""
        self.due = due
        """When it is to fire. That is another time only after a retry, a fork or a change of code."""
        self.callback = callback

    def when(self) -> float:
        return self.loop_time

    def cancel(self) -> None:
        self.callback.cancel()
        self.timers.pop(self.id, None)

    def cancelled(self) -> bool:
        return self.callback.cancelled()
