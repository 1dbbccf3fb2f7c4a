"""A machine's state, as a kind of step."""

from collections.abc import Iterator
from typing import Any

import msgspec

from queuety_async.errors import InvalidTransition
from queuety_async.values import codec
from queuety_async.values.text import brief, described, storable
from queuety_async.workflows.engine import events, finalizer
from queuety_async.workflows.engine.definition import StepFailed, Work
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Missing, Progress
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
            done = self._fire(move, event.name, event.payload)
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

    def _try(self, move: Move, name: str, payload: str) -> Done | str:
        """`_fire` for when no caller is there to be told: it gives the refusal's text."""
        try:
            return self._fire(move, name, payload)
        except Missing:
            raise
        except InvalidTransition as refusal:
            return storable(str(refusal))
        except Exception as error:
            return f"A guard of {self.name!r} failed: {described(error)}"

    def _fire(self, move: Move, name: str, payload: str) -> Done:
        edges = [edge for edge in self.edges if edge.event == name]
        for edge in edges:
            if edge.guard is not None and edge.guard not in move.guards:
                raise InvalidTransition(
                    f"The guard {edge.guard!r} is not known here. Import it where events are sent."
                )
            if edge.guard is None or move.guards[edge.guard](codec.dump(move.state), name, payload):
                return _go(move, edge.target, name, payload)
        allowed = ", ".join(dict.fromkeys(edge.event for edge in self.edges)) or "none"
        why = "no guard passed for" if edges else "there is no transition for"
        raise InvalidTransition(
            f"In the state {self.name!r}, {why} the event {brief(name)}. The events allowed are: {allowed}."
        )


def _go(move: Move, target: str, name: str, payload: str = "{}") -> Done:
    move.progress.trigger = codec.dump({"name": name, "payload": msgspec.Raw(payload)})
    return Done(split(payload), target, f"{name} -> {target}")
