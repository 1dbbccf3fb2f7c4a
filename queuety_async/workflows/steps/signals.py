"""Steps that wait for signals."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Raw

from queuety_async.values import codec
from queuety_async.workflows.engine.definition import StepFailed
from queuety_async.workflows.engine.events import RunEvent, Signal, Timer
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import KeptSignal, Progress
from queuety_async.workflows.engine.state import Patch, raw, split
from queuety_async.workflows.engine.step import Done, Step


class WaitForSignals(Step, frozen=True, tag="wait_for_signals"):
    signals: tuple[str, ...]
    mode: Literal["all", "any"] = "all"
    result_key: str | None = None
    match_payload: str | None = None
    correlation_key: str | None = None
    timeout: float | None = None
    on_timeout: str | None = None

    @property
    def spends(self) -> bool:
        return False

    def status(self, progress: Progress) -> str:
        return "waiting_for_signal"

    def targets(self) -> Iterator[str]:
        return iter(() if self.on_timeout is None else (self.on_timeout,))

    def enter(self, move: Move) -> Done | None:
        if self.correlation_key is not None and self.correlation_key not in move.state:
            raise StepFailed(
                f"The step {self.name!r} correlates on {self.correlation_key!r}, "
                "but the state has no such key."
            )
        if self.timeout is not None:
            move.wake_in = self.timeout
        return self._take(move)

    def on(self, move: Move, event: RunEvent) -> Done | None:
        if isinstance(event, Timer):
            if self.on_timeout is None:
                raise StepFailed(
                    f"The step {self.name!r} timed out after {self.timeout:g} seconds without its signal."
                )
            return Done(jump=self.on_timeout, detail="timed out")
        return (
            self._take(move)
            if isinstance(event, Signal) and self._matches(move, event.name, event.payload)
            else None
        )

    def outcome(self, payloads: Patch) -> Raw:
        return raw(payloads)

    def _take(self, move: Move) -> Done | None:
        found: dict[str, KeptSignal] = {}
        for signal in move.signals():
            if signal.name not in found and self._matches(move, signal.name, signal.payload):
                found[signal.name] = signal
                if self.mode == "any" or len(found) == len(self.signals):
                    break
        else:
            return None
        value = self.outcome({name: Raw(found[name].payload) for name in self.signals if name in found})
        patch = split(value) if self.result_key is None else {self.result_key: value}
        if move.new_signal is None:
            # If a limit fails the run here, its early signals must still be there for retry().
            move.guardrails.check_transition()
            move.check_merge(patch, self.forget)
        for signal in found.values():
            move.consume(signal.number)
        return Done(patch)

    def _matches(self, move: Move, name: str, payload: str) -> bool:
        if name not in self.signals:
            return False
        if self.match_payload is not None and not _is_subset(
            codec.decode(self.match_payload), codec.decode(payload)
        ):
            return False
        if self.correlation_key is None:
            return True
        theirs = split(payload).get(self.correlation_key)
        return theirs is not None and codec.is_same(codec.decode(theirs), move.value(self.correlation_key))


class WaitForSignal(WaitForSignals, frozen=True, tag="wait_for_signal"):
    def outcome(self, payloads: Patch) -> Raw:
        return payloads[self.signals[0]]


def _is_subset(part: Any, whole: Any) -> bool:
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(key in whole and _is_subset(value, whole[key]) for key, value in part.items())
    return codec.is_same(part, whole)
