"""The effects that only the moves of durable functions have. `queuety.apply_durable_effect` reads them."""

import msgspec

from queuety_async.workflows.engine.effects import Effect


class Arrival(msgspec.Struct, omit_defaults=True, gc=False):
    """A row of `queuety.arrivals`. For a run that has ended, the database fills in the rest."""

    number: int
    value: str | None = None
    failure: str | None = None
    """A `Failure`, as JSON."""
    ended_run: int | None = None


class StoreArrivals(Effect):
    arrivals: list[Arrival]


class DeleteArrivals(Effect):
    numbers: list[int]


class AwaitedCall(msgspec.Struct, gc=False):
    run_id: int
    number: int
    is_child: bool
    is_new: bool


class AwaitCalls(Effect):
    calls: list[AwaitedCall]


class CancelCalls(Effect):
    """Cancel the jobs and the children with these numbers."""

    numbers: list[int]


class CancelChildren(Effect):
    pass


class TellBody(Effect):
    """Have the worker that is running the body's steps look for news."""


class ResetAttempts(Effect):
    """The body has got further, so the workers that its job has lost are no longer held against it."""

    job_id: int


class DeleteRecord(Effect):
    """Remove the record up to this position of the history, and the arrivals that it was waiting for."""

    through: int
