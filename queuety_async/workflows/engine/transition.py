"""The pure function that moves a run. A worker and a web process call it alike."""

from collections.abc import Callable, Sequence
from typing import Any

from queuety_async.errors import BudgetExceeded, InvalidTransition, NeedsOtherCode
from queuety_async.jobs.outcome import Outcome
from queuety_async.values import codec
from queuety_async.values.text import brief
from queuety_async.workflows.engine import events, finalizer
from queuety_async.workflows.engine.definition import TREE_LIMITS, Definition, StepFailed
from queuety_async.workflows.engine.effects import CancelDescendants, DeleteMessages, LimitTree, StoreSignal
from queuety_async.workflows.engine.events import RunEvent
from queuety_async.workflows.engine.move import Guards, Move
from queuety_async.workflows.engine.run import NO_FACTS, ExceededLimit, Run
from queuety_async.workflows.engine.step import Done, Step

INBOX_PAGE = 5000
MOST_STEPS_AT_ONCE = 100
CANCELLED_FROM_ABOVE = "A run above it was cancelled or failed."


def transition(
    definition: Definition,
    run: Run,
    happened: Sequence[RunEvent],
    guards: Guards,
    spare_ids: Sequence[int] = (),
) -> Move:
    """The run's next revision and its effects, after the events that were waiting for it and then `happened`.

    Raises `Missing` for what it needs loaded, `InvalidTransition` for what a caller can't do now, and
    `BudgetExceeded` for a signal that would pass a limit. Any other violation fails the run.
    """
    move = Move(definition, run, guards, spare_ids)
    if run.facts is not NO_FACTS:
        waiting = _waiting_events(move)
        # A `Fail` goes first, since the events that are waiting are those whose move can't be stored.
        is_failing = bool(happened) and isinstance(happened[0], events.Fail)
        happened = [*happened, *waiting] if is_failing else [*waiting, *happened]
    reactions = definition.steps[0].reactions if definition.is_durable else REACTIONS
    for event in happened:
        try:
            reactions[type(event)](move, event)
        except (BudgetExceeded, StepFailed) as error:
            if isinstance(event, events.Signal) and isinstance(error, BudgetExceeded):
                raise
            _fail(move, error)
    return move


def _fail(move: Move, error: BudgetExceeded | StepFailed) -> None:
    exceeded = error.exceeded if isinstance(error, StepFailed) else ExceededLimit.of(error)
    if exceeded is not None and exceeded.budget in TREE_LIMITS:
        move.progress.exceeded = exceeded
    finalizer.finish(move, "failed", str(error))


def _current_step(move: Move) -> Step:
    step: Step = move.definition.steps[move.progress.position]
    return step


def _waiting_events(move: Move) -> list[RunEvent]:
    """The events that are in the run's inbox, and those of its timer and deadline if they have passed."""
    facts = move.run.facts
    found: list[RunEvent] = []
    for message in facts.inbox or ():
        match message.kind:
            case "ended":
                assert message.epoch is not None and message.other_id and message.other_status
                found.append(events.RunEnded(message.epoch, message.other_id, message.other_status))
            case "cancel" | "cancel_tree" as kind:
                found.append(events.Cancel(CANCELLED_FROM_ABOVE, kind == "cancel_tree", is_direct=False))
            case "retry":
                found.append(events.Retry(is_direct=False))
            case "tell_waiters":
                pass  # Every move of an ended run does that.
            case _:
                raise NeedsOtherCode(f"A later release has sent it a message of the kind {message.kind!r}.")
    if facts.inbox:
        ids = [message.id for message in facts.inbox]
        move.effects.append(DeleteMessages(ids, has_more=len(ids) == INBOX_PAGE))
    if facts.is_overdue:
        found.append(events.Overdue())
    if facts.is_due:
        move.wake_in = None
        found.append(events.Start() if move.progress.phase == "new" else events.Timer(move.progress.epoch))
    return found


def _proceed(move: Move, done: Done | None = None) -> None:
    """Complete the step that is done, and enter steps until one waits."""
    progress = move.progress
    for _ in range(MOST_STEPS_AT_ONCE):
        if done is not None:
            _complete(move, done)
        if progress.phase != "ready":
            return
        if progress.position == len(move.definition.steps):
            finalizer.finish(move, "completed")
            return
        if progress.is_paused:
            return
        step = _current_step(move)
        if step.spends:
            move.guardrails.check_transition()
        progress.phase = "active"
        progress.epoch += 1
        done = step.enter(move)
    if done is not None:
        # A loop of steps that never wait must not hold up the worker, so the run goes on in a later move.
        _complete(move, done)
        move.wake_in = 0


def _complete(move: Move, done: Done) -> None:
    progress, step = move.progress, move.step
    if not step.spends:
        move.guardrails.check_transition()
    position = progress.position + 1 if done.jump is None else move.definition.positions.get(done.jump)
    if position is None:
        move.refused_output = done.patch
        raise StepFailed(
            f"The step {step.name!r} asked for the next step {brief(done.jump)}, "
            "but there is none of that name."
        )
    move.merge(done.patch, step.forget)
    move.leave_step("its step was settled without it")
    progress.transitions += 1
    forgotten = codec.dump(step.forget) if step.forget else None
    move.record_transition("transition", position, done.patch, forgotten=forgotten, detail=done.detail)
    progress.phase, progress.position, progress.tally, progress.last_child = "ready", position, None, None


def _pass_to_step(move: Move, event: RunEvent) -> None:
    if (done := _current_step(move).on(move, event)) is not None:
        _proceed(move, done)


def _start(move: Move, _: events.Start) -> None:
    if move.progress.phase != "new":
        return
    move.progress.phase = "ready"
    if move.progress.transitions:
        move.record_transition("forked", move.progress.position, None)
    _create_own_tree(move)
    move.deadline_in = move.deadline
    _check_state_and_proceed(move)


def _create_own_tree(move: Move) -> None:
    if move.guardrails.needs_own_tree():
        move.guardrails.create_tree(*move.new_ids(1))


def _check_state_and_proceed(move: Move) -> None:
    """Nothing else checks the size of a child's first state, so a retry must check it again."""
    if move.run.state_bytes is not None:
        move.guardrails.check_state(move.run.state_bytes)
    _proceed(move)


def _job_ended(move: Move, event: events.JobEnded) -> None:
    progress, outcome = move.progress, event.outcome
    if event.epoch != progress.epoch or not progress.jobs:
        move.outcomes.append(
            Outcome(
                id=outcome.id,
                claim=outcome.claim,
                status="cancelled",
                error="it was no longer needed",
            )
        )
        return
    move.outcomes.append(outcome)
    move.ended_jobs.append(event)
    progress.jobs -= 1
    if progress.ending is not None:
        finalizer.cleanup_ended(move, progress.ending, event)
        return
    progress.held_units -= event.cost_units
    if event.output is not None:
        progress.cost_units += event.cost_units
    if event.is_fatal:
        raise StepFailed(f"The step {move.step_name!r} failed: {outcome.error}", event.exceeded)
    _pass_to_step(move, event)


def _wait_ended(move: Move, event: events.Timer | events.RunEnded) -> None:
    if event.epoch == move.progress.epoch:
        if move.progress.phase == "active":
            _pass_to_step(move, event)
        elif move.progress.ending is not None and move.progress.is_awaiting:
            finalizer.child_ended(move, move.progress.ending)
        else:
            _proceed(move)


def _overdue(move: Move, _: events.Overdue) -> None:
    move.deadline_in = None
    if move.progress.phase != "ended":
        raise StepFailed(
            f"must_complete_within is {move.deadline:g} seconds, and they ran out at {move.step_name!r}."
        )


def _cannot_be_stored(move: Move, event: events.Fail) -> None:
    if move.progress.phase != "ended":
        if move.progress.phase == "new":
            _create_own_tree(move)  # retry() doesn't, and must not leave the run without its tree limits.
        raise StepFailed(event.reason)


def _signal(move: Move, event: events.Signal) -> None:
    progress = move.progress
    if move.run.facts.has_signal_key:
        return
    _refuse_if_ended(move, f"take {event.name!r}")
    progress.signals += 1
    progress.unconsumed += 1
    move.new_signal = StoreSignal(progress.signals, event.name, event.payload, event.key, is_consumed=False)
    move.effects.append(move.new_signal)
    move.record("event" if move.definition.is_machine else "signal", detail=event.name)
    if progress.phase == "active":
        _pass_to_step(move, event)


def _cancel(move: Move, event: events.Cancel) -> None:
    if event.descendants:
        move.effects.append(CancelDescendants())
    if move.progress.phase != "ended":
        finalizer.finish(move, "cancelled", event.reason)
    elif event.is_direct and not event.descendants and move.status not in ("cancelled", "compensating"):
        _refuse_if_ended(move, "be cancelled")


def _pause(move: Move, _: events.Pause) -> None:
    _refuse_if_ended(move, "be paused")
    if not move.progress.is_paused:
        move.progress.is_paused = True
        move.record("paused")


def _resume(move: Move, _: events.Resume) -> None:
    _refuse_if_ended(move, "be resumed")
    if move.progress.is_paused:
        move.progress.is_paused = False
        move.record("resumed")
        _proceed(move)


def _retry(move: Move, event: events.Retry) -> None:
    progress = move.progress
    if not event.is_direct and (move.status != "failed" or progress.has_undone):
        return
    if move.status != "failed":
        raise InvalidTransition(f"Run {move.run.id} can't be retried: it is {move.status}, not failed.")
    if progress.has_undone:
        raise InvalidTransition(
            f"Run {move.run.id} can't be retried: its steps were compensated. Dispatch a new run."
        )
    progress.phase = "ready"
    progress.outcome = progress.error = progress.exceeded = None
    move.deadline_in = move.deadline
    move.record("retried")
    _check_state_and_proceed(move)


def _set_limits(move: Move, event: events.SetLimits) -> None:
    if move.status in ("completed", "cancelled"):
        _refuse_if_ended(move, "change its limits")
    if of_tree := {budget: limit for budget, limit in event.limits.items() if budget in TREE_LIMITS}:
        trees = move.guardrails.trees
        if not trees:
            raise InvalidTransition(
                f"Run {move.run.id} has no tree limit to change. Its definition must declare one."
            )
        if trees[-1] is move.guardrails.new_tree:
            for budget, limit in of_tree.items():
                setattr(trees[-1], budget, limit)
        else:
            move.effects.append(LimitTree(trees[-1].id, of_tree))
    move.progress.limits = (move.progress.limits or {}) | event.limits
    move.record("limits", detail=", ".join(f"{budget}={limit}" for budget, limit in event.limits.items()))


def _refuse_if_ended(move: Move, action: str) -> None:
    if move.progress.phase == "ended":
        noun = "Machine" if move.definition.is_machine else "Run"
        raise InvalidTransition(f"{noun} {move.run.id} can't {action}: it is {move.status}.")


REACTIONS: dict[type[RunEvent], Callable[[Move, Any], None]] = {
    events.Start: _start,
    events.JobEnded: _job_ended,
    events.RunEnded: _wait_ended,
    events.Timer: _wait_ended,
    events.Overdue: _overdue,
    events.Fail: _cannot_be_stored,
    events.Signal: _signal,
    events.Cancel: _cancel,
    events.Pause: _pause,
    events.Resume: _resume,
    events.Retry: _retry,
    events.SetLimits: _set_limits,
}
