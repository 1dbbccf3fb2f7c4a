"""Tell a safe change to a body's code from one that would make a recorded call a second time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from queuety_async.durable.replay.calls import Call
from queuety_async.durable.replay.record import CallId
from queuety_async.errors import InvalidPayload
from queuety_async.values.text import storable

_CURE = "Deploy the code that the run began with, and give the new code a new version=."
_OF_A_FORK = (
    "This run is a fork, so its workflow_id is not that of the run which made the record. "
    "If the arguments have that id in them, cancel this run, and fork from before that call. "
)
LONGEST_ARGUMENTS = 300


@dataclass(frozen=True)
class Difference:
    """Why this code must not go on from the `recorded` call. Mostly, another call stands in for that one."""

    what: str
    advice: str
    recorded: CallId
    arguments: str | None = None
    """The new ones, if they are what differs. Only a job, a child or a dispatch has more than a hash."""

    def __str__(self) -> str:
        now = "" if self.arguments is None else f"They are now {self.arguments}. "
        return f"{self.what} {now}{self.advice}"


def changed_type(call: Call[Any], error: InvalidPayload) -> Difference:
    what = f"The body can't read what is recorded for {call.id} ({call.line}). {storable(str(error))}."
    return Difference(what, f"Its type has changed. {_CURE}", call.id)


class Unclaimed:
    """The recorded calls that the body has not made again, each with its place in the record."""

    def __init__(self, is_registered: Callable[[CallId], bool]) -> None:
        self.by_name: dict[tuple[str, str], dict[CallId, int]] = {}
        self._is_registered = is_registered

    def add(self, call: CallId, place: int) -> None:
        if call.digest:
            self.by_name.setdefault((call.kind, call.name), {}).setdefault(call, place)

    def claim(self, call: CallId) -> None:
        if (calls := self.by_name.get((call.kind, call.name))) is not None:
            calls.pop(call, None)
            if not calls:
                del self.by_name[call.kind, call.name]

    def difference(
        self, new_calls: Iterable[Call[Any]], replayed_to: int, *, is_fork: bool
    ) -> Difference | None:
        """Why one of the calls that the record lacks must not be made, if it stands in for one that it has.

        That is a call of the same name with other arguments. It is also a call with the same arguments
        as one whose name is gone from the app, unless the replay has passed that one by.
        """
        renamed = {
            (call.kind, call.digest): call
            for calls in self.by_name.values()
            if not self._is_registered(next(iter(calls)))
            for call, place in calls.items()
            if place > replayed_to
        }
        for new in new_calls:
            if (recorded := self.by_name.get((new.kind, new.name))) is not None:
                payload = getattr(new.request, "payload", None)
                return Difference(
                    f"The body calls {new.id} ({new.line}) with other arguments than those in its record.",
                    f"{_OF_A_FORK if is_fork else ''}"
                    "If they come from a clock or a random number, make them in a step. Otherwise the "
                    "code has changed them or their types' fields, or has inserted this call before a "
                    f"recorded one of the same name. {_CURE}",
                    next(iter(recorded)),
                    None if payload is None else storable(payload, LONGEST_ARGUMENTS),
                )
            if (old := renamed.get((new.kind, new.id.digest))) is not None:
                return Difference(
                    f"The body calls {new.id} ({new.line}) where its record has {old}, with the same "
                    "arguments.",
                    f"If that was renamed, keep name={old.name!r} on it. If not: {_CURE}",
                    old,
                )
        return None
