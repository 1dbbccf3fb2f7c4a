"""The one way in which a run ends: stop its work, undo its steps, run its hook, and say so."""

import msgspec

from queuety_async.values import codec
from queuety_async.values.text import storable
from queuety_async.workflows.engine.definition import StepFailed
from queuety_async.workflows.engine.effects import CancelChild
from queuety_async.workflows.engine.events import JobEnded
from queuety_async.workflows.engine.move import CLEAR, Move
from queuety_async.workflows.engine.run import Ending

HOOK = -1


def finish(move: Move, outcome: str, cause: str | None = None) -> None:
    progress, definition = move.progress, move.definition
    if definition.is_machine:
        _reject_kept_events(move)
    if (child := progress.child) is not None:
        move.effects.append(CancelChild([child]))
    move.leave_step(f"its run {outcome if outcome != 'cancelled' else 'was cancelled'}")
    progress.phase, progress.is_paused, progress.trigger = "ended", False, None
    if definition.deadline is not None:
        move.deadline_in = CLEAR
    if cause is None:
        progress.outcome = outcome
        if progress.own_keys is not None:
            own = {codec.decode(key) for key in progress.own_keys}
            move.result = codec.dump({key: value for key, value in move.state.items() if key in own})
        return
    progress.error = storable(cause)
    move.record(
        outcome,
        detail=progress.error,
        refused_output=(move.refused_output and codec.dump(move.refused_output)) or None,
    )
    hook = definition.on_failure if outcome == "failed" else definition.on_cancel
    progress.ending = Ending(outcome, progress.error, [*([HOOK] if hook else []), *(progress.to_undo or ())])
    progress.has_undone, progress.to_undo = progress.has_undone or bool(progress.to_undo), None
    if child is not None and move.step.has_undo:
        # The child's steps are the newest, so they are undone first.
        progress.epoch += 1
        move.await_runs([child])
    else:
        _undo_next(move, progress.ending)


def child_ended(move: Move, ending: Ending) -> None:
    move.leave_step("its child ended")
    _undo_next(move, ending)


def _reject_kept_events(move: Move) -> None:
    for number, name, _ in move.signals():
        move.consume(number)
        move.record("rejected", detail=f"The event {name!r} came too late: the machine has ended.")


def undone(move: Move, ending: Ending, event: JobEnded) -> None:
    _note(move, ending, event.outcome.error)
    _undo_next(move, ending)


def _undo_next(move: Move, ending: Ending) -> None:
    definition = move.definition
    while ending.left:
        position = ending.left[-1]
        hook = definition.on_failure if ending.outcome == "failed" else definition.on_cancel
        work = hook if position == HOOK else definition.steps[position].compensate
        assert work is not None
        try:
            spec = move.spec(work, "undo")
        except StepFailed as error:
            _note(move, ending, str(error))
            continue
        move.progress.epoch += 1
        # Scheduled, not pending: promote_jobs holds it until the handlers that were cancelled have stopped.
        move.add_job(
            msgspec.structs.replace(spec, delay=0.0, step_name=_name(move, ending)), codec.dump(ending.cause)
        )
        return
    move.progress.ending, move.progress.outcome = None, ending.outcome


def _name(move: Move, ending: Ending) -> str:
    position = ending.left[-1]
    if position == HOOK:
        return "on_failure" if ending.outcome == "failed" else "on_cancel"
    return str(move.definition.steps[position].name)


def _note(move: Move, ending: Ending, error: str | None) -> None:
    name = _name(move, ending)
    kind = "hook" if ending.left.pop() == HOOK else "compensation"
    move.record(f"{kind}_failed" if error else kind, detail=error)
    move.entries[-1].step_name = name
    if error:
        move.progress.error = storable(
            f"{move.progress.error} Then the {kind} of {name!r} was buried: {error}", 16_000
        )
