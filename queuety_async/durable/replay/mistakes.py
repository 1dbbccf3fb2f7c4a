"""Name the line of the user's code that did what a body may not do."""

import asyncio
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from types import FrameType
from typing import Any

from queuety_async import errors
from queuety_async.durable.replay.ending import causes

_PACKAGE = os.path.dirname(errors.__file__) + os.sep
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})

USE_A_STEP = "Do it in a job, or in `await current().step(name, make)`, whose result is recorded."
WAITS_OUTSIDE = (
    "It may be a connection, a lock or a queue that was made outside the body. "
    "Make it in the body, or use it in a job or in `await current().step(name, make)`."
)
_OF_ANOTHER_LOOP = ("is bound to a different event loop", "attached to a different loop")


def users_line(frames: Iterable[FrameType]) -> str:
    """The first of the frames that is in the user's own code, or else the last that is in a library."""
    in_library = "an unknown line"
    for frame in frames:
        filename = frame.f_code.co_filename
        if not filename.startswith(_PACKAGE):
            if not filename.startswith(_LIBRARIES):
                return f"{filename}, line {frame.f_lineno}"
            in_library = f"{filename}, line {frame.f_lineno}"
    return in_library


def calling_line() -> str:
    # Beyond the body's event loop are the worker's frames, and the program that runs the worker.
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    stack = list(takewhile(lambda frame: frame.f_code.co_name != "run_until_idle", frames))
    # A library may work in a task of its own, as httpx does to connect. The user's code then waits for it.
    return users_line(chain(stack, _frames_of_other_tasks(), stack))


def waiting_frames(task: asyncio.Task[Any]) -> list[FrameType]:
    """The innermost comes first."""
    frames = []
    awaited: Any = task.get_coro()
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        frames.append(frame)
        awaited = awaited.cr_await
    return frames[::-1]


def refusal(what: str, cure: str) -> errors.InvalidTransition:
    """The error to raise. It fails the run even if the body, or a client that retries, catches it."""
    error = errors.InvalidTransition(f"A durable function can't {what} ({calling_line()}). {cure}")
    if (loop := _body_loop()) is not None:
        loop.call_soon(loop.fail, error)
    return error


def explained(error: BaseException) -> BaseException:
    """asyncio has errors of its own for an object that belongs to another loop, and they name no cure."""
    for each in causes(error):
        if type(each) is RuntimeError and any(words in str(each) for words in _OF_ANOTHER_LOOP):
            line = users_line([frame for frame, _ in traceback.walk_tb(each.__traceback__)][::-1])
            mistake = errors.InvalidTransition(
                f"The body waits for something that belongs to another event loop ({line}). {WAITS_OUTSIDE}"
            )
            mistake.__cause__ = error
            return mistake
    return error


def _body_loop() -> Any:
    """The running loop, if it is a body's."""
    loop = asyncio._get_running_loop()
    return loop if hasattr(loop, "run_until_idle") else None


def _frames_of_other_tasks() -> Iterator[FrameType]:
    """Those of the body's newest task come first, and those of its main task last."""
    if (loop := _body_loop()) is not None:
        for task in (*reversed(loop.tasks), *asyncio.all_tasks(loop) - loop.tasks.keys()):
            yield from waiting_frames(task)
