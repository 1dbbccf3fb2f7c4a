"""Name the line of the user's code that did what a body may not do."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from itertools import takewhile
from types import FrameType

from queuety_async import errors

_PACKAGE = os.path.dirname(errors.__file__) + os.sep
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})

USE_A_STEP = "Do it in a job, or in `await current().step(name, make)`, whose result is recorded."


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
    return users_line(takewhile(lambda frame: frame.f_code.co_name != "run_until_idle", frames))


def refusal(what: str, cure: str) -> errors.InvalidTransition:
    return errors.InvalidTransition(f"A durable function can't {what} ({calling_line()}). {cure}")
