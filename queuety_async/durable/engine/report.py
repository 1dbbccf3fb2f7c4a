"""What a worker tells a run about its body, and what it is told in return."""

from collections.abc import Sequence

import msgspec

from queuety_async.durable.replay.ending import Returned, StartedOver
from queuety_async.durable.replay.record import AnyFact, CallId, Failure, Started
from queuety_async.durable.requests import ChildRequest, OutsideRequest
from queuety_async.workflows.engine.events import JobEnded, RunEvent
from queuety_async.workflows.engine.run import ExceededLimit


class Failed(msgspec.Struct):
    """The body raised, and so has run its `finally` blocks."""

    error: str
    again: list[CallId] | None
    """The calls that a retry makes again, or `None` if the run must not be retried."""
    is_cancellation: bool = False


class Stopped(msgspec.Struct):
    """The body must not go on, although it has not ended: a step passed a limit of the run, for one."""

    error: str
    exceeded: ExceededLimit | None = None


class BodyWaits(msgspec.Struct, gc=False):
    """What the body waits for, beyond the calls that are under way outside the worker."""

    steps: int
    """The steps that are running, or that start once the report has committed."""
    due: float | None
    """The time of its next timer, or of the next attempt at a step."""
    due_in: float | None
    signals: list[str] | None
    name: str | None
    """The name of its oldest call, for the run's status."""


Then = BodyWaits | Returned | StartedOver | Failed | Stopped


class BodyReport(RunEvent):
    """All that a body has been told and has asked for since its last report.

    It holds only if the run is still at `report_number`. Otherwise the body is out of date, and is replayed.
    """

    report_number: int
    began_at: float
    news_heard: int
    signals_heard: int
    facts: list[AnyFact]
    then: Then | None
    """`None` in a report whose last fact is a result that the body has not been told yet."""
    calls: list[tuple[CallId, OutsideRequest]] = msgspec.field(default_factory=list)
    given_up: Sequence[int] = ()
    """The numbers of calls that are to be cancelled."""
    arrivals_read: Sequence[int] = ()
    signals_taken: Sequence[int] = ()
    rejections: Sequence[str] = ()
    """Why some of those signals were not given to the body."""
    job: tuple[int, int] | None = None
    """The id of the body's job and its claim's token, if that job goes on running."""
    resets_attempts: bool = False
    held: str | None = None
    """Why the body can't go on with this code."""

    @property
    def claim(self) -> tuple[int, int] | None:
        return self.job

    @property
    def has_children(self) -> bool:
        return ChildRequest in [type(request) for _, request in self.calls]

    @property
    def size(self) -> int:
        """About how many bytes it takes to store."""
        size = len(self.then.value) if isinstance(self.then, Returned) else 0
        for fact in self.facts:
            size += len(getattr(fact, "value", None) or "")
        for _, request in self.calls:
            size += len(getattr(request, "payload", ""))
        return size


class CallEnded(JobEnded):
    """A job has ended. It may bring a report: as the body's own job, or as a call that the body has seen."""

    report: BodyReport | None = None
    failure: Failure | None = None


class Accepted(msgspec.Struct):
    """The run has taken `report`, and has started these of its calls."""

    report: BodyReport
    started: list[Started]
