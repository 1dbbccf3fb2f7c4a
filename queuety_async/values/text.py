"""Check names, and make any text or exception safe to store."""

import re
import reprlib
import traceback
from collections.abc import Iterator
from itertools import islice
from types import TracebackType

from queuety_async.errors import InvalidDefinition, QueuetyError

LONGEST_NAME = 255
LONGEST_ERROR = 4000
LONGEST_TRACEBACK = 16_000
MOST_ERRORS_NAMED = 5
# PostgreSQL's text holds neither NUL nor a surrogate, and \x01 separates the parts of a lane's key.
UNSTORABLE = re.compile("[\x00\x01\ud800-\udfff]")

# A plain repr writes a shared member once for each reference to it, which can take exponential time.
_shallow = reprlib.Repr()
_shallow.maxlevel, _shallow.maxlong, _shallow.maxother = 3, 80, 80


def checked_name(value: object, what: str, error: type[QueuetyError] = InvalidDefinition) -> str:
    if not isinstance(value, str) or not value:
        raise error(f"{what} must be a non-empty string, not {brief(value)}.")
    if len(value) > LONGEST_NAME:
        raise error(f"{what} has {len(value)} characters; the limit is {LONGEST_NAME}.")
    if found := UNSTORABLE.search(value):
        raise error(f"{what} can't hold the character {found.group()!r}, as {value!r} does.")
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
    return UNSTORABLE.sub(lambda found: ascii(found.group())[1:-1], text)


def described(error: BaseException) -> str:
    """An exception as one storable text, whatever its `__str__` does. A group names its first errors."""
    text = _headline(error)
    if isinstance(error, BaseExceptionGroup):
        text += ": " + "; ".join(map(_headline, islice(errors_in(error), MOST_ERRORS_NAMED)))
    return storable(text)


def _headline(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(its text can't be printed)"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def errors_in(error: BaseException) -> Iterator[BaseException]:
    """Each error inside a group once, in order, at any depth. An error that is no group gives itself."""
    return (each for each in _with_members(error) if not isinstance(each, BaseExceptionGroup))


def _with_members(error: BaseException) -> Iterator[BaseException]:
    stack, seen = [error], set()
    while stack:
        if id(each := stack.pop()) not in seen:
            seen.add(id(each))
            yield each
            if isinstance(each, BaseExceptionGroup):
                stack += reversed(each.exceptions)


def traceback_of(error: BaseException) -> str | None:
    """Its traceback as storable text, or None if the error can't be formatted."""
    try:
        error = loggable(error)
        lines = traceback.format_exception(type(error), error, _from_users_code(error.__traceback__))
        return storable("".join(lines), LONGEST_TRACEBACK)
    except Exception:
        return None


def _from_users_code(whole: TracebackType | None) -> TracebackType | None:
    """Our frames that led to a handler say nothing about its error, and are slow to format."""
    rest = whole
    while rest is not None and str(rest.tb_frame.f_globals.get("__name__")).startswith("queuety_async."):
        rest = rest.tb_next
    return rest or whole


def loggable(error: BaseException) -> BaseException:
    """What to give to `exc_info=` or a tracer: `error`, with each group of groups made one flat group.

    Python's formatter visits an error once for each path that leads to it, which can take exponential
    time, and it hides whatever lies more than ten groups down. A nested group that is the cause or
    context of another error is replaced there too, so call this only on an error that has been handled.
    """
    flat_groups: dict[int, tuple[BaseException, BaseException]] = {}

    def flat(original: BaseException) -> BaseException:
        # The original is kept beside its replacement, so that no other error can take its id.
        if id(original) not in flat_groups:
            flat_groups[id(original)] = original, _flattened(original)
        return flat_groups[id(original)][1]

    stack, seen = [flat(error)], set()
    while stack:
        if id(each := stack.pop()) in seen:
            continue
        seen.add(id(each))
        for attribute in ("__cause__", "__context__"):
            if (earlier := getattr(each, attribute)) is not None:
                stack.append(flat(earlier))
                if stack[-1] is not earlier:
                    # The error's own __setattr__ may refuse, as that of a frozen dataclass does.
                    object.__setattr__(each, attribute, stack[-1])
        if isinstance(each, BaseExceptionGroup):
            stack += each.exceptions
    return flat(error)


def _flattened(error: BaseException) -> BaseException:
    if not isinstance(error, BaseExceptionGroup):
        return error
    if not any(isinstance(member, BaseExceptionGroup) for member in error.exceptions):
        return error
    flat = BaseExceptionGroup(error.message, list(errors_in(error))).with_traceback(error.__traceback__)
    flat.__cause__ = error.__cause__
    # A task group's context is often one of its own members, which the flat group shows already.
    if not any(member is error.__context__ for member in _with_members(error)):
        flat.__context__ = error.__context__
    flat.__suppress_context__ = error.__suppress_context__
    for note in getattr(error, "__notes__", ()):
        flat.add_note(str(note))
    return flat
