"""How the run of a durable function reacts to events, where that differs from other runs."""

from collections.abc import Callable
from typing import Any, ClassVar

from queuety_async.durable.engine.accept import SPARE_CLEANUP_CALLS, accept, end_cancelled
from queuety_async.durable.engine.body_step import BodyStep, announce, body_of, stop_work, wake
from queuety_async.durable.engine.effects import Arrival, StoreArrivals
from queuety_async.durable.engine.report import BodyReport, CallEnded
from queuety_async.durable.replay.record import Failure
from queuety_async.errors import BudgetExceeded, InvalidTransition
from queuety_async.values import codec
from queuety_async.workflows.engine import events, finalizer
from queuety_async.workflows.engine.definition import StepFailed
from queuety_async.workflows.engine.effects import CancelDescendants
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Missing, Needs
from queuety_async.workflows.engine.transition import REACTIONS
from queuety_async.workflows.status import why_it_ended

ALLOWANCE = "allowance"


def fails_run(event: events.JobEnded) -> bool:
    """An allowance is no limit of the run's, so the body is told of its refusal, and may go on."""
    return event.is_fatal and (event.exceeded is None or event.exceeded.budget != ALLOWANCE)


def failure_of(event: events.JobEnded) -> Failure | None:
    """What the `await` of a job that has ended raises, if anything."""
    if isinstance(event, CallEnded) and event.failure is not None:
        return event.failure
    if event.output is not None:
        return None
    if (exceeded := event.exceeded) is not None:
        detail = f"{exceeded.detail} (in job {event.outcome.id})".lstrip()
        return Failure("BudgetExceeded", detail, exceeded.budget, exceeded.limit, exceeded.needed)
    return Failure("JobFailed", f"Job {event.outcome.id} was buried: {event.outcome.error}")


def _report(move: Move, report: BodyReport) -> None:
    if report.report_number == body_of(move).report_number:
        _unless_cleaning_up(move, accept, report)


def _job_ended(move: Move, event: events.JobEnded) -> None:
    move.outcomes.append(event.outcome)
    move.ended_jobs.append(event)
    _unless_cleaning_up(move, _take_outcome, event)


def _take_outcome(move: Move, event: events.JobEnded) -> None:
    progress, body = move.progress, body_of(move)
    report = event.report if isinstance(event, CallEnded) else None
    if event.epoch == body.job:
        body.job = None
        if report is None:
            raise StepFailed(f"The function's body could not be run: {event.outcome.error}")
        if report.report_number == body.report_number:
            accept(move, report)
        else:
            wake(move)
        return
    # With no job counted, this same move has cancelled the job. If it is a call, its result is kept.
    if progress.jobs:
        progress.jobs -= 1
        progress.held_units -= event.cost_units
    elif event.outcome.result is None:
        return
    if event.output is not None:
        progress.cost_units += event.cost_units
    if fails_run(event):
        raise StepFailed(f"Job {event.outcome.id} failed: {event.outcome.error}", event.exceeded)
    if (
        report is not None
        and report.report_number == body.report_number
        and body.job is None
        and body.news == body.news_heard
    ):
        accept(move, report)
    elif (failure := failure_of(event)) is not None:
        _arrive(move, Arrival(event.epoch, failure=codec.dump(failure)))
    else:
        _arrive(move, Arrival(event.epoch, value=event.output))


def _unless_cleaning_up(move: Move, reaction: Callable[[Move, Any], None], event: object) -> None:
    """What would fail another run only ends the cleanup of one that is cancelled."""
    try:
        reaction(move, event)
    except (BudgetExceeded, StepFailed) as error:
        if body_of(move).cancel_reason is None:
            raise
        end_cancelled(move, str(error))


def _run_ended(move: Move, event: events.RunEnded) -> None:
    body = body_of(move)
    if event.epoch < body.first_live:
        return
    if body.watched and event.epoch in body.watched:
        body.watched = [number for number in body.watched if number != event.epoch] or None
    else:
        body.children -= 1
        if event.status == "failed" and move.run.trees and body.cancel_reason is None:
            _fail_with_shared_tree(move, event.id)
    _arrive(move, Arrival(event.epoch, ended_run=event.id))


def _fail_with_shared_tree(move: Move, child_id: int) -> None:
    """The limit of a tree that both runs count against is this run's too, so its body must not see it."""
    if move.run.facts.awaited is None:
        raise Missing(Needs(awaited=True))
    for child in move.run.facts.awaited:
        limit = child.exceeded if child.id == child_id else None
        if limit and any(getattr(tree, limit.budget) == limit.limit for tree in move.guardrails.trees):
            raise StepFailed(why_it_ended(child_id, "failed", child.error), limit)


def _arrive(move: Move, arrival: Arrival) -> None:
    stored = next((effect for effect in move.effects if type(effect) is StoreArrivals), None)
    if stored is None:
        move.effects.append(stored := StoreArrivals([]))
    stored.arrivals.append(arrival)
    if move.progress.phase == "active":
        announce(move)
    else:
        body_of(move).news += 1


def _timer(move: Move, _: events.Timer) -> None:
    if move.progress.phase == "active":
        body_of(move).due = None
        announce(move)


def _cancel(move: Move, event: events.Cancel) -> None:
    progress, body = move.progress, move.progress.body
    has_finally_left = progress.outcome in (None, "failed") and body is not None and not body.has_ended
    if not has_finally_left or (progress.phase in ("new", "ready") and not (body and body.report_number)):
        REACTIONS[events.Cancel](move, event)
        return
    assert body is not None
    if event.descendants:
        move.effects.append(CancelDescendants())
    if body.cancel_reason is not None:
        return
    if not body.report_number and body.job is not None and not _has_been_claimed(move, body.job):
        finalizer.finish(move, "cancelled", event.reason)
        return
    stop_work(move, "its run was cancelled")
    body.cancel_reason = event.reason
    body.cleanup_limit = 2 * (progress.transitions + body.calls) + SPARE_CLEANUP_CALLS
    progress.phase, progress.is_paused, progress.outcome = "active", False, None
    move.deadline_in = None
    move.record("cancelling", detail=event.reason)
    announce(move)


def _has_been_claimed(move: Move, number: int) -> bool:
    if move.run.facts.calls is None:
        raise Missing(Needs(calls=[number]))
    return any(job.has_started for job in move.run.facts.calls)


def _pause(move: Move, event: events.Pause) -> None:
    if move.status == "compensating":
        raise InvalidTransition(f"Run {move.run.id} can't be paused: it is compensating.")
    REACTIONS[events.Pause](move, event)


def _resume(move: Move, event: events.Resume) -> None:
    is_inside = move.progress.is_paused and move.progress.phase == "active"
    REACTIONS[events.Resume](move, event)
    if is_inside:
        announce(move)


def _retry(move: Move, event: events.Retry) -> None:
    progress = move.progress
    if move.status == "failed" and progress.has_undone and event.is_direct:
        raise InvalidTransition(
            f"Run {move.run.id} can't be retried: its body made calls after it saw the failure, and those "
            "may have undone something. Fork it at an earlier result, or dispatch a new run."
        )
    if move.status == "failed" and not progress.has_undone and (body := progress.body) is not None:
        body.has_ended, body.reopening = False, body.reopening or {}
    REACTIONS[events.Retry](move, event)


class DurableBody(BodyStep, frozen=True, tag="durable"):
    reactions: ClassVar = REACTIONS | {
        BodyReport: _report,
        CallEnded: _job_ended,
        events.JobEnded: _job_ended,
        events.RunEnded: _run_ended,
        events.Timer: _timer,
        events.Cancel: _cancel,
        events.Pause: _pause,
        events.Resume: _resume,
        events.Retry: _retry,
    }
