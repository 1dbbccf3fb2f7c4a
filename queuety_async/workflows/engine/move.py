"""A move: the next revision of one run, and all that must commit with it. Steps build it up."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from queuety_async.errors import InvalidPayload
from queuety_async.jobs.options import Spec
from queuety_async.jobs.outcome import Outcome
from queuety_async.values import codec
from queuety_async.workflows.engine.changes import SMALLEST_COMPARED, as_changes
from queuety_async.workflows.engine.definition import DeclaredStep, Definition, StepFailed, Work
from queuety_async.workflows.engine.effects import (
    AwaitRuns,
    CancelJobs,
    ConsumeSignal,
    Effect,
    ForkPoint,
    HistoryEntry,
    NewJob,
    StartChildren,
    StopWaiting,
    StoreSignal,
)
from queuety_async.workflows.engine.events import JobEnded
from queuety_async.workflows.engine.guardrails import Guardrails
from queuety_async.workflows.engine.run import KeptSignal, Missing, Needs, Run, read_progress
from queuety_async.workflows.engine.state import Patch, split, split_list

Guards = Mapping[str, Callable[[str, str, str], bool]]
_encode = msgspec.json.encode


class Move:
    """Nothing here does I/O or changes the snapshot that it began from."""

    wake_in: float | UnsetType | None = UNSET
    """Seconds until the run's timer fires. `None` clears the timer, and `UNSET` leaves it as it is."""
    deadline_in: float | UnsetType | None = UNSET
    """Likewise for its deadline."""
    new_state: str | None = None
    result: str | None = None
    refused_output: Patch | None = None
    """An output that could not be merged. If the run fails, its history keeps it."""
    new_signal: StoreSignal | None = None
    running_job: tuple[int, int] | None = None
    """A job that goes on running, and the claim that it must still be under for the move to commit."""
    reply: object = None
    """What the body of a durable function is told in return for its report."""
    _state: Patch | None = None
    _state_before_merge: Patch | None = None
    _ids_used = 0
    _consumed: frozenset[int] = frozenset()

    def __init__(self, definition: Definition, run: Run, guards: Guards, spare_ids: Sequence[int]) -> None:
        self.definition = definition
        self.run = run
        self.guards = guards
        self.progress = progress = read_progress(run.progress)
        self.guardrails = Guardrails(definition, run, progress)
        self.entries: list[HistoryEntry] = []
        self.jobs: list[NewJob] = []
        self.ended_jobs: list[JobEnded] = []
        self.outcomes: list[Outcome] = []
        self.effects: list[Effect] = []
        self._spare_ids = spare_ids
        self._to_undo_before = progress.to_undo
        self._unconsumed_before = progress.unconsumed

    @property
    def step(self) -> DeclaredStep:
        step: DeclaredStep = self.definition.steps[self.progress.position]
        return step

    @property
    def step_name(self) -> str | None:
        if (body := self.progress.body) is not None:
            return body.waits_for
        return self.definition.step_name(self.progress.position)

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
    def deadline(self) -> float | None:
        """The seconds that the run may take."""
        return self.progress.deadline or self.definition.deadline

    @property
    def changes_timers(self) -> bool:
        return self.wake_in is not UNSET or self.deadline_in is not UNSET

    @property
    def sets_timers(self) -> bool:
        """Unlike `changes_timers`, this leaves out a timer that is only cleared."""
        return any(seconds not in (UNSET, None) for seconds in (self.wake_in, self.deadline_in))

    @property
    def state(self) -> Patch:
        if self._state is None:
            if self.run.state is None:
                raise Missing(Needs(state=True))
            self._state = split(self.run.state)
        return self._state

    def value(self, key: str) -> Any:
        """A key's value, or `UNSET`."""
        return codec.decode(self.state[key]) if key in self.state else UNSET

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
        self.guardrails.check_state(len(data))
        self.refused_output = None
        return state, data

    def merge(self, patch: Patch | None, forget: Sequence[str] = ()) -> None:
        if not patch and not forget:
            return
        before = self._state_before_merge = self.state
        state, data = self.check_merge(patch, forget)
        own_keys = self.progress.own_keys
        if own_keys is not None and patch:
            changed = [codec.dump(key) for key, value in patch.items() if before.get(key) != value]
            self.progress.own_keys = list(dict.fromkeys(own_keys + changed))
        self._state, self.new_state = state, data.decode()

    def record(self, kind: str, *, patch: Patch | None = None, **more: Any) -> None:
        """Add an entry to the run's history. `patch` is what the last `merge` was given."""
        progress = self.progress
        progress.entries += 1
        text = _encode(patch).decode() if patch else None
        if patch and text and len(text) >= SMALLEST_COMPARED:
            whole, changes = as_changes(self._state_before_merge or {}, patch)
            text = codec.dump(whole) if whole else None
            more["changes"] = codec.dump(changes) if changes else None
        self.entries.append(
            HistoryEntry(progress.entries, progress.transitions, kind, self.step_name, patch=text, **more)
        )

    def record_transition(self, kind: str, position: int, patch: Patch | None, **more: str | None) -> None:
        """Record a point that a fork can start from, at the step in `position`."""
        progress = self.progress
        resume = codec.dump(
            ForkPoint(position, progress.cost_units, progress.started_workflows, progress.loops)
        )
        self.record(kind, patch=patch, resume=resume, **more)

    def spec(
        self, work: Work, role: str, item: msgspec.Raw | None = None, known: dict[str, Any] | None = None
    ) -> Spec:
        """The spec of a job for `work`, with its templates filled from the state and the item.

        A fan-out passes the same `known` for all its branches, so that each value is decoded once.
        """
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
        self.guardrails.check_cost(spec.cost_units)
        self.add_job(spec, payload)
        self.mark_started()

    def add_job(self, spec: Spec, payload: str, index: int | None = None) -> None:
        progress = self.progress
        progress.jobs += 1
        if spec.role != "undo":
            progress.held_units += spec.cost_units
        self.jobs.append(NewJob(spec, payload, progress.epoch, index))

    def mark_started(self) -> None:
        """From here on, the step is undone if the run fails."""
        progress = self.progress
        if self.step.compensate is not None:
            progress.to_undo = [
                *(done for done in progress.to_undo or () if done != progress.position),
                progress.position,
            ]

    def cancel_jobs(self, reason: str) -> None:
        """Cancel the jobs that are under way. The new epoch makes the run ignore their outcomes."""
        progress = self.progress
        if progress.jobs > len(self.jobs):
            self.effects.append(CancelJobs(reason))
        self.jobs.clear()
        # A step that this same move entered has not started after all, so it needs no undoing.
        progress.to_undo = self._to_undo_before
        progress.jobs = progress.held_units = 0
        progress.epoch += 1

    def await_runs(self, ids: list[int], *, will_move: bool = False) -> None:
        """Each run's end comes back as a `RunEnded` of this epoch."""
        new = {id for effect in self.effects if isinstance(effect, StartChildren) for id in effect.ids}
        self.progress.is_awaiting = True
        self.effects.append(AwaitRuns(ids, self.progress.epoch, will_move or new.issuperset(ids)))

    def leave_step(self, reason: str) -> None:
        progress = self.progress
        if progress.jobs:
            self.cancel_jobs(reason)
        if progress.is_awaiting:
            self.effects.append(StopWaiting())
        progress.is_awaiting = False
        progress.child = None
        self.wake_in = None

    def new_ids(self, count: int) -> list[int]:
        self._ids_used += count
        if self._ids_used > len(self._spare_ids):
            raise Missing(Needs(new_ids=self._ids_used))
        return list(self._spare_ids[self._ids_used - count : self._ids_used])

    def signals(self) -> Iterator[KeptSignal]:
        """The unconsumed signals, oldest first. More are asked for only if the caller reads that far."""
        loaded = self.run.facts.signals or ()
        yield from (signal for signal in loaded if signal.number not in self._consumed)
        if len(loaded) < self._unconsumed_before:
            raise Missing(Needs(signals=max(8, len(loaded) * 4)))
        if (new := self.new_signal) is not None and not new.is_consumed:
            yield KeptSignal(new.number, new.name, new.payload)

    def consume(self, number: int) -> None:
        self.progress.unconsumed -= 1
        if self.new_signal is not None and self.new_signal.number == number:
            self.new_signal.is_consumed = True
        else:
            self._consumed |= {number}
            self.effects.append(ConsumeSignal(number))

    def anew(self, run: Run) -> "Move":
        """An empty move from another revision of the same run."""
        return Move(self.definition, run, self.guards, ())

    def go_on_from(self, snapshot: Run) -> None:
        """Like `anew`, but without reading the progress again, after a move with no jobs and no effects."""
        self.run, self.entries, self.reply, self.wake_in = snapshot, [], None, UNSET

    def snapshot(self) -> Run:
        """The run as it is once this move has committed."""
        run = self.run
        trees = [tree.id for tree in self.guardrails.trees] if self.guardrails.new_tree else run.trees
        return Run(
            run.id,
            run.revision + 1,
            run.definition,
            codec.dump(self.progress),
            self.new_state or run.state,
            trees,
        )
