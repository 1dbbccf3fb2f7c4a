"""What can happen to a run."""

import msgspec

from queuety_async.jobs.outcome import Outcome


class Event(msgspec.Struct, gc=False):
    pass


class Start(Event):
    pass


class JobEnded(Event):
    """One of its jobs completed, with `output`, or was buried. A fatal one passed a limit."""

    outcome: Outcome
    epoch: int
    index: int | None
    cost_units: int
    output: str | None
    is_fatal: bool = False


class RunEnded(Event):
    epoch: int
    id: int
    status: str


class Timer(Event):
    epoch: int


class Overdue(Event):
    pass


class Signal(Event):
    """A signal to a workflow, or an event to a machine."""

    name: str
    payload: str
    key: str | None = None


class Cancel(Event):
    reason: str
    descendants: bool = False
    is_direct: bool = True
    """From a caller, who is told if there is nothing to cancel."""


class Pause(Event):
    pass


class Resume(Event):
    pass


class Retry(Event):
    pass


class SetLimits(Event):
    limits: dict[str, int | None]
