"""A worker's options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from queuety_async.errors import InvalidDefinition
from queuety_async.text import checked_name
from queuety_async.units import Duration, seconds, whole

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
        if unknown := options.keys() - WorkerOptions.__annotations__.keys():
            raise InvalidDefinition(
                f"A worker has no option {min(unknown)!r}. It takes {', '.join(WorkerOptions.__annotations__)}."
            )
        given = cls(**options)  # type: ignore[arg-type]
        queues = [given.queues] if isinstance(given.queues, str) else given.queues
        if queues is not None and not queues:
            raise InvalidDefinition("queues is empty. Name some, or leave it out to serve all.")
        settings = cls(
            queues and list(dict.fromkeys(checked_name(queue, "a queue's name") for queue in queues)),
            whole(given.concurrency, "concurrency", maximum=100_000),
            seconds(given.lease, "lease"),
            seconds(given.drain_timeout, "drain_timeout", allow_zero=True),
            None if given.max_jobs is None else whole(given.max_jobs, "max_jobs"),
            None
            if given.max_memory_mb is None
            else whole(given.max_memory_mb, "max_memory_mb", maximum=2**24),
            whole(given.memory_headroom_mb, "memory_headroom_mb", minimum=0, maximum=2**24),
            bool(given.system_memory_awareness),
            whole(given.system_memory_headroom_mb, "system_memory_headroom_mb", minimum=0, maximum=2**24),
            None
            if given.time_headroom is None
            else seconds(given.time_headroom, "time_headroom", allow_zero=True),
        )
        if settings.lease < SHORTEST_LEASE:
            raise InvalidDefinition(
                f"lease must be at least {SHORTEST_LEASE} seconds, not {settings.lease:g}."
            )
        if settings.max_memory_mb is not None and settings.max_memory_mb <= settings.memory_headroom_mb:
            raise InvalidDefinition(
                f"max_memory_mb ({settings.max_memory_mb}) must be more than memory_headroom_mb ({settings.memory_headroom_mb})."
            )
        return settings
