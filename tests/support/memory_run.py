"""One run, stored in memory as the database would store it, so that `transition` can be driven alone."""

import itertools
import json
from dataclasses import dataclass

import msgspec

from queuety_async.jobs.options import Spec
from queuety_async.jobs.outcome import Outcome
from queuety_async.values import codec
from queuety_async.workflows.engine import effects, events
from queuety_async.workflows.engine.run import (
    NO_FACTS,
    NO_NEEDS,
    AwaitedRun,
    EarlierChild,
    Facts,
    FinishedBranch,
    InboxMessage,
    KeptSignal,
    Missing,
    Run,
    read_progress,
)
from queuety_async.workflows.engine.transition import transition

ENDED = ("completed", "failed", "cancelled")


@dataclass
class StoredJob:
    id: int
    spec: Spec
    payload: str
    epoch: int
    index: int | None

    def ended(self, output=None, *, is_fatal=False):
        """Completed with `output`, or else buried."""
        text = None if output is None else json.dumps(output)
        outcome = (
            Outcome(self.id, 1, "buried", error="it broke")
            if text is None
            else Outcome(self.id, 1, "completed", text)
        )
        return events.JobEnded(outcome, self.epoch, self.index, self.spec.cost_units, text, is_fatal)


class MemoryRun:
    def __init__(self, definition, state, guards):
        self.definition, self.guards = definition, guards
        self.state, self.progress_text, self.status = codec.dump(state), "{}", "running"
        self.now, self.wake_at, self.deadline_at = 0.0, 0.0, None
        self.tree = None
        self.jobs = {}
        """Those that are neither finished nor cancelled."""
        self.added_jobs = []
        self.finished_jobs = []
        self.history = []
        self.statuses = []
        self.signals = {}
        self.inbox = []
        self.children = {}
        self.cancelled_children = set()
        self.waits = {}
        self._ids = itertools.count(2)

    @property
    def progress(self):
        return read_progress(self.progress_text)

    @property
    def has_ended(self):
        return self.status in ENDED

    @property
    def unconsumed(self):
        return [signal for signal in self.signals.values() if not signal.is_consumed]

    def move(self, *happened, is_cached=False):
        """Decide and commit. A cached run is tried with no facts first, as a worker tries it."""
        needs, is_first_try = NO_NEEDS, True
        while True:
            is_bare = is_cached and is_first_try and not self._is_past(self.deadline_at)
            run = self._load(needs, is_bare)
            spare_ids = [next(self._ids) for _ in range(needs.new_ids)]
            try:
                move = transition(self.definition, run, happened, self.guards, spare_ids)
            except Missing as missing:
                assert is_bare or needs.plus(missing.needs) != needs, "it asks for what it was given"
                needs, is_first_try = needs.plus(missing.needs), False
                continue
            if is_bare and not self._fits_tree(move):
                is_cached = False
                continue
            return self._commit(move)

    def end_child(self, id, status):
        self.children[id] = status
        self._tell(id)

    def post(self, kind, epoch=None, other_id=None, status=None):
        self.inbox.append(InboxMessage(next(self._ids), kind, epoch, other_id, status))

    def _is_past(self, at):
        return at is not None and at <= self.now

    def _tell(self, id):
        if id in self.waits and self.children[id] in ENDED:
            self.post("ended", self.waits[id], id, self.children[id])

    def _load(self, needs, is_bare):
        """The state is withheld, as a large one is, until it is asked for."""
        trees = self.tree and [self.tree.id]
        state = self.state if needs.state else None
        if is_bare:
            return Run(1, 0, "", self.progress_text, self.state, trees, None, NO_FACTS)
        facts = {}
        if needs.signals:
            oldest = self.unconsumed[: needs.signals]
            facts["signals"] = [KeptSignal(signal.number, signal.name, signal.payload) for signal in oldest]
        if needs.branches_since is not None:
            facts["branches"] = [
                FinishedBranch(job.index, job.epoch, outcome.result, outcome.error)
                for job, outcome in self.finished_jobs
                if job.index is not None and job.epoch >= needs.branches_since
            ]
        if needs.awaited:
            facts["awaited"] = [
                AwaitedRun(id, self.children[id], "it broke", result="{}")
                for id in self.waits
                if self.children[id] in ENDED
            ]
        if child := needs.earlier_child:
            facts["earlier_children"] = [EarlierChild(child, self.children[child], False, None)]
        loaded = Facts(
            is_due=self._is_past(self.wake_at),
            is_overdue=self._is_past(self.deadline_at),
            inbox=list(self.inbox) or None,
            trees=self.tree and [msgspec.structs.replace(self.tree)],
            **facts,
        )
        return Run(1, 0, "", self.progress_text, state, trees, len(self.state), loaded)

    def _fits_tree(self, move):
        tree = self.tree
        return tree is None or (
            tree.cost_units
            + tree.held_units
            + move.guardrails.added_cost_units
            + move.guardrails.added_held_units
            <= tree.max_tree_cost_units
        )

    def _commit(self, move):
        self.progress_text, self.state = codec.dump(move.progress), move.new_state or self.state
        self.status = move.status
        self.statuses.append(move.status)
        self.wake_at = self._timer(self.wake_at, move.wake_in)
        self.deadline_at = self._timer(self.deadline_at, move.deadline_in)
        self.history += move.entries
        self.tree = self.tree or move.guardrails.new_tree
        if self.tree is not None:
            self.tree.cost_units += move.guardrails.added_cost_units
            self.tree.held_units += move.guardrails.added_held_units
        for outcome in move.outcomes:
            job = self.jobs.pop(outcome.id, None)
            if outcome.status != "cancelled":
                assert job is not None, "it took the outcome of a job that it had cancelled"
                self.finished_jobs.append((job, outcome))
        for effect in move.effects:
            self._apply(effect)
        for added in move.jobs:
            job = StoredJob(next(self._ids), added.spec, added.payload, added.epoch, added.index)
            self.jobs[job.id] = job
            self.added_jobs.append(job)
        return move

    def _timer(self, at, seconds):
        if seconds is msgspec.UNSET:
            return at
        return None if seconds is None else self.now + seconds

    def _apply(self, effect):
        match effect:
            case effects.DeleteMessages(ids):
                self.inbox = [message for message in self.inbox if message.id not in ids]
            case effects.CancelJobs():
                self.jobs.clear()
            case effects.StoreSignal(number):
                assert number not in self.signals
                self.signals[number] = effect
            case effects.ConsumeSignal(number):
                assert not self.signals[number].is_consumed
                self.signals[number].is_consumed = True
            case effects.StartChildren(ids):
                self.children |= dict.fromkeys(ids, "running")
            case effects.AwaitRuns(ids, epoch):
                assert not self.waits
                self.waits = dict.fromkeys(ids, epoch)
                for id in ids:
                    self._tell(id)
            case effects.StopWaiting():
                self.waits = {}
            case effects.RetryChild(child_id) if self.children[child_id] == "failed":
                self.children[child_id] = "running"
            case effects.RetryChild():
                pass
            case effects.CancelChild(child_id):
                self.cancelled_children.add(child_id)
            case _:
                assert isinstance(effect, effects.CancelDescendants)
