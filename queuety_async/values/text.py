"""Check names, and make any text safe to store."""

import re
import reprlib

from queuety_async.errors import InvalidDefinition, QueuetyError

LONGEST_NAME = 255
LONGEST_ERROR = 4000
# PostgreSQL's text holds neither NUL nor a surrogate, and \x01 separates the parts of a lane's key.
UNFIT = re.compile("[\x00\x01\ud800-\udfff]")

# A plain repr of a value that shares references can take longer than anyone will wait.
_shallow = reprlib.Repr()
_shallow.maxlevel, _shallow.maxlong, _shallow.maxother = 3, 80, 80


def checked_name(value: object, what: str, error: type[QueuetyError] = InvalidDefinition) -> str:
    if not isinstance(value, str) or not value:
        raise error(f"{what} must be a non-empty string, not {brief(value)}.")
    if len(value) > LONGEST_NAME:
        raise error(f"{what} has {len(value)} characters; the limit is {LONGEST_NAME}.")
    if unfit := UNFIT.search(value):
        raise error(f"{what} can't hold the character {unfit.group()!r}, as {value!r} does.")
    return str.__str__(value)


def brief(value: object) -> str:
    """A value's repr, cut to fit in a message."""
    if isinstance(value, int) and value.bit_length() > 256:  # repr() refuses the longest integers
        return f"a number of {value.bit_length()} bits"
    shown = repr(value[:200]) if isinstance(value, str) else _shallow.repr(value)
    return shown if len(shown) <= 80 else shown[:77] + "..."


def storable(text: str, longest: int = LONGEST_ERROR) -> str:
    if len(text) > longest:
        text = f"{text[: longest // 2]} [{len(text) - longest} characters cut] {text[-longest // 2 :]}"
    return UNFIT.sub(lambda unfit: ascii(unfit.group())[1:-1], text)


def described(error: BaseException) -> str:
    """An exception as one storable text, whatever its `__str__` does."""
    try:
        text = str(error)
    except Exception:
        text = "(its text can't be printed)"
    if isinstance(error, BaseExceptionGroup):
        text += ": " + "; ".join(described(inner) for inner in error.exceptions[:5])
    return storable(f"{type(error).__name__}: {text}" if text else type(error).__name__)
