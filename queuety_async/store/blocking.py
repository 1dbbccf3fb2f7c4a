"""Make the app's calls from code that is not async."""

import asyncio
import atexit
import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import anyio.from_thread
import anyio.to_thread

from queuety_async.context import running
from queuety_async.errors import InvalidTransition
from queuety_async.store.database import Database
from queuety_async.store.drivers.calling_thread import calling_thread

T = TypeVar("T")

CLOSE_TIMEOUT = 10


class Blocking:
    def __init__(self, app: AbstractAsyncContextManager[object], db: Database) -> None:
        self._app = app
        self._db = db
        # A forked child has no copy of its parent's thread, so it starts its own. It must leave the parent's
        # entry alone: closing those connections, even by garbage collection, would close them for both.
        self._by_process: dict[int, _BackgroundLoop] = {}

    def run(self, call: Awaitable[T]) -> T:
        if not inspect.isawaitable(call):
            kind = type(call).__name__
            raise TypeError(f"app.blocking takes what you would await, like job.dispatch(), not a {kind}.")
        try:
            if _has_running_loop():
                raise InvalidTransition("app.blocking would block this thread's event loop. Await the call.")
            if (context := running.get()) is not None:
                context._parent_in(self._db)  # A handler in a child process is refused here.
            loop = self._loop_of_handler() or self._background_loop()
        except BaseException:
            if inspect.iscoroutine(call):
                call.close()
            raise
        return _Call(call, loop).wait()

    def _loop_of_handler(self) -> asyncio.AbstractEventLoop | None:
        """A plain `def` handler uses its worker's loop, because its context belongs there."""
        loops = self._db.open_loops()
        background = self._by_process.get(os.getpid())
        if any(background is None or loop is not background.loop for loop in loops):
            with suppress(RuntimeError):  # anyio didn't start this thread.
                if (loop := anyio.from_thread.run_sync(asyncio.get_running_loop)) in loops:
                    return loop
        return None

    def _background_loop(self) -> asyncio.AbstractEventLoop:
        pid = os.getpid()
        background = self._by_process.get(pid) or self._by_process.setdefault(pid, _BackgroundLoop(self._app))
        return background.opened()


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class _BackgroundLoop:
    """A thread that keeps the app open until the process exits."""

    def __init__(self, app: AbstractAsyncContextManager[object]) -> None:
        self._app = app
        self._pid = os.getpid()
        self.loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()
        self._opening: Future[asyncio.AbstractEventLoop] | None = None

    def opened(self) -> asyncio.AbstractEventLoop:
        """Concurrent callers share one attempt to open the app. If it fails, the next call tries again."""
        with self._starting:
            if self._opening is None or (self._opening.done() and self._opening.exception()):
                self._opening = Future()
                threading.Thread(
                    target=contextvars.Context().run,
                    args=(asyncio.run, self._keep_open(self._opening)),
                    name="queuety-blocking",
                    daemon=True,
                ).start()
            opening = self._opening
        return opening.result()

    async def _keep_open(self, opening: Future[asyncio.AbstractEventLoop]) -> None:
        self.loop = loop = asyncio.get_running_loop()
        exiting, thread = asyncio.Event(), threading.current_thread()

        def close() -> None:
            if os.getpid() == self._pid:
                # A later atexit function may still call, and must not be sent to a loop that has stopped.
                self._opening = None
                loop.call_soon_threadsafe(exiting.set)
                thread.join(CLOSE_TIMEOUT)

        try:
            async with self._app:
                atexit.register(close)
                opening.set_result(loop)
                await exiting.wait()
        except BaseException as error:
            if opening.done():
                raise
            opening.set_exception(error)


class _Call(Generic[T]):
    """One call on another thread's loop. While it runs, the waiting thread does its blocking work."""

    def __init__(self, call: Awaitable[T], loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._requests: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._task: asyncio.Task[T]
        loop.call_soon_threadsafe(self._start, call)

    def wait(self) -> T:
        try:
            self._serve()
        except BaseException:
            # After Ctrl-C, the call may still need this thread to roll back what it began.
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())
            self._serve()
            raise
        return self._task.result()

    def _start(self, call: Awaitable[T]) -> None:
        async def run() -> T:
            calling_thread.set(self._run_on_caller)
            return await call

        self._task = self._loop.create_task(run())
        self._task.add_done_callback(lambda _: self._requests.put(None))

    def _serve(self) -> None:
        while request := self._requests.get():
            function, answer = request
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(function())
                except Exception as error:
                    answer.set_exception(error)

    async def _run_on_caller(self, function: Callable[[], Any]) -> Any:
        if self._task.done():  # A task that the call started has outlived it.
            return await anyio.to_thread.run_sync(function)
        answer: Future[Any] = Future()
        self._requests.put((function, answer))
        return await asyncio.wrap_future(answer)
