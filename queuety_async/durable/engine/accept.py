"""Take a body's report: record its facts, check the run's limits, and start the calls that it asks for."""

from collections.abc import Sequence

import msgspec

from queuety_async.durable.engine.body_step import abandon_calls, announce, body_of, wake
from queuety_async.durable.engine.effects import (
    AwaitCalls,
    AwaitedCall,
    CancelCalls,
    DeleteArrivals,
    DeleteRecord,
    ResetAttempts,
)
from queuety_async.durable.engine.history import record_facts
from queuety_async.durable.engine.report import Accepted, BodyReport, BodyWaits, Failed, Stopped
from queuety_async.durable.replay.ending import Returned, StartedOver
from queuety_async.durable.replay.record import CallId, Started
from queuety_async.durable.requests import ChildRequest, JobRequest, OutsideRequest, RunWait
from queuety_async.values.text import storable
from queuety_async.workflows.engine import finalizer
from queuety_async.workflows.engine.definition import StepFailed
from queuety_async.workflows.engine.effects import NewJob, StartChildren
from queuety_async.workflows.engine.guardrails import MOST_ITEMS
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Missing, Needs

LARGEST_RECORD = 256 * 1024 * 1024
MOST_FACTS = 1_000_000
SPARE_CLEANUP_CALLS = 1000


def accept(move: Move, report: BodyReport) -> None:
    """A limit raises `BudgetExceeded` only after the facts are recorded, so a retry repeats none of them."""
    body = body_of(move)
    move.reply = accepted = Accepted(report, [])
    body.report_number += 1
    body.began_at, body.news_heard, body.reopening = report.began_at, report.news_heard, None
    move.progress.error = report.held and storable(report.held)
    record_facts(move, report.facts)
    if report.arrivals_read:
        move.effects.append(DeleteArrivals(list(report.arrivals_read)))
    for number in report.signals_taken:
        move.consume(number)
    for why in report.rejections:
        move.record("rejected", detail=storable(why))
    if report.job is not None:
        move.running_job = report.job
        if report.resets_attempts:
            move.effects.append(ResetAttempts(report.job[0]))
    then = report.then
    if isinstance(then, BodyWaits):
        if report.given_up:
            _give_up(move, list(report.given_up))
        is_paused = move.progress.is_paused
        check_room(move, 0 if is_paused else len(report.calls) + then.steps)
        if report.calls and not is_paused:
            accepted.started = _start(move, report.calls)
        _wait(move, report, then)
    elif then is None:
        if report.given_up:
            _give_up(move, list(report.given_up))
        check_room(move, 0)
    elif isinstance(then, Stopped):
        raise StepFailed(then.error, then.exceeded)
    else:
        _end(move, then)


def check_room(move: Move, more_calls: int) -> None:
    """Raise `BudgetExceeded` unless the run's limits leave room for these calls, beside those under way."""
    progress, body, guardrails = move.progress, body_of(move), move.guardrails
    under_way = progress.jobs + body.children + len(body.watched or ()) + more_calls
    if body.cleanup_limit is not None:
        # Like compensations, the calls of a cancelled body are made although a limit is spent. They have a
        # limit of their own, so that no `except CancelledError` can go on for ever.
        if (needed := progress.transitions + under_way) > body.cleanup_limit:
            raise guardrails.exceeded("the limit on calls after a cancel", body.cleanup_limit, needed)
        return
    if guardrails.limits or under_way > MOST_ITEMS or body.bytes > LARGEST_RECORD:
        guardrails.check("max_transitions", progress.transitions + under_way)
        guardrails.check("max_for_each_items", under_way, MOST_ITEMS)
        guardrails.check("max_state_bytes", body.bytes, LARGEST_RECORD)
    if body.length > MOST_FACTS:
        raise guardrails.exceeded("the length of a record without start_over()", MOST_FACTS, body.length)


def _give_up(move: Move, numbers: list[int]) -> None:
    """A child stays counted until it has ended. A job does not, unless it has just ended by itself."""
    progress, running = move.progress, move.run.facts.calls
    if running is None:
        raise Missing(Needs(calls=numbers))
    ended = {event.epoch for event in move.ended_jobs}
    for job in running:
        if job.number not in ended:
            progress.jobs -= 1
            progress.held_units -= job.cost_units
    move.effects.append(CancelCalls(numbers))


def _start(move: Move, calls: Sequence[tuple[CallId, OutsideRequest]]) -> list[Started]:
    """Start all of the calls, or none."""
    progress, body, guardrails = move.progress, body_of(move), move.guardrails
    children = cost_units = 0
    for _, request in calls:
        if isinstance(request, JobRequest):
            cost_units += request.spec.cost_units
        elif isinstance(request, ChildRequest):
            children += 1
    if body.cleanup_limit is None:
        guardrails.check_cost(cost_units)
        if children:
            guardrails.check("max_started_workflows", progress.started_workflows + children)
    if children:
        guardrails.count_descendants(children)
        progress.started_workflows += children
    new_ids = iter(move.new_ids(children) if children else ())
    alike: dict[object, StartChildren] = {}
    awaited: list[AwaitedCall] = []
    started = []
    for call, request in calls:
        number = body.calls = body.calls + 1
        started.append(fact := Started(call, number))
        if isinstance(request, JobRequest):
            progress.jobs += 1
            progress.held_units += request.spec.cost_units
            move.jobs.append(NewJob(request.spec, request.payload, number, None))
        elif isinstance(request, RunWait):
            awaited.append(AwaitedCall(request.run_id, number, request.is_child, is_new=False))
        else:
            fact.child_id = next(new_ids)
            awaited.append(AwaitedCall(fact.child_id, number, is_child=True, is_new=True))
            hash, tags = request.bundle.definition.hash, request.tags
            if (key := (hash, request.progress, request.account, str(tags))) not in alike:
                alike[key] = StartChildren(
                    [], hash, request.progress, "", [], account=request.account, tags=tags
                )
            effect = alike[key]
            effect.ids.append(fact.child_id)
            effect.own.append(request.payload)
    if awaited:
        body.children += sum([each.is_child for each in awaited])
        body.watched = [
            *(body.watched or ()),
            *(each.number for each in awaited if not each.is_child),
        ] or None
        progress.is_awaiting = True
        move.effects += [*alike.values(), AwaitCalls(awaited)]
    record_facts(move, started)
    return started


def _wait(move: Move, report: BodyReport, waiting: BodyWaits) -> None:
    progress, body = move.progress, body_of(move)
    body.waits_for, body.signals = waiting.name, waiting.signals
    if waiting.due != body.due:
        body.due, move.wake_in = waiting.due, waiting.due_in
    if waiting.signals and progress.unconsumed and progress.signals > report.signals_heard:
        announce(move)
    elif waiting.steps or body.news > body.news_heard:
        wake(move)


def _end(move: Move, ending: Returned | StartedOver | Failed) -> None:
    progress, body = move.progress, body_of(move)
    body.waits_for = None
    if body.cancel_reason is not None:
        has_failed = isinstance(ending, Failed) and not ending.is_cancellation
        end_cancelled(move, ending.error if isinstance(ending, Failed) and has_failed else None)
        return
    if isinstance(ending, Failed):
        body.has_ended, progress.has_undone = True, ending.again is None
        body.reopening = None if ending.again is None else msgspec.to_builtins({"again": ending.again})
        finalizer.finish(move, "failed", ending.error)
        return
    # The calls that are still counted as under way have been given up, so they take no room.
    abandon_calls(move, "the function no longer needed it")
    if isinstance(ending, Returned):
        body.bytes += len(ending.value.encode())
        check_room(move, 0)
        finalizer.finish(move, "completed")
        move.result = ending.value
        return
    check_room(move, 1)
    move.leave_step("the function started over")
    move.effects.append(DeleteRecord(through=progress.entries))
    move.new_state = ending.arguments
    progress.transitions += 1
    move.record_transition("started_over", 0, None)
    body.length = body.bytes = 0
    body.began_at = None
    wake(move)


def end_cancelled(move: Move, cleanup_error: str | None) -> None:
    reason = body_of(move).cancel_reason
    cause = reason if cleanup_error is None else f"{reason} Then its cleanup failed: {cleanup_error}"
    finalizer.finish(move, "cancelled", cause)
