"""What every kind of step does when its run reaches it."""

import msgspec

from queuety_async.workflows.engine.definition import DeclaredStep
from queuety_async.workflows.engine.events import RunEvent
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.state import Patch


class Done(msgspec.Struct):
    """A step has completed: merge `patch`, then go to the step named `jump`, or else to the next."""

    patch: Patch | None = None
    jump: str | None = None
    detail: str | None = None


class Step(DeclaredStep, frozen=True):
    """A kind of step is a subclass with a tag. Its methods are pure: they act only on the move."""

    def enter(self, move: Move) -> Done | None:
        """Begin the step. `None` means that it waits for an event."""
        return Done()

    def on(self, move: Move, event: RunEvent) -> Done | None:
        """Handle an event that arrived while the step waits. `None` means that it goes on waiting."""
        return None
