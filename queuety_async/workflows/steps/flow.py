"""Steps that only steer: a delay, a loop and an end."""

from collections.abc import Iterator

from queuety_async.values import codec
from queuety_async.workflows.engine.definition import StepFailed, Work
from queuety_async.workflows.engine.events import JobEnded, RunEvent, Timer
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.state import END
from queuety_async.workflows.engine.step import Done, Step
from queuety_async.workflows.steps.task import output_of


class Delay(Step, frozen=True, tag="delay"):
    seconds: float

    @property
    def spends(self) -> bool:
        return False

    def enter(self, move: Move) -> None:
        move.wake_in = self.seconds

    def on(self, move: Move, event: RunEvent) -> Done | None:
        return Done() if isinstance(event, Timer) else None


class End(Step, frozen=True, tag="end"):
    @property
    def spends(self) -> bool:
        return False

    def enter(self, move: Move) -> Done:
        return Done(jump=END)


class RepeatUntil(Step, frozen=True, tag="repeat_until"):
    target: str
    state_key: str | None = None
    expected: str = "true"
    condition: Work | None = None
    max_iterations: int | None = None

    @property
    def spends(self) -> bool:
        return self.condition is not None

    def targets(self) -> Iterator[str]:
        yield self.target

    def enter(self, move: Move) -> Done | None:
        if self.condition is None:
            # Checked before the jump is counted, or else retry() would count that jump a second time.
            move.guardrails.check_transition()
            return self._decide(move, move.value(self.state_key or ""))
        move.start(self.condition, "condition")
        return None

    def on(self, move: Move, event: RunEvent) -> Done | None:
        return (
            self._decide(move, codec.decode(output_of(move, event))) if isinstance(event, JobEnded) else None
        )

    def _decide(self, move: Move, value: object) -> Done:
        progress = move.progress
        loops = dict(progress.loops or {})
        jumps = loops.pop(progress.position, 0) + 1
        is_over = codec.is_same(value, codec.decode(self.expected))
        if not is_over and self.max_iterations is not None:
            if jumps > self.max_iterations:
                # Not a guardrail that set_limits can raise, so a signal that leads here fails the run too.
                raise StepFailed(str(move.guardrails.exceeded("max_iterations", self.max_iterations, jumps)))
            loops[progress.position] = jumps
        progress.loops = loops or None
        return Done(jump=None if is_over else self.target)
