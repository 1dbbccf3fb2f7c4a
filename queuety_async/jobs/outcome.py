"""How an attempt ended."""

from typing import Literal

import msgspec

from queuety_async.jobs.options import Spec


class Outcome(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """As `queuety.settle_jobs` reads it. A `release` spends no attempt, and a `retry` does."""

    id: int
    claim: int
    move: int | None
    status: Literal["completed", "buried", "cancelled", "retry", "release"]
    result: str | None = None
    error: str | None = None
    traceback: str | None = None
    delay: float | None = None
    pause: str | None = None
    hook: Spec | None = None
