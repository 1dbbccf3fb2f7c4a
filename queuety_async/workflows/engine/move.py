"""One run's next revision in the making, with the means that steps have to shape it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from queuety_async.errors import InvalidPayload
from queuety_async.jobs.options import Spec
from queuety_async.jobs.outcome import Outcome
from queuety_async.values import codec
from queuety_async.workflows.engine import guardrails
from queuety_async.workflows.engine.definition import Definition, Step, StepFailed, Work
from queuety_async.workflows.engine.effects import (
    AwaitRuns,
    CancelJobs,
    ConsumeSignals,
    Effect,
    Entry,
    StartChildren,
    StopWaiting,
    StoreSignal,
)
from queuety_async.workflows.engine.events import JobEnded
from queuety_async.workflows.engine.run import Missing, Run, Tree, read_progress
from queuety_async.workflows.engine.state import Patch, split, split_list

Guards = Mapping[str, Callable[[str, str, str], bool]]
CLEAR = -1.0
_encode = msgspec.json.encode


class Move:
    """Nothing here does I/O or changes the snapshot that it began from."""

    wake_in: float | None = None
    deadline_in: float | None = None
    new_state: str | None = None
    result: str | None = None
    refused_output: Patch | None = None
    planted: Tree | None = None
    new_descendants = 0
    new_signal: StoreSignal | None = None
    _state: Patch | None = None
    _ids_used = 0
    _consumed: frozenset[int] = frozenset()

    def __init__(self, definition: Definition, run: Run, guards: Guards, spare_ids: Sequence[int]) -> None:
        self.definition = definition
        self.run = run
        self.guards = guards
        self.progress = progress = read_progress(run.progress)
        self.limits: Mapping[str, int | None] = (
            definition.limits | progress.limits if progress.limits else definition.limits
        )
        self.trees: Sequence[Tree] = run.facts.trees or ()
        self.entries: list[Entry] = []
        self.jobs: list[tuple[Spec, str, int, int | None]] = []
        self.ended_jobs: list[JobEnded] = []
        self.outcomes: list[Outcome] = []
        self.effects: list[Effect] = []
        self._spare_ids = spare_ids
        self._to_undo = progress.to_undo
        self._before = (progress.cost_units, progress.held_units, progress.unconsumed)

    @property
    def step(self) -> Step:
        step: Step = self.definition.steps[self.progress.position]
        return step

    @property
    def step_name(self) -> str | None:
        return self.step.name if self.progress.position < len(self.definition.steps) else None

    @property
    def status(self) -> str:
        progress = self.progress
        if progress.outcome is not None:
            return progress.outcome
        if progress.ending is not None:
            return "compensating"
        if progress.is_paused:
            return "paused"
        return self.step.status(progress) if progress.phase == "active" else "running"

    @property
    def cost_change(self) -> tuple[int, int]:
        """How much the completed cost and the held cost have grown in this move."""
        return self.progress.cost_units - self._before[0], self.progress.held_units - self._before[1]

    @property
    def state(self) -> Patch:
        if self._state is None:
            if self.run.state is None:
                raise Missing(state=True)
            self._state = split(self.run.state)
        return self._state

    def value(self, key: str) -> Any:
        """A key's value, or `UNSET`."""
        return codec.decode(self.state[key]) if key in self.state else msgspec.UNSET

    def items(self, key: str) -> list[msgspec.Raw]:
        if key not in self.state:
            raise StepFailed(
                f"The step {self.step_name!r} needs a list under {key!r}, but the state has no such key."
            )
        try:
            return split_list(self.state[key])
        except msgspec.ValidationError as error:
            raise StepFailed(f"The step {self.step_name!r} needs a list under {key!r}: {error}.") from None

    def check_merge(self, patch: Patch | None, forget: Sequence[str] = ()) -> tuple[Patch, bytes]:
        """The state after a patch, unless it would be too large."""
        state = self.state | (patch or {})
        for key in forget:
            state.pop(key, None)
        data = _encode(state)
        self.refused_output = patch
        guardrails.check_state(self, len(data))
        self.refused_output = None
        return state, data

    def merge(self, patch: Patch | None, forget: Sequence[str] = ()) -> None:
        if not patch and not forget:
            return
        before = self.state
        state, data = self.check_merge(patch, forget)
        own_keys = self.progress.own_keys
        if own_keys is not None and patch:
            changed = [codec.dump(key) for key, value in patch.items() if before.get(key) != value]
            self.progress.own_keys = list(dict.fromkeys(own_keys + changed))
        self._state, self.new_state = state, data.decode()

    def record(self, kind: str, *, patch: Patch | None = None, **more: str | None) -> None:
        progress = self.progress
        progress.entries += 1
        text = _encode(patch).decode() if patch else None
        self.entries.append(
            Entry(0, progress.entries, progress.transitions, kind, self.step_name, patch=text, **more)
        )

    def record_transition(self, kind: str, position: int, patch: Patch | None, **more: str | None) -> None:
        """Record a point that a fork can start from, at the step in `position`."""
        progress = self.progress
        resume = codec.dump((position, progress.cost_units, progress.started_workflows, progress.loops))
        self.record(kind, patch=patch, resume=resume, **more)

    def spec(
        self, work: Work, role: str, item: msgspec.Raw | None = None, known: dict[str, Any] | None = None
    ) -> Spec:
        """The row for `work`, its templates filled. `known` keeps the state's values between branches."""
        step_name = self.step_name or ""
        options, reads, spec = self.definition.resolve(work, role, step_name)
        if spec is not None:
            return spec
        values = {} if known is None else known
        if item is not None:
            values["item"] = codec.decode(item) if "item" in reads else None
        values.update({key: self.value(key) for key in reads - values.keys() if key in self.state})
        try:
            return options.spec(work.handler, values, role=role, step_name=step_name)
        except InvalidPayload as error:
            raise StepFailed(f"The step {step_name!r} can't start. {error}") from None

    def start(self, work: Work, role: str, payload: str = "null") -> None:
        """Start one job, if the run can afford it."""
        spec = self.spec(work, role)
        guardrails.check_cost(self, spec.cost_units)
        self.add_job(spec, payload)
        self.mark_started()

    def add_job(self, spec: Spec, payload: str, index: int | None = None) -> None:
        progress = self.progress
        progress.jobs += 1
        if spec.role != "undo":
            progress.held_units += spec.cost_units
        self.jobs.append((spec, payload, progress.epoch, index))

    def mark_started(self) -> None:
        """From here on, the step is undone if the run fails."""
        progress = self.progress
        if self.step.compensate is not None:
            progress.to_undo = [
                *(done for done in progress.to_undo or () if done != progress.position),
                progress.position,
            ]

    def cancel_jobs(self, reason: str) -> None:
        """Give up the jobs that are under way, and make their outcomes stale."""
        progress = self.progress
        if progress.jobs > len(self.jobs):
            self.effects.append(CancelJobs(reason))
        self.jobs.clear()
        progress.to_undo = self._to_undo  # a step entered in this very move has not started after all
        progress.jobs = progress.held_units = 0
        progress.epoch += 1

    def await_runs(self, ids: list[int]) -> None:
        """Each run's end comes back as a `RunEnded` of this epoch."""
        new = {id for effect in self.effects if isinstance(effect, StartChildren) for id in effect.ids}
        self.progress.is_awaiting = True
        self.effects.append(AwaitRuns(ids, self.progress.epoch, new.issuperset(ids)))

    def leave_step(self, reason: str) -> None:
        progress = self.progress
        if progress.jobs:
            self.cancel_jobs(reason)
        if progress.is_awaiting:
            self.effects.append(StopWaiting())
        progress.is_awaiting = False
        progress.child = None
        self.wake_in = CLEAR

    def new_ids(self, count: int) -> list[int]:
        self._ids_used += count
        if self._ids_used > len(self._spare_ids):
            raise Missing(ids=self._ids_used)
        return list(self._spare_ids[self._ids_used - count : self._ids_used])

    def signals(self) -> Iterator[tuple[int, str, str]]:
        """The number, name and payload of each unconsumed signal, oldest first."""
        loaded = self.run.facts.signals or ()
        yield from (signal for signal in loaded if signal[0] not in self._consumed)
        if len(loaded) < self._before[2]:
            raise Missing(signals=max(8, len(loaded) * 4))
        if self.new_signal is not None and not self.new_signal.is_consumed:
            yield self.new_signal.number, self.new_signal.name, self.new_signal.payload

    def consume(self, number: int) -> None:
        self.progress.unconsumed -= 1
        if self.new_signal is not None and self.new_signal.number == number:
            self.new_signal.is_consumed = True
        else:
            self._consumed |= {number}
            self.effects.append(ConsumeSignals([number]))

    def snapshot(self) -> Run:
        """The run as it is once this move has committed."""
        run = self.run
        trees = [tree.id for tree in self.trees] if self.planted else run.trees
        return Run(
            run.id,
            run.revision + 1,
            run.definition,
            codec.dump(self.progress),
            self.new_state or run.state,
            trees,
        )
