"""Decide what becomes of a job whose attempt did not succeed."""

import itertools
import random
import time
from collections.abc import Iterator
from functools import lru_cache, partial

import msgspec

from queuety_async.errors import Abort, BudgetExceeded, InvalidDefinition, NeedsOtherCode, RetryLater
from queuety_async.jobs.backoff import Backoff, delay_after
from queuety_async.jobs.handler import Handler
from queuety_async.jobs.options import Spec
from queuety_async.jobs.outcome import Outcome
from queuety_async.jobs.versions import NeedsOtherVersion
from queuety_async.values.text import described, errors_in, storable, traceback_of
from queuety_async.values.units import seconds
from queuety_async.worker.running.attempt import Attempt, ClaimedJob
from queuety_async.worker.running.failure_log import log_outcome
from queuety_async.workflows.engine.run import ExceededLimit

RUN_LIMITS = ("max_spend", "max_tree_spend", "max_tree_workflows", "max_tree_cost_units", "allowance")
FREE_CONFLICTS = 10
"""There is a limit, since a handler can cause one each time, as by signalling its own run from outside."""


class LeaseEnded(Exception):
    """The worker's lease ran out before the handler's transaction could commit."""


def check_has_attempts(job: ClaimedJob) -> None:
    if job.attempt > job.max_attempts:
        raise Abort("its worker died, or lost its lease, on its last attempt")


def record_failure(attempt: Attempt, error: BaseException, schema: str, *, logs: bool = True) -> None:
    """Give the attempt its outcome, and log that. If deciding raises, that error fails the attempt."""
    try:
        cause = deciding_error(error)
        outcome = _outcome(attempt, cause, schema)
        exceeded = ExceededLimit.of(cause) if isinstance(cause, BudgetExceeded) else None
    except Exception as own_error:
        outcome, exceeded, error = _failed(attempt, own_error), None, own_error
    if outcome.status in ("buried", "retry"):
        outcome.traceback = traceback_of(error)
    fails_run = exceeded is not None and exceeded.budget in RUN_LIMITS
    attempt.end_with(outcome, fails_run=fails_run, exceeded=exceeded)
    if logs:
        log_outcome(attempt, outcome, error)


def bury(attempt: Attempt, why: str) -> None:
    """End an attempt whose outcome can't be stored. If it is part of a run, that fails too."""
    outcome = _burial(attempt, why)
    attempt.end_with(outcome, fails_run=True)
    log_outcome(attempt, outcome, None)


def decline(attempt: Attempt, error: NeedsOtherCode) -> None:
    """Leave a job whose run this worker can't move to one that can."""
    outcome = _declined(attempt, error)
    attempt.end_with(outcome)
    log_outcome(attempt, outcome, None)


def hook_spec(handler: Handler) -> Spec | None:
    hook = handler.buried_hook
    return hook.declared.complete().spec(hook.name, {}) if hook else None


def _outcome(attempt: Attempt, cause: BaseException, schema: str) -> Outcome:
    job = attempt.job
    released = partial(Outcome, job.id, attempt.claim.token, "release")
    if attempt.stop_reason == "cancelled":
        return released()
    if attempt.has_single_attempt_step:
        # Spending one of the job's attempts tells the next worker that its steps have lost one.
        return Outcome(job.id, attempt.claim.token, "retry", error="it was stopped in the middle of a step")
    if attempt.stop_reason == "release" or isinstance(cause, LeaseEnded):
        return _unless_single_attempt(attempt, released(), "its worker stopped, or lost its lease")
    if attempt.stop_reason == "timeout":
        return _failed(attempt, TimeoutError(f"it ran past its timeout of {job.timeout:g} seconds"))
    if isinstance(cause, NeedsOtherCode):
        return _declined(attempt, cause)
    if isinstance(cause, RetryLater):
        if cause.pause == "group" and not job.has_group:
            raise InvalidDefinition("RetryLater(pause='group') needs a job with a concurrency_group or uses.")
        return released(
            delay=seconds(cause.seconds, "RetryLater's seconds", allow_zero=True), pause=cause.pause
        )
    if attempt.transaction is not None and attempt.transaction.is_our_conflict(cause):
        conflicts = next(_conflict_counter(schema, job.id))
        if conflicts <= FREE_CONFLICTS:
            # Attempts that overlap conflict again, so they spread out in steps of their own length.
            spread = min(3600, (time.monotonic() - attempt.claim.started_at) * 2**conflicts)
            outcome = released(delay=random.uniform(0, spread))
            return _unless_single_attempt(attempt, outcome, described(cause))
    return _failed(attempt, cause)


def _failed(attempt: Attempt, cause: BaseException) -> Outcome:
    job = attempt.job
    if job.attempt >= job.max_attempts or isinstance(cause, Abort | BudgetExceeded):
        return _burial(attempt, described(cause))
    backoff: Backoff = msgspec.json.decode(job.backoff or "null") or "exponential"
    delay = delay_after(job.attempt, backoff)
    return Outcome(job.id, attempt.claim.token, "retry", error=described(cause), delay=delay)


def _declined(attempt: Attempt, error: NeedsOtherCode) -> Outcome:
    why = storable(str(error))
    outcome = Outcome(attempt.job.id, attempt.claim.token, "decline", error=why)
    outcome.declines_for_version = isinstance(error, NeedsOtherVersion)
    return _unless_single_attempt(attempt, outcome, why)


def _unless_single_attempt(attempt: Attempt, another_try: Outcome, why: str) -> Outcome:
    """`max_attempts=1` promises that a handler which has begun is not started again."""
    if attempt.has_begun and attempt.job.max_attempts == 1:
        return _burial(attempt, f"It had begun, and max_attempts is 1, so it is not run again: {why}")
    return another_try


def _burial(attempt: Attempt, why: str) -> Outcome:
    return Outcome(attempt.job.id, attempt.claim.token, "buried", error=why, hook=hook_spec(attempt.handler))


def exceeded_run_limit(error: BaseException) -> ExceededLimit | None:
    if isinstance(error, BudgetExceeded) and error.budget in RUN_LIMITS:
        return ExceededLimit.of(error)
    return None


@lru_cache(maxsize=10_000)
def _conflict_counter(schema: str, job_id: int) -> Iterator[int]:
    return itertools.count(1)


def deciding_error(error: BaseException) -> BaseException:
    """`BudgetExceeded`, `Abort` and `RetryLater` have their effect from inside an exception group too."""
    leaves = list(errors_in(error))
    found = (
        leaf for kind in (BudgetExceeded, Abort, RetryLater) for leaf in leaves if isinstance(leaf, kind)
    )
    return next(found, error)
