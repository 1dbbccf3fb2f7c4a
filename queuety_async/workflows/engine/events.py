"""What can happen to a run."""

import msgspec

from queuety_async.jobs.outcome import Outcome
from queuety_async.workflows.engine.run import ExceededLimit


class RunEvent(msgspec.Struct, gc=False):
    pass


class Start(RunEvent):
    pass


class JobEnded(RunEvent):
    """One of its jobs completed, with `output`, or was buried."""

    outcome: Outcome
    epoch: int
    index: int | None
    cost_units: int
    output: str | None
    is_fatal: bool = False
    """Whether it fails the run even if its step tolerates failures."""
    exceeded: ExceededLimit | None = None
    """The run's limit that refused its handler a charge or a dispatch."""


class RunEnded(RunEvent):
    epoch: int
    id: int
    status: str


class Timer(RunEvent):
    epoch: int


class Overdue(RunEvent):
    pass


class Signal(RunEvent):
    """A signal to a workflow, or an event to a machine."""

    name: str
    payload: str
    key: str | None = None


class Cancel(RunEvent):
    reason: str
    descendants: bool = False
    is_direct: bool = True
    """Whether it comes from a caller, who is told if there is nothing to cancel."""


class Pause(RunEvent):
    pass


class Resume(RunEvent):
    pass


class Retry(RunEvent):
    pass


class SetLimits(RunEvent):
    limits: dict[str, int | None]
