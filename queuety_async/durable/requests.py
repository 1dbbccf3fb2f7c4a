"""What it takes to make each kind of call. A `Call` of the body carries one of these."""

from collections.abc import Callable
from contextvars import Context
from typing import Any

import msgspec

from queuety_async.errors import Abort
from queuety_async.jobs.backoff import Backoff
from queuety_async.jobs.options import DEFAULTS, Spec
from queuety_async.values.text import described


class JobRequest(msgspec.Struct, gc=False):
    spec: Spec
    payload: str


class ChildRequest(msgspec.Struct):
    bundle: Any
    """The `Bundle` of its definition, which the worker stores before the child is created."""
    payload: str
    progress: str
    account: str | None
    tags: dict[str, str] | None
    """These two are `None` if the child has its parent's."""


class RunWait(msgspec.Struct, gc=False):
    """A wait for a run that exists already. If it `is_child`, it is cancelled with its waiter."""

    run_id: int
    is_child: bool = False


class Attempts(msgspec.Struct, frozen=True):
    """How often and for how long a step is tried."""

    most: int = DEFAULTS.max_attempts or 1
    backoff: Backoff = "exponential"
    timeout: float = DEFAULTS.timeout or 0.0


class StepRequest(msgspec.Struct):
    """A step, or a call of the app's. `make` runs on the worker's own loop, in `variables`."""

    make: Callable[[], Any]
    encode: Callable[[Any], str]
    attempts: Attempts
    variables: Context
    payload: str | None = None
    """For a dispatch: the arguments that it stores."""


class FailedWithDetails(Abort):
    """Fails a step at once. The `JobFailed` that its body gets has these `details`, on a replay too."""

    def __init__(self, error: Exception, details: Any) -> None:
        super().__init__(described(error))
        self.details = details


OutsideRequest = JobRequest | ChildRequest | RunWait
"""These go on without the body, which can leave memory meanwhile."""
