"""Steps that run branches side by side."""

from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from typing import Any

from msgspec import Raw

from queuety_async.jobs.options import Spec
from queuety_async.values import codec
from queuety_async.workflows.engine.definition import Definition, StepFailed, Work
from queuety_async.workflows.engine.events import JobEnded, RunEvent
from queuety_async.workflows.engine.guardrails import MOST_ITEMS
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import FinishedBranch, Missing, Needs, Tally
from queuety_async.workflows.engine.state import Patch, split
from queuety_async.workflows.engine.step import Done, Step
from queuety_async.workflows.steps import modes
from queuety_async.workflows.steps.task import done_with, output_of

NULL = Raw(b"null")


class FanOut(Step, frozen=True, kw_only=True, tag="fan_out"):
    mode: modes.Mode = "all"
    quorum: int | None = None

    def items(self, move: Move) -> list[Raw]:
        """One for each branch."""
        return []

    def branch(self, move: Move, index: int, item: Raw, known: dict[str, Any]) -> Spec:
        raise TypeError("a fan-out says what its branches run")

    def settle(self, move: Move, tally: Tally) -> Done | None:
        """Finish, now that the mode is met."""
        return Done()

    @property
    def keeps_outputs(self) -> bool:
        return True

    def enter(self, move: Move) -> Done | None:
        progress = move.progress
        items = self.items(move)
        # A tally is left over only from before a retry(). The branches that succeeded then still count.
        old = progress.tally or Tally(len(items), progress.epoch)
        tally = progress.tally = Tally(
            old.total, old.since, succeeded=old.succeeded, winner=old.winner, bytes=old.bytes
        )
        if modes.is_hopeless(self.mode, self.quorum, tally):
            shortfall = modes.shortfall(self.mode, self.quorum, tally)
            raise StepFailed(f"The step {self.name!r} {shortfall}: it has too few items.")
        if modes.is_met(self.mode, self.quorum, tally):
            return self._settle(move, tally)
        self._start_branches(move, tally, items)
        move.mark_started()
        return None

    def on(self, move: Move, event: RunEvent) -> Done | None:
        tally = move.progress.tally
        if not isinstance(event, JobEnded) or tally is None:
            return None
        tally.running -= 1
        if event.output is None:
            tally.failed += 1
        else:
            tally.succeeded += 1
            tally.bytes += len(event.output)
            tally.winner = event.index if tally.winner is None else tally.winner
            if tally.bytes > codec.LARGEST_VALUE and self.keeps_outputs:
                raise move.guardrails.exceeded(
                    "the size of a fan-out's outputs", codec.LARGEST_VALUE, tally.bytes
                )
        if modes.is_met(self.mode, self.quorum, tally):
            return self._settle(move, tally)
        if modes.is_hopeless(self.mode, self.quorum, tally):
            shortfall = modes.shortfall(self.mode, self.quorum, tally)
            raise StepFailed(
                f"The step {self.name!r} {shortfall}. Branch {event.index}: {event.outcome.error}"
            )
        if event.output is None and tally.next < tally.total:
            self._start_branches(move, tally, self.items(move))
        return None

    def _settle(self, move: Move, tally: Tally) -> Done | None:
        if move.progress.jobs:
            move.cancel_jobs("its step was settled without it")
        return self.settle(move, tally)

    def _start_branches(self, move: Move, tally: Tally, items: list[Raw]) -> None:
        """The branches that the mode needs must fit. The rest start as far as there is room."""
        is_retried = tally.succeeded and tally.since != move.progress.epoch
        succeeded = outputs(move, tally)[0] if is_retried else {}
        known: dict[str, Any] = {}
        waiting: Iterator[tuple[int, Spec]] = (
            (index, self.branch(move, index, items[index], known))
            for index in range(tally.next, tally.total)
            if index not in succeeded
        )
        lacking = modes.needed(self.mode, self.quorum, tally.total) - tally.succeeded - tally.running
        starting = list(islice(waiting, max(0, lacking)))
        cost = sum(spec.cost_units for _, spec in starting)
        move.guardrails.check_cost(cost)
        tally.next = tally.total
        if self.mode in ("first_success", "quorum"):
            room = move.guardrails.affordable_units() - cost
            for index, spec in waiting:
                room -= spec.cost_units
                if room < 0 and spec.cost_units:
                    tally.next = index
                    break
                starting.append((index, spec))
        tally.running += len(starting)
        for index, spec in starting:
            move.add_job(spec, bytes(items[index]).decode(), index)


def outputs(move: Move, tally: Tally) -> tuple[dict[int, str], dict[int, str]]:
    """The outputs and the errors of the finished branches, by index."""
    in_this_move = [
        FinishedBranch(event.index, event.epoch, event.output, event.outcome.error)
        for event in move.ended_jobs
        if event.index is not None and event.epoch >= tally.since
    ]
    stored = move.run.facts.branches
    if len(in_this_move) < tally.succeeded + tally.failed and stored is None:
        raise Missing(Needs(branches_since=tally.since))
    ended = [branch for branch in (*(stored or ()), *in_this_move) if branch.epoch >= tally.since]
    ended.sort(key=attrgetter("index"))
    results = {branch.index: branch.output for branch in ended if branch.output is not None}
    # A retry() begins a new epoch, and the tally counts only the failures since then.
    failures = [branch for branch in ended if branch.output is None]
    newest = sorted(failures, key=attrgetter("epoch"), reverse=True)[: tally.failed]
    return results, dict(sorted((branch.index, branch.error or "") for branch in newest))


class Parallel(FanOut, frozen=True, tag="parallel"):
    parts: tuple[Work, ...]

    def items(self, move: Move) -> list[Raw]:
        return [NULL] * len(self.parts)

    def branch(self, move: Move, index: int, item: Raw, known: dict[str, Any]) -> Spec:
        return move.spec(self.parts[index], "step", None, known)

    def settle(self, move: Move, tally: Tally) -> Done:
        patch: Patch = {}
        for output in outputs(move, tally)[0].values():
            patch |= split(output)
        return done_with(patch)


class ForEach(FanOut, frozen=True, tag="for_each"):
    items_key: str
    work: Work
    result_key: str | None = None
    reducer: Work | None = None

    @property
    def keeps_outputs(self) -> bool:
        return self.result_key is not None or self.reducer is not None

    def check(self, definition: Definition) -> None:
        modes.check_can_be_met(self.name, self.mode, self.quorum, definition.limits.get("max_for_each_items"))

    def items(self, move: Move) -> list[Raw]:
        items = move.items(self.items_key)
        move.guardrails.check("max_for_each_items", len(items), MOST_ITEMS)
        return items

    def branch(self, move: Move, index: int, item: Raw, known: dict[str, Any]) -> Spec:
        return move.spec(self.work, "branch", item, known)

    def on(self, move: Move, event: RunEvent) -> Done | None:
        if isinstance(event, JobEnded) and event.index is None:
            output = split(output_of(move, event))
            return self._noting_failures(move, done_with(self._kept(move) | output))
        return FanOut.on(self, move, event)

    def settle(self, move: Move, tally: Tally) -> Done | None:
        if self.reducer is None:
            return self._noting_failures(move, Done(self._kept(move)))
        aggregate = self._aggregate(move, tally)
        move.guardrails.check("the size of an aggregate", len(aggregate), codec.LARGEST_VALUE)
        if self.result_key is not None:
            move.check_merge({self.result_key: Raw(aggregate)}, self.forget)
        move.start(self.reducer, "reducer", aggregate)
        return None

    def _noting_failures(self, move: Move, done: Done) -> Done:
        if (tally := move.progress.tally) is not None and tally.failed:
            done.detail = f"{tally.failed} of {tally.total} branches failed."
        return done

    def _kept(self, move: Move) -> Patch:
        assert move.progress.tally is not None
        return (
            {}
            if self.result_key is None
            else {self.result_key: Raw(self._aggregate(move, move.progress.tally))}
        )

    def _aggregate(self, move: Move, tally: Tally) -> str:
        items = move.items(self.items_key)
        succeeded, failed = outputs(move, tally)
        results = {
            index: {"index": index, "item": items[index], "output": Raw(output)}
            for index, output in succeeded.items()
        }
        return codec.dump(
            {
                "mode": self.mode,
                "total": tally.total,
                "succeeded": tally.succeeded,
                "failed": tally.failed,
                "winner": results[tally.winner]
                if self.mode == "first_success" and tally.winner is not None
                else None,
                "results": list(results.values()),
                "failures": [
                    {"index": index, "item": items[index], "error": error} for index, error in failed.items()
                ],
            }
        )
