"""Turn what went wrong into one line and an exit code."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from queuety_async.errors import QueuetyError

# Control characters, the marks that reorder text, and what UTF-8 can't hold.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
PASSWORD = re.compile(r"(://[^\s:/@]*:)\S*(?=@)|(password=)[^\s&'\"]*")
# The base of the parser's errors has a different public name in each generation of Typer.
PARSER_ERROR: Any = [kind for kind in typer.BadParameter.__mro__ if hasattr(kind, "format_message")][-1]


class Mistake(QueuetyError):
    """Something that was typed can't be used."""


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would obey spelled out."""
    return UNPRINTABLE.sub(lambda found: ascii(found.group())[1:-1], text)


@contextmanager
def needs_extra() -> Iterator[None]:
    """Wrap the import of a module of ours that names the extra which it lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Mistake(str(error)) from error


def exit_code(command: Callable[[], int | None]) -> int:
    try:
        return command() or 0
    except typer.Abort:
        return _complain("Stopped; nothing was changed.", 1)
    except PARSER_ERROR as error:
        return _complain(error.format_message(), error.exit_code)
    except (QueuetyError, OSError) as error:
        return _complain(str(error), 1)


def _complain(message: str, code: int) -> int:
    # A DSN typed in the wrong place comes back in the parser's messages.
    line = PASSWORD.sub(r"\1\2***", " ".join(message.split("\n")))
    print(f"Error: {printable(line)}", file=sys.stderr)
    return code
