"""The state machine builder."""

from typing import Any, Literal, Self, Unpack

import msgspec

from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.options import WorkOptions, one_of
from queuety_async.machines.guard import Guard
from queuety_async.machines.handle import MachineHandle
from queuety_async.machines.state import Edge, MachineState
from queuety_async.recording import recorded_in_bodies
from queuety_async.store.database import AnyConnection
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, seconds
from queuety_async.workflows.building.blueprint import Blueprint
from queuety_async.workflows.building.step_handler import ValueStep, work
from queuety_async.workflows.engine.state import END
from queuety_async.workflows.storage.dispatch import dispatch_run


@recorded_in_bodies
class Machine(Blueprint):
    """A state machine's definition. `on`, `after` and `action` apply to the state last declared."""

    async def dispatch(
        self, state: object = None, *, connection: AnyConnection = None, detached: bool = False
    ) -> MachineHandle:
        """Start a machine in its first state, with `state` as its data.

        If a handler starts it, it joins that handler's tree, unless it is `detached`.
        """
        run = await dispatch_run(self._registry, self._call(state, connection, detached))
        return MachineHandle(self._registry, run.id, created=run.is_new)

    def state(
        self, name: str, *, terminal: Literal["completed", "failed", "cancelled"] | None = None
    ) -> Self:
        """Declare a state. The first is the initial one, and entering a terminal one ends the machine."""
        states = self._draft.definition.steps
        if checked_name(name, "a state's name") in (END, *(state.name for state in states)):
            raise InvalidDefinition(f"{self.name!r} already has a state named {name!r}. Declare each once.")
        ending = (
            None
            if terminal is None
            else one_of(terminal, f"terminal of {name!r}", ("completed", "failed", "cancelled"))
        )
        return self._changed(steps=(*states, MachineState(name=name, terminal=ending)))

    def on(self, event: str, target: str, *, guard: Guard[Any] | None = None) -> Self:
        """Go to `target` on `event`, if `guard(state, event)` passes. The first that passes is taken."""
        if guard is not None and not isinstance(guard, Guard):
            raise InvalidDefinition(f"{guard!r} is not a guard. Decorate the function with @app.guard.")
        last = self._last("on")
        if any(edge.event == event and edge.guard is None for edge in last.edges):
            raise InvalidDefinition(
                f"In {last.name!r}, {event!r} already has a transition with no guard, "
                "so another is never taken. Put the guarded ones first."
            )
        edge = Edge(
            checked_name(event, "an event's name"),
            checked_name(target, "a target"),
            guard.name if guard else None,
        )
        return self._amended(edges=(*last.edges, edge))

    def after(self, duration: Duration, target: str) -> Self:
        """Go to `target` once the state has waited this long for an event."""
        self._last("after", once=True)
        return self._amended(after=(seconds(duration, "after"), checked_name(target, "a target")))

    def action(self, step: ValueStep, *, on_error: str | None = None, **options: Unpack[WorkOptions]) -> Self:
        """Run `step(state, event)` on entry. Its output is merged, and `_event` in it fires a transition."""
        self._last("action", once=True)
        target = None if on_error is None else checked_name(on_error, "on_error")
        return self._amended(action=work(step, "action", options), on_error=target)

    def _last(self, method: str, *, once: bool = False) -> MachineState:
        states = self._draft.definition.steps
        if not states or states[-1].terminal is not None:
            raise InvalidDefinition(
                f"In {self.name!r}, .{method}() must follow a .state() that is not terminal."
            )
        last: MachineState = states[-1]
        if once and getattr(last, method) is not None:
            raise InvalidDefinition(f"The state {last.name!r} can have only one .{method}().")
        return last

    def _amended(self, **fields: Any) -> Self:
        *earlier, last = self._draft.definition.steps
        return self._changed(steps=(*earlier, msgspec.structs.replace(last, **fields)))
