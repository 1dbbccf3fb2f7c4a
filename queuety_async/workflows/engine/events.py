"""What can happen to a run."""

import msgspec

from queuety_async.jobs.outcome import Outcome
from queuety_async.workflows.engine.run import ExceededLimit


class RunEvent(msgspec.Struct, gc=False):
    @property
    def claim(self) -> tuple[int, int] | None:
        """The job that it comes from, and the claim which that job must still be under."""
        return None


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

    @property
    def claim(self) -> tuple[int, int]:
        return self.outcome.id, self.outcome.claim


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
    verdicts: dict[tuple[str, str], bool | Exception] | None = None
    """What each guard has said of it, by the guard's name and the state.

    A move can be decided several times before it commits, and this keeps a guard from running again.
    """


class Cancel(RunEvent):
    reason: str
    descendants: bool = False
    is_direct: bool = True
    """Whether it comes from a caller, who is told if there is nothing to cancel."""


class Fail(RunEvent):
    """The database can't store the move that the run has due."""

    reason: str


class Pause(RunEvent):
    pass


class Resume(RunEvent):
    pass


class Retry(RunEvent):
    is_direct: bool = True
    """Whether it comes from a caller, who is told if the run can't be retried."""


class SetLimits(RunEvent):
    limits: dict[str, int | None]
