"""What an operation answers."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import msgspec

from queuety_async.errors import InvalidTransition

T = TypeVar("T")

MOST_SUGGESTIONS = 3


class ActionResult(msgspec.Struct, Generic[T], frozen=True):
    """`subject` is what was acted on, as it is now. A `warning` says why the operator may not be done."""

    subject: T
    text: str
    warning: str | None = None


def refuse_if_changed(seen: object, found: object, news: str) -> None:
    """Refuse a late or repeated request. `news` says what has changed. An `UNSET` one expects nothing."""
    if seen is not msgspec.UNSET and seen != found:
        raise InvalidTransition(f"{news}, so nothing was changed. Look again, and repeat it if need be.")


def spelling_warning(doubt: str, similar_names: Sequence[str]) -> str:
    suggestion = f" Did you mean {' or '.join(similar_names[:MOST_SUGGESTIONS])}?" if similar_names else ""
    return f"{doubt}, so check its spelling.{suggestion}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
