"""The event loop that one body runs on. It has a queue of ready callbacks, and nothing else.

So a body's tasks interleave in the same way every time, and an empty queue says exactly when the body
can do no more until it is told something.
"""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from operator import itemgetter
from types import CoroutineType, FrameType
from typing import Any, NoReturn, TypeVarTuple

import msgspec

from queuety_async.durable.replay.mistakes import USE_A_STEP, refusal

log = logging.getLogger("queuety")

Ts = TypeVarTuple("Ts")

MOST_ROUNDS = 200_000
"""How often a body may go round its loop with no call or timer between, as `sleep(0)` does."""
_HAS_ONE_TASK_A_THREAD = sys.version_info >= (3, 14)
"""Whether a thread may have only one current task, whatever its loop."""
_ANYIO_THREAD = "run_sync_in_worker_thread"
_WATCHED_MAKERS = frozenset({"submit", _ANYIO_THREAD, "__init__"})
_Gathering: Any = vars(asyncio.tasks)["_GatheringFuture"]
_AS_COMPLETED = asyncio.as_completed.__code__


_running: list["BodyLoop | None"] = [None]


def running_function() -> str | None:
    """The name of the function whose body is running. Another thread asks this of a blocked worker."""
    return None if (loop := _running[0]) is None else loop.name


class Spinning(Exception):
    """The body's loop never becomes idle."""


class Callback(msgspec.Struct, eq=False):
    """What `call_soon` returns."""

    function: Callable[..., object] | None
    arguments: tuple[Any, ...]
    context: Context

    def cancel(self) -> None:
        self.function = None

    def cancelled(self) -> bool:
        return self.function is None


class OrderedTask(asyncio.Task[Any]):
    """It hashes by the order of creation, so that the sets which `wait` returns have a repeatable order."""

    def __init__(self, number: int, coroutine: Any, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


class OrderedFuture(asyncio.Future[Any]):
    """The same for a future, such as the one that `shield` returns."""

    _number: int

    def __hash__(self) -> int:
        return self._number


class OrderedGathering(_Gathering):  # type: ignore[misc]
    """The same for what `gather` returns."""

    __hash__ = OrderedFuture.__hash__


class InlineInBodies(ThreadPoolExecutor):
    """For a library that sends pure functions to threads. A body's loop calls them instead."""


def _refused(what: str) -> Any:
    def method(*_: Any, **__: Any) -> NoReturn:
        raise refusal(f"{what} in its body, since a replay would do it again", USE_A_STEP)

    return method


class BodyLoop(asyncio.AbstractEventLoop):
    """`set_timer(when, callback)` returns the handle of a durable timer."""

    def __init__(self, clock: float, set_timer: Callable[[float, Callback], Any]) -> None:
        self.name = ""
        self.clock = clock
        """When the body was last told something. Time stands still while the body runs."""
        self.tasks: dict[asyncio.Task[Any], None] = {}
        """The unfinished tasks that the body has made, oldest first."""
        self.is_quiet = False
        self.is_in_callback = False
        self.ready: deque[Callback] = deque()
        self.set_timer = set_timer
        self._tasks_made = self._futures_made = 0
        self.last_failed: asyncio.Task[Any] | None = None
        self._given_order: dict[object, int] = {}
        self._unordered: list[tuple[int, Callback]] = []

    def run_until_idle(self) -> None:
        """Run callbacks until none is left. This can be called from a task of the real loop."""
        real_loop = asyncio._get_running_loop()
        real_task = asyncio.current_task(real_loop) if _HAS_ONE_TASK_A_THREAD and real_loop else None
        if real_task is not None:
            asyncio._leave_task(real_loop, real_task)  # type: ignore[arg-type]
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(None, self._close_generator)
        asyncio._set_running_loop(self)
        _running[0], self.is_in_callback = self, True
        try:
            ready = self.ready
            for _ in range(MOST_ROUNDS):
                if not ready:
                    return
                for _ in range(len(ready)):
                    callback = ready.popleft()
                    if callback.function is not None:
                        callback.context.run(callback.function, *callback.arguments)
                    if self._unordered:
                        self._restore_order()
            raise Spinning
        finally:
            _running[0], self.is_in_callback = None, False
            asyncio._set_running_loop(real_loop)
            sys.set_asyncgen_hooks(*hooks)
            if real_task is not None:
                asyncio._enter_task(real_loop, real_task)  # type: ignore[arg-type]

    def time(self) -> float:
        return self.clock

    def call_soon(self, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None) -> Any:
        handle = Callback(callback, args, copy_context() if context is None else context)
        self.ready.append(handle)
        return handle

    def call_later(
        self, delay: float, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> Any:
        return self.call_at(self.clock + delay, callback, *args, context=context)

    def call_at(
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> Any:
        return self.set_timer(when, Callback(callback, args, copy_context() if context is None else context))

    def create_future(self) -> asyncio.Future[Any]:
        future = OrderedFuture(loop=self)
        future._number = self._futures_made = self._futures_made + 1
        return future

    def create_task(self, coro: Any, *, name: str | None = None, context: Any = None, **_: Any) -> Any:
        place = self._place_in_as_completed(coro) if type(coro) is CoroutineType else None
        self._tasks_made += 1
        task = OrderedTask(self._tasks_made, coro, loop=self, name=name, context=context)
        if place is not None:
            self._unordered.append((place, self.ready.pop()))
        self.tasks[task] = None
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self.tasks[task]
        if task._log_traceback:
            self.last_failed = task

    def unseen_error(self) -> BaseException | None:
        """The error of the task that failed last, unless something has asked that task for its outcome."""
        task = self.last_failed
        return task.exception() if task is not None and task._log_traceback else None

    def fail(self, error: Exception) -> None:
        """As a callback, this ends the body with `error`, and no `except` of the body's sees that."""
        if not self.is_quiet:
            raise error

    def _place_in_as_completed(self, coroutine: Any) -> int | None:
        """`as_completed` starts coroutines in the order of a set, which is that of their addresses.

        A replay needs the same order every time, so they are started in the order in which they were
        given. Only the frame of `as_completed` still knows that.
        """
        if not self._given_order:
            frame: FrameType | None = sys._getframe(2)
            for _ in range(4):
                if frame is None or frame.f_code is _AS_COMPLETED:
                    break
                frame = frame.f_back
            if frame is None or frame.f_code is not _AS_COMPLETED:
                return None
            given = frame.f_locals["fs"]
            if not isinstance(given, list | tuple):
                coroutine.close()
                raise refusal(
                    f"give as_completed a {type(given).__name__} of coroutines, "
                    "since a replay would start them in another order",
                    "Give it a list.",
                )
            self._given_order = {each: place for place, each in enumerate(given)}
        return self._given_order.get(coroutine)

    def _restore_order(self) -> None:
        self.ready.extend(callback for _, callback in sorted(self._unordered, key=itemgetter(0)))
        self._given_order, self._unordered = {}, []

    def _close_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        # The garbage collector may free one at any time, and its `finally` would then run as other code's.
        if self.is_in_callback and not self.is_quiet:
            self.create_task(generator.aclose())

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.is_quiet:
            log.error("In a durable function: %s", context["message"], exc_info=context.get("exception"))

    def get_debug(self) -> bool:
        # `gather` makes its future without the loop, and anyio starts its threads without it. All that the
        # loop sees of either is a call of this method, which every new future makes.
        maker = sys._getframe(1)
        if maker.f_code.co_name not in _WATCHED_MAKERS:
            return False
        if maker.f_code is _Gathering.__init__.__code__:
            future = maker.f_locals["self"]
            future.__class__ = OrderedGathering
            future._number = self._futures_made = self._futures_made + 1
        if maker.f_code.co_name == "submit" and maker.f_back is not None:
            maker = maker.f_back
        if maker.f_code.co_name == _ANYIO_THREAD:
            self.call_soon_threadsafe()
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def get_task_factory(self) -> None:
        return None

    def run_in_executor(self, executor: Any, func: Callable[[*Ts], Any], *args: *Ts) -> asyncio.Future[Any]:
        if not isinstance(executor, InlineInBodies):
            self.call_soon_threadsafe()
        future = self.create_future()
        future.set_result(func(*args))
        return future

    call_soon_threadsafe = _refused("use a thread")
    subprocess_exec = subprocess_shell = connect_read_pipe = connect_write_pipe = _refused("run a process")
    add_signal_handler = _refused("handle the process's signals")
    getaddrinfo = getnameinfo = create_connection = create_server = start_tls = _refused("use the network")
    create_unix_connection = create_unix_server = create_datagram_endpoint = _refused("use the network")
    add_reader = add_writer = sendfile = connect_accepted_socket = _refused("use a socket")
    sock_accept = sock_connect = sock_sendall = sock_sendto = sock_sendfile = _refused("use a socket")
    sock_recv = sock_recv_into = sock_recvfrom = sock_recvfrom_into = _refused("use a socket")
