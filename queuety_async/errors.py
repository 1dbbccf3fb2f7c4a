"""The errors that Queuety raises, and the two that handlers raise to steer it."""

from datetime import timedelta
from typing import Literal


class QueuetyError(Exception):
    """The base of every error that Queuety raises."""


class InvalidDefinition(QueuetyError, ValueError):
    """A handler, workflow, machine, schedule or setting is wrong."""


class InvalidPayload(QueuetyError, ValueError):
    """A value can't be stored, or doesn't fit its handler's types."""


class NotFound(QueuetyError):
    """No job, run, machine, handler or artifact has that id or name."""


class InvalidTransition(QueuetyError):
    """The job, run or machine can't do that in its present status."""


class BudgetExceeded(QueuetyError):
    """Work would pass a limit: `budget` names it, `limit` is its value, `needed` what it would take."""

    def __init__(self, budget: str, limit: int, needed: int, detail: str = "") -> None:
        super().__init__(budget, limit, needed, detail)
        self.budget = budget
        self.limit = limit
        self.needed = needed
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.budget} is {self.limit}, but {self.needed} would be needed {self.detail}".rstrip()


class JobFailed(QueuetyError):
    """The job was buried or cancelled, so it has no result."""


class WorkflowFailed(QueuetyError):
    """The run or machine failed or was cancelled, so it has no result."""


class DatabaseUnavailable(QueuetyError):
    """PostgreSQL can't be reached or can't do the work for now, or the app is not open."""


class DatabaseBusy(DatabaseUnavailable):
    """PostgreSQL gave up on a statement, as after its `statement_timeout`. The statement stored nothing."""


class SchemaMismatch(QueuetyError):
    """The schema in the database is missing, or is one that this code can't use."""


class NeedsOtherCode(SchemaMismatch):
    """A job or run was stored by code that this process doesn't have. A worker leaves it to one that does."""


class Abort(QueuetyError):
    """Raise it in a handler to fail now, with no retry."""


class RetryLater(QueuetyError):
    """Raise it in a handler to run again after `seconds`, spending no attempt.

    `pause="group"` also holds each of the job's groups that long, on every worker. `"queue"` holds its queue.
    """

    def __init__(self, seconds: float | timedelta, *, pause: Literal["group", "queue"] | None = None) -> None:
        if pause not in (None, "group", "queue"):
            raise InvalidDefinition(f"RetryLater's pause must be 'group' or 'queue', not {pause!r}.")
        super().__init__(seconds)
        self.seconds = seconds
        self.pause = pause
