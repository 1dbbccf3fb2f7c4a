"""How an attempt ended."""

from typing import Literal

import msgspec

from queuety_async.jobs.options import Spec


class Outcome(msgspec.Struct, omit_defaults=True, gc=False):
    """`queuety.outcome`.

    Three statuses put the job back in line. A `retry` spends an attempt, and a `release` doesn't.
    A `decline` is a release that leaves the job to other workers, since this one can't understand it.
    """

    id: int
    claim: int
    status: Literal["completed", "buried", "cancelled", "retry", "release", "decline"]
    result: str | None = None
    error: str | None = None
    traceback: str | None = None
    delay: float | None = None
    pause: str | None = None
    hook: Spec | None = None
    declines_for_version: bool = False
    """Whether a `decline` also holds for the other workers that have the same versions of the handlers."""

    @property
    def is_put_off(self) -> bool:
        """Whether it is left to another worker or a later time, and spends no attempt."""
        return self.status == "decline" or (self.status == "release" and self.delay is not None)
