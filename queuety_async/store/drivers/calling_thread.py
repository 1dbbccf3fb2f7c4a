"""Run a blocking driver's calls without blocking the event loop."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio.to_thread

T = TypeVar("T")

calling_thread: ContextVar[Callable[[Callable[[], Any]], Awaitable[Any]] | None] = ContextVar(
    "queuety_calling_thread", default=None
)
"""Inside `app.blocking`, this runs a function on the thread that waits for the call."""


async def run_blocking(function: Callable[[], T]) -> T:
    """The caller's own thread is used if it is waiting, since Django keeps a connection for each thread."""
    run = calling_thread.get()
    result: T = await (anyio.to_thread.run_sync(function) if run is None else run(function))
    return result
