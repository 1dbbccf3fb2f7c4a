"""A worker's options."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.options import refuse_unknown
from queuety_async.values.platform import require_unix
from queuety_async.values.text import checked_name
from queuety_async.values.units import MOST_MEGABYTES, Duration, seconds, whole

SHORTEST_LEASE = 0.5


class WorkerOptions(TypedDict, total=False):
    queues: Sequence[str] | None
    """Served strictly in this order. By default, all queues in turn."""
    concurrency: int
    lease: Duration
    """How long after its last sign of life a worker's jobs are taken back."""
    drain_timeout: Duration
    """How long running jobs get to finish when it stops. The rest are released, spending no attempt."""
    max_jobs: int | None
    max_memory_mb: int | None
    memory_headroom_mb: int
    system_memory_awareness: bool
    system_memory_headroom_mb: int
    time_headroom: Duration | None
    """In `once()`. By default a tenth of the time budget, and at most 5 seconds."""


@dataclass(frozen=True)
class WorkerSettings:
    queues: list[str] | None = None
    concurrency: int = 100
    lease: float = 30.0
    drain_timeout: float = 25.0
    max_jobs: int | None = None
    max_memory_mb: int | None = None
    memory_headroom_mb: int = 32
    system_memory_awareness: bool = True
    system_memory_headroom_mb: int = 64
    time_headroom: float | None = None

    @classmethod
    def checked(cls, options: WorkerOptions) -> "WorkerSettings":
        require_unix("A worker")
        refuse_unknown(options, "A worker", WorkerOptions)
        given: dict[str, Any] = {}
        for name, value in options.items():
            if value is not None or getattr(cls, name) is not None:
                given[name] = CHECKS[name](value, name)
        settings = cls(**given)
        most, headroom = settings.max_memory_mb, settings.memory_headroom_mb
        if most is not None and most <= headroom:
            raise InvalidDefinition(
                f"max_memory_mb ({most}) must be more than memory_headroom_mb ({headroom})."
            )
        return settings


def checked_lease(value: Duration, setting: str) -> float:
    if (lease := seconds(value, setting)) < SHORTEST_LEASE:
        raise InvalidDefinition(f"{setting} must be at least {SHORTEST_LEASE} seconds, not {lease:g}.")
    return lease


def _queues(value: object, setting: str) -> list[str]:
    if not isinstance(value, Iterable):
        raise InvalidDefinition(f"{setting} must be a list of names, not {value!r}.")
    names = [checked_name(name, "a queue's name") for name in ([value] if isinstance(value, str) else value)]
    if not names:
        raise InvalidDefinition(f"{setting} is empty. Name some, or leave it out to serve all.")
    return list(dict.fromkeys(names))


def _switch(value: object, setting: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidDefinition(f"{setting} must be True or False, not {value!r}.")
    return value


CHECKS: dict[str, Callable[[Any, str], object]] = {
    "queues": _queues,
    "concurrency": partial(whole, maximum=100_000),
    "lease": checked_lease,
    "drain_timeout": partial(seconds, allow_zero=True),
    "max_jobs": whole,
    "max_memory_mb": partial(whole, maximum=MOST_MEGABYTES),
    "memory_headroom_mb": partial(whole, minimum=0, maximum=MOST_MEGABYTES),
    "system_memory_awareness": _switch,
    "system_memory_headroom_mb": partial(whole, minimum=0, maximum=MOST_MEGABYTES),
    "time_headroom": partial(seconds, allow_zero=True),
}
