"""A step that runs one handler."""

from queuety_async.values import codec
from queuety_async.workflows.engine.definition import StepFailed, Work
from queuety_async.workflows.engine.events import JobEnded, RunEvent
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.state import Patch, split
from queuety_async.workflows.engine.step import Done, Step


def output_of(move: Move, event: JobEnded) -> str:
    """A job's output. If it was buried, the run fails."""
    if event.output is None:
        raise StepFailed(f"The step {move.step_name!r} failed: {event.outcome.error}")
    return event.output


def done_with(patch: Patch) -> Done:
    jump = codec.decode(patch.pop("_next_step")) if "_next_step" in patch else None
    return Done(patch, None if jump is None else str(jump))


class Task(Step, frozen=True, tag="task"):
    work: Work

    def enter(self, move: Move) -> None:
        move.start(self.work, "step")

    def on(self, move: Move, event: RunEvent) -> Done | None:
        return done_with(split(output_of(move, event))) if isinstance(event, JobEnded) else None
