"""Find a body that is not repeatable on its first run, by replaying it as it goes."""

from collections.abc import Sequence
from itertools import zip_longest

from queuety_async.durable.replay.body import Body
from queuety_async.durable.replay.ending import Raised
from queuety_async.durable.replay.record import AnyFact


def _not_repeatable(how: str) -> str:
    return (
        f"The body is not repeatable. When it was run twice, {how}. Read the clock, random numbers and "
        "anything else that can change in a step, as in `await current().step('now', time.time)`. "
        "A step must return what it finds, since a replay skips what it does to the body's variables."
    )


class Twin:
    """A second body that is told all that the first is told. None of its calls is made."""

    def __init__(self, first: Body, body: Body) -> None:
        self.body = body
        self._first = first
        first.made, body.made = [], []

    def follow(self, facts: Sequence[AnyFact], *, is_stored: bool) -> str | None:
        """Tell it what the first has just been told, and say how the two differ, if they do."""
        first, second = self._first, self.body
        second.add(facts, is_stored=is_stored)
        second.fresh.clear()
        second.given_up.clear()
        calls = list(zip_longest(first.made or (), second.made or ()))
        first.made, second.made = [], []
        for one, other in calls:
            if one is None or other is None or one.id != other.id:
                call = one or other
                assert call is not None
                is_alike = one and other and one.name == other.name
                how = "had other arguments" if is_alike else "was made only once"
                return _not_repeatable(f"its call of {call.name!r} ({call.line}) {how}")
        if first.timers.keys() != second.timers.keys():
            return _not_repeatable(f"it set timers of different lengths ({first.line})")
        if isinstance(first.ending, Raised) and isinstance(second.ending, Raised):
            return None
        if first.ending != second.ending:
            return _not_repeatable(f"it gave different results ({first.line})")
        return None
