"""Decide what becomes of a job whose attempt raised."""

import itertools
import random
import time
import traceback
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

import msgspec

from queuety_async.errors import Abort, BudgetExceeded, InvalidDefinition, RetryLater
from queuety_async.jobs.backoff import Backoff, delay_after
from queuety_async.jobs.handler import Handler
from queuety_async.jobs.options import Spec
from queuety_async.jobs.outcome import Outcome
from queuety_async.values.text import described, storable
from queuety_async.values.units import seconds
from queuety_async.workflows.engine.run import ExceededLimit

if TYPE_CHECKING:
    from queuety_async.worker.execution import Execution

OWN_BUDGETS = ("max_spend", "max_tree_spend", "max_tree_workflows")
LONGEST_TRACEBACK = 16_000
FREE_CONFLICTS = 10
"""There is a limit, since a handler can cause one each time, as by signalling its own run from outside."""


def exceeded_run_limit(error: BaseException) -> ExceededLimit | None:
    error = _steering(error)
    is_own = isinstance(error, BudgetExceeded) and error.budget in OWN_BUDGETS
    return ExceededLimit.of(error) if isinstance(error, BudgetExceeded) and is_own else None


def hook_spec(handler: Handler) -> Spec | None:
    hook = handler.buried_hook
    return hook.declared.complete().spec(hook.name, {}) if hook else None


def outcome_of(job: "Execution", error: BaseException) -> Outcome:
    if job.stop_reason in ("cancelled", "release"):
        return Outcome(job.job_id, job.claim, None, "release")
    cause = _steering(error)
    if job.stop_reason == "timeout":
        cause = TimeoutError(f"it ran past its timeout of {job.timeout:g} seconds")
    elif isinstance(cause, RetryLater):
        try:
            delay = seconds(cause.seconds, "RetryLater's seconds", allow_zero=True)
            if cause.pause == "group" and not job.has_group:
                raise InvalidDefinition("RetryLater(pause='group') needs a job with a concurrency_group.")
            return Outcome(job.job_id, job.claim, None, "release", delay=delay, pause=cause.pause)
        except InvalidDefinition as mistake:
            cause = mistake
    elif job.open_transaction is not None and job.open_transaction.is_our_conflict(cause):
        conflicts = next(_conflicts(job.services.session.address.schema, job.job_id))
        if conflicts <= FREE_CONFLICTS:
            # Attempts that overlap conflict again, so they spread out in steps of their own length.
            spread = min(3600, (time.monotonic() - job.batch.started) * 2**conflicts)
            return Outcome(job.job_id, job.claim, None, "release", delay=random.uniform(0, spread))
    outcome = Outcome(
        job.job_id, job.claim, None, "buried", error=described(cause), traceback=_traceback(error)
    )
    if job.attempt < job.max_attempts and not isinstance(cause, Abort) and not exceeded_run_limit(cause):
        backoff: Backoff = msgspec.json.decode(job.backoff or "null") or "exponential"
        outcome.status, outcome.delay = "retry", delay_after(job.attempt, backoff)
    else:
        outcome.hook = hook_spec(job.handler)
    return outcome


@lru_cache(maxsize=10_000)
def _conflicts(schema: str, job_id: int) -> Iterator[int]:
    return itertools.count(1)


def _steering(error: BaseException) -> BaseException:
    """Inside an exception group, what steers a job still does."""
    if isinstance(error, BaseExceptionGroup):
        for kind in (BudgetExceeded, Abort, RetryLater):
            for inner in map(_steering, error.exceptions):
                if isinstance(inner, kind):
                    return inner
    return error


def _traceback(error: BaseException) -> str | None:
    try:
        return storable("".join(traceback.format_exception(error)), LONGEST_TRACEBACK)
    except Exception:
        return None
