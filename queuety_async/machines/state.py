"""A machine's state, as a kind of step."""

from collections.abc import Iterator
from typing import Any

import msgspec

from queuety_async.errors import InvalidTransition, NeedsOtherCode
from queuety_async.values import codec
from queuety_async.values.text import brief, described, storable
from queuety_async.workflows.compatibility import unknown_guard
from queuety_async.workflows.engine import events, finalizer
from queuety_async.workflows.engine.definition import Definition, StepFailed, Work
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Progress
from queuety_async.workflows.engine.state import split
from queuety_async.workflows.engine.step import Done, Step


class Event(msgspec.Struct, frozen=True):
    """What led to a state. Besides those sent, there are `start`, `timeout`, and `error` with its text."""

    name: str
    payload: dict[str, Any] = {}


class Edge(msgspec.Struct, frozen=True, omit_defaults=True):
    event: str
    target: str
    guard: str | None = None


class MachineState(Step, frozen=True, tag="state"):
    edges: tuple[Edge, ...] = ()
    terminal: str | None = None
    action: Work | None = None
    on_error: str | None = None
    after: tuple[float, str] | None = None

    @property
    def spends(self) -> bool:
        """Its transition is the one that leaves it."""
        return False

    def status(self, progress: Progress) -> str:
        return "running" if progress.jobs else "waiting_event"

    def targets(self) -> Iterator[str]:
        yield from (edge.target for edge in self.edges)
        yield from (target for target in (self.on_error, self.after and self.after[1]) if target)

    def guards_after_action(self, definition: Definition) -> set[str]:
        """The guards that the move at the end of its action may ask, on its way to the next action."""
        guards, seen, states = set(), {self.name}, [self]
        for state in states:
            guards |= {edge.guard for edge in state.edges if edge.guard is not None}
            for name in set(state.targets()) - seen:
                seen.add(name)
                if (target := definition.steps[definition.positions[name]]).action is None:
                    states.append(target)
        return guards

    def enter(self, move: Move) -> Done | None:
        trigger, move.progress.trigger = move.progress.trigger, None
        if self.terminal is not None:
            cause = None if self.terminal == "completed" else f"It reached the state {self.name!r}."
            finalizer.finish(move, self.terminal, cause)
            return None
        if self.action is None:
            return self._wait(move)
        move.start(self.action, "action", trigger or '{"name":"start"}')
        return None

    def on(self, move: Move, event: events.RunEvent) -> Done | None:
        if isinstance(event, events.JobEnded):
            return self._acted(move, event)
        if isinstance(event, events.Timer) and self.after is not None:
            return _go(move, self.after[1], "timeout")
        if isinstance(event, events.Signal) and not move.progress.jobs:
            done = self._fire_for_sender(move, event)
            move.consume(move.progress.signals)
            return done
        return None

    def _acted(self, move: Move, event: events.JobEnded) -> Done | None:
        error = event.outcome.error
        if event.output is not None:
            patch = split(event.output)
            name = codec.decode(patch.pop("_event", b"null"))
            move.merge(patch)
            move.record("action", patch=patch)
            if name is None:
                return self._wait(move)
            done = self._try(move, name, "{}")
            if isinstance(done, Done):
                return done
            error = done
        if self.on_error is None:
            raise StepFailed(f"The action of {self.name!r} failed: {error}")
        done = _go(move, self.on_error, "error", codec.dump({"error": error}))
        return Done(None, done.jump, f"error: {error}")

    def _wait(self, move: Move) -> Done | None:
        """Take the events that were kept during an action, in order, or else wait for one."""
        for kept in move.signals():
            move.consume(kept.number)
            done = self._try(move, kept.name, kept.payload)
            if isinstance(done, Done):
                return done
            move.record("rejected", detail=done)
        if self.after is not None:
            move.wake_in = self.after[0]
        return None

    def _fire_for_sender(self, move: Move, event: events.Signal) -> Done:
        try:
            return self._fire(move, event)
        except NeedsOtherCode:
            missing = next(
                edge.guard
                for edge in self.edges
                if edge.event == event.name and edge.guard is not None and edge.guard not in move.guards
            )
            raise InvalidTransition(
                f"The guard {missing!r} is not known here. Import it where events are sent."
            ) from None

    def _try(self, move: Move, name: str, payload: str) -> Done | str:
        """`_fire` for when no sender is there to be told. It returns the text of a refusal."""
        try:
            return self._fire(move, events.Signal(name, payload))
        except InvalidTransition as refusal:
            return storable(str(refusal))

    def _passes(self, move: Move, guard: str, event: events.Signal) -> bool:
        if guard not in move.guards:
            raise unknown_guard(guard)
        state = codec.dump(move.state)
        verdicts = event.verdicts = event.verdicts or {}
        if (guard, state) not in verdicts:
            try:
                verdicts[guard, state] = move.guards[guard](state, event.name, event.payload)
            except Exception as error:
                verdicts[guard, state] = error
        if isinstance(verdict := verdicts[guard, state], Exception):
            raise InvalidTransition(
                f"A guard of {self.name!r} failed: {described(verdict)} "
                f"(the guard {guard!r}, for the event {brief(event.name)})"
            ) from verdict
        return verdict

    def _fire(self, move: Move, event: events.Signal) -> Done:
        name = event.name
        edges = [edge for edge in self.edges if edge.event == name]
        for edge in edges:
            if edge.guard is None or self._passes(move, edge.guard, event):
                return _go(move, edge.target, name, event.payload)
        allowed = ", ".join(dict.fromkeys(edge.event for edge in self.edges)) or "none"
        why = "no guard passed for" if edges else "there is no transition for"
        raise InvalidTransition(
            f"In the state {self.name!r}, {why} the event {brief(name)}. The events allowed are: {allowed}."
        )


def _go(move: Move, target: str, name: str, payload: str = "{}") -> Done:
    move.progress.trigger = codec.dump({"name": name, "payload": msgspec.Raw(payload)})
    return Done(split(payload), target, f"{name} -> {target}")
