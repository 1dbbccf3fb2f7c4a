"""`Debounce`, and the templates of the keys by which jobs are kept in order or debounced."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from queuety_async.errors import InvalidDefinition, InvalidPayload
from queuety_async.jobs import templates
from queuety_async.values.text import brief, checked_name
from queuety_async.values.units import Duration, seconds


@dataclass(frozen=True, init=False)
class Debounce:
    """Run once, with the last arguments, when no dispatch has had the same `key` for `seconds`.

    `key` is a template, and defaults to all the arguments. With `max_wait`, the job runs at the latest that
    long after the first of those dispatches.
    """

    seconds: float
    key: str | None
    max_wait: float | None

    def __init__(
        self, seconds: Duration, *, key: str | None = None, max_wait: Duration | None = None
    ) -> None:
        quiet = _duration(seconds, "a Debounce's seconds")
        longest = None if max_wait is None else _duration(max_wait, "a Debounce's max_wait")
        if longest is not None and longest < quiet:
            raise InvalidDefinition(
                f"A Debounce's max_wait of {longest:g} seconds is less than its quiet time of {quiet:g}."
            )
        if key is not None:
            templates.parse(key := checked_name(key, "a Debounce's key"))
        object.__setattr__(self, "seconds", quiet)
        object.__setattr__(self, "key", key)
        object.__setattr__(self, "max_wait", longest)


_duration = seconds


def checked_debounce(value: object, what: str) -> Debounce:
    if not isinstance(value, Debounce):
        raise InvalidDefinition(f"{what} must be a Debounce, such as Debounce(30), not {brief(value)}.")
    return value


def fill_key(template: str, values: Mapping[str, Any]) -> str:
    return checked_name(templates.fill_text(template, values), f"The key {template!r}", InvalidPayload)
