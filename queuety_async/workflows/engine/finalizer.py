"""The one way in which a run ends: stop its work, undo its steps, run its hook, and take its final status."""

import msgspec

from queuety_async.values import codec
from queuety_async.values.text import storable
from queuety_async.workflows.engine.definition import Definition, StepFailed, Work
from queuety_async.workflows.engine.effects import CancelChild
from queuety_async.workflows.engine.events import JobEnded
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Ending


def finish(move: Move, outcome: str, cause: str | None = None) -> None:
    """End the run. Only a run that completes has no `cause`."""
    progress, definition = move.progress, move.definition
    if definition.is_machine:
        _reject_kept_events(move)
    if (child := progress.child) is not None:
        move.effects.append(CancelChild(child))
    reason = f"its run {outcome if outcome != 'cancelled' else 'was cancelled'}"
    if definition.is_durable:
        definition.steps[0].stop(move, reason)
    move.leave_step(reason)
    progress.phase, progress.is_paused, progress.trigger = "ended", False, None
    if move.deadline is not None:
        move.deadline_in = None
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
    has_hook = _hook(definition, outcome) is not None
    progress.ending = Ending(outcome, progress.error, list(progress.to_undo or ()), has_hook)
    progress.has_undone, progress.to_undo = progress.has_undone or bool(progress.to_undo), None
    if child is not None and move.step.has_undo:
        # The child's steps are the newest, so they are undone first.
        progress.epoch += 1
        move.await_runs([child])
    else:
        _start_next_cleanup(move, progress.ending)


def child_ended(move: Move, ending: Ending) -> None:
    move.leave_step("its child ended")
    _start_next_cleanup(move, ending)


def cleanup_ended(move: Move, ending: Ending, event: JobEnded) -> None:
    _record_cleanup(move, ending, event.outcome.error)
    _start_next_cleanup(move, ending)


def _reject_kept_events(move: Move) -> None:
    for event in move.signals():
        move.consume(event.number)
        move.record("rejected", detail=f"The event {event.name!r} came too late: the machine has ended.")


def _hook(definition: Definition, outcome: str) -> Work | None:
    return definition.on_failure if outcome == "failed" else definition.on_cancel


def _next_cleanup(definition: Definition, ending: Ending) -> tuple[str, Work]:
    """The name and the work of the newest compensation that is left, or else of the hook."""
    if ending.left:
        step = definition.steps[ending.left[-1]]
        return step.name, step.compensate
    hook = _hook(definition, ending.outcome)
    assert hook is not None
    return "on_failure" if ending.outcome == "failed" else "on_cancel", hook


def _start_next_cleanup(move: Move, ending: Ending) -> None:
    while ending.left or ending.has_hook_left:
        name, work = _next_cleanup(move.definition, ending)
        try:
            spec = move.spec(work, "undo")
        except StepFailed as error:
            _record_cleanup(move, ending, str(error))
            continue
        move.progress.epoch += 1
        # A delay of 0 makes the job scheduled, not pending. promote_jobs then holds it back until the
        # handlers that the run cancelled have stopped.
        move.add_job(msgspec.structs.replace(spec, delay=0.0, step_name=name), codec.dump(ending.cause))
        return
    move.progress.ending, move.progress.outcome = None, ending.outcome


def _record_cleanup(move: Move, ending: Ending, error: str | None) -> None:
    name, _ = _next_cleanup(move.definition, ending)
    kind = "compensation" if ending.left else "hook"
    if ending.left:
        ending.left.pop()
    else:
        ending.has_hook_left = False
    move.record(f"{kind}_failed" if error else kind, detail=error)
    move.entries[-1].step_name = name
    if error:
        move.progress.error = storable(
            f"{move.progress.error} Then the {kind} of {name!r} was buried: {error}", 16_000
        )
