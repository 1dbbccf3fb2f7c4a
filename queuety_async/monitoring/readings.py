"""What a `Monitor` returns."""

from datetime import datetime
from typing import Any

import msgspec

from queuety_async.jobs.options import PERMIT_HANDLER, Priority
from queuety_async.limits.scopes import ScopeKind
from queuety_async.monitoring.durations import period


class Count(msgspec.Struct, frozen=True):
    """A number of jobs. If counting stopped at a cap there may be more, and it reads `10,000+`."""

    value: int
    is_capped: bool = False

    def __str__(self) -> str:
        return f"{self.value:,}{'+' if self.is_capped else ''}"

    def of(self, noun: str) -> str:
        return f"{self} {noun}{'' if self == Count(1) else 's'}"

    def __add__(self, other: "Count") -> "Count":
        return Count(self.value + other.value, self.is_capped or other.is_capped)


class QueueStatus(msgspec.Struct, frozen=True):
    """A row of the view `queue_status`."""

    queue: str
    pending: Count
    scheduled: Count
    processing: int
    buried: Count
    pending_since: datetime | None
    active_units: int
    budget: int | None
    is_paused: bool
    workers: int


class Holder(msgspec.Struct, frozen=True):
    """The running jobs of one handler, queue and group. `job_id` is the one that has run longest.

    Permits are counted together, whichever process holds them. `is_lost` says that a worker or a process
    has died under some of these.
    """

    name: str
    queue: str
    concurrency_group: str | None
    jobs: int
    units: int
    job_id: int
    since: datetime
    is_lost: bool

    @property
    def is_permit(self) -> bool:
        return self.name == PERMIT_HANDLER


class RateUse(msgspec.Struct, frozen=True):
    """One of a scope's rates, and the units that have started in its window."""

    units: int
    per: float
    used: int


class BudgetUsage(msgspec.Struct, frozen=True):
    """A row of the view `budget_usage`, and who holds its units, the largest first."""

    kind: ScopeKind
    name: str
    is_pattern: bool
    budget: int | None
    active_units: int
    reserved_units: int
    active_jobs: int
    concurrency_limit: int | None
    rate: int | None
    rate_per: float | None
    rate_used: int
    rate_reserved: int
    reserved_for: list[int]
    is_paused: bool
    paused_until: datetime | None
    declared_budget: int | None
    live_budget: int | None
    declared_rate: int | None
    live_rate: int | None
    rates: list[RateUse] | None
    holders: list[Holder]

    @property
    def rates_in_words(self) -> str:
        rates = sorted(self.rates or (), key=lambda rate: rate.per)
        return " and ".join(f"{rate.units} per {period(rate.per)}" for rate in rates)

    @property
    def fullness(self) -> float:
        """The share in use of its tightest limit."""
        uses = (
            (self.active_units + self.reserved_units, self.budget),
            (self.rate_used + self.rate_reserved, self.rate),
            (self.active_jobs, self.concurrency_limit),
        )
        return max((used / limit for used, limit in uses if limit), default=0)


class Waiting(msgspec.Struct, frozen=True):
    """Jobs that wait alike. The first, `job_id`, speaks for them as in the view `waiting_jobs`.

    Jobs that are not in line, such as those not due, are summed over groups and priorities.
    Where a queue has too many groups to list, one entry with the reason `more` stands for the rest.
    Permits have the name `(permit)` and the queue `(permits)`.
    """

    queue: str
    name: str | None
    concurrency_group: str | None
    ordered_by: str | None
    priority: Priority | None
    jobs: Count
    since: datetime
    job_id: int | None
    reason: str
    detail: str
    scope: str | None
    until: datetime | None

    @property
    def is_permit(self) -> bool:
        return self.name == PERMIT_HANDLER


class WorkerStatus(msgspec.Struct, frozen=True):
    """A row of the view `worker_status`."""

    id: int
    host: str
    pid: int
    status: str
    queues: list[str] | None
    handlers: list[str]
    concurrency: int
    running: int
    active_units: int
    job_ids: list[int]
    memory_bytes: int | None
    deferrals: dict[str, tuple[str, str]]
    started_at: datetime
    seen_at: datetime
    lease_until: datetime
    problems: dict[str, str]
    limitations: dict[str, str]

    def describe_problems(self) -> list[str]:
        return [f"{activity} fails on worker {self.id}: {cause}" for activity, cause in self.problems.items()]

    def describe_limitations(self) -> list[str]:
        return [
            f"{activity} is not possible on worker {self.id}: {cause}"
            for activity, cause in self.limitations.items()
        ]


class HandlerStats(msgspec.Struct, frozen=True):
    """Rows of the view `handler_stats`, summed. A `minute` or `name` that was summed over is `None`."""

    minute: datetime | None
    name: str | None
    completed: int
    failed: int
    total_seconds: float
    longest_seconds: float
    waited_seconds: float
    peak_bytes: int | None

    @property
    def mean_seconds(self) -> float:
        return self.total_seconds / max(1, self.completed + self.failed)

    @property
    def mean_wait(self) -> float:
        return self.waited_seconds / max(1, self.completed + self.failed)


class StoredHandler(msgspec.Struct, frozen=True):
    """A handler as an app last published it, and how many live workers have it."""

    name: str
    is_step: bool
    options: dict[str, Any]
    workers: int
