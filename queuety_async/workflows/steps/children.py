"""Steps that start other runs, and wait for them."""

from msgspec import UNSET, Raw

from queuety_async.values import codec
from queuety_async.values.text import brief, storable
from queuety_async.workflows.engine.definition import TREE_LIMITS, Definition, StepFailed
from queuety_async.workflows.engine.effects import RetryChild, StartChildren
from queuety_async.workflows.engine.events import RunEnded, RunEvent
from queuety_async.workflows.engine.guardrails import MOST_INHERITED_BYTES, MOST_ITEMS
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import AwaitedRun, EarlierChild, Missing, Needs, Progress, Tally
from queuety_async.workflows.engine.state import Patch, raw, split
from queuety_async.workflows.engine.step import Done, Step
from queuety_async.workflows.status import why_it_ended
from queuety_async.workflows.steps import modes

INDEX_KEY = "start_item_index"
MOST_CAUSES = 10


def _start_children(
    move: Move,
    definition: str | None,
    ids: list[int],
    inherited: Patch,
    own: list[Patch],
    limits: dict[str, int | None] | None = None,
) -> None:
    """Start a run for each of `own`, which all have the same keys. `limits` override their definition's."""
    if not own:
        return
    shared = codec.dump(inherited)[:-1] + ("," if inherited and own[0] else "")
    size = len(shared.encode()) * len(own)
    if size > MOST_INHERITED_BYTES:
        raise move.guardrails.exceeded("the bytes that children inherit", MOST_INHERITED_BYTES, size)
    progress = Progress(own_keys=[codec.dump(key) for key in own[0]], limits=limits)
    if definition is None:
        # The tree that this run counts against has these limits already, so copies share its counters.
        shared_limits = dict.fromkeys(budget for budget in TREE_LIMITS if budget in move.definition.limits)
        progress.limits = (limits or {}) | shared_limits or None
    move.guardrails.count_descendants(len(own))
    texts = [codec.dump(part)[1:] for part in own]
    move.effects.append(
        StartChildren(ids, definition or move.run.definition, codec.dump(progress), shared, texts)
    )


def _last_child(move: Move) -> EarlierChild | None:
    if (child_id := move.progress.last_child) is None:
        return None
    if move.run.facts.earlier_children is None:
        raise Missing(Needs(earlier_child=child_id))
    return next(iter(move.run.facts.earlier_children), None)


def _ended(move: Move) -> dict[int, AwaitedRun]:
    """The awaited runs that have ended, by id."""
    if move.run.facts.awaited is None:
        raise Missing(Needs(awaited=True, state=True))
    return {run.id: run for run in move.run.facts.awaited}


def _result(move: Move, id: int, result: str | None) -> Raw:
    if result is None:
        raise StepFailed(
            f"The step {move.step_name!r} can't take the result of run {id}: "
            "the results pass the limit of 64 MiB."
        )
    return Raw(result)


def _failure(move: Move, message: str, event: RunEnded) -> StepFailed:
    """The failure of a step, caused by the end of a run that it waited for."""
    if event.status == "missing":
        return StepFailed(f"{message} Run {event.id} doesn't exist.")
    run = _ended(move).get(event.id) or AwaitedRun(event.id, event.status, "it has been retried since")
    return StepFailed(f"{message} {why_it_ended(event.id, event.status, run.error)}", run.exceeded)


def _failures(move: Move, tally: Tally) -> str:
    """The first causes, for the timeline, since the results hold only the runs that completed."""
    failed = [run for _, run in sorted(_ended(move).items()) if run.status != "completed"]
    causes = (storable(why_it_ended(run.id, run.status, run.error), 300) for run in failed[:MOST_CAUSES])
    return " ".join([f"{tally.failed} of {tally.total} did not complete.", *causes])


class Waiter(Step, frozen=True, tag="waiter"):
    def status(self, progress: Progress) -> str:
        return "waiting_for_workflows"


class RunWorkflow(Waiter, frozen=True, tag="run_workflow"):
    """`definition` is a hash, or `None` for the run's own."""

    definition: str | None
    result_key: str | None = None
    child_has_undo: bool = False

    @property
    def has_undo(self) -> bool:
        return self.child_has_undo

    def enter(self, move: Move) -> None:
        """After a retry() it goes on with the child that it had, unless that can't complete any more."""
        last = _last_child(move)
        if last is not None and last.status != "cancelled" and not last.has_undone:
            move.progress.child = last.id
            move.effects.append(RetryChild(last.id))
            move.await_runs([last.id], will_move=True)
            return
        ids = move.new_ids(1)
        _start_children(move, self.definition, ids, move.state, [{}], last.limits if last else None)
        [move.progress.child] = ids
        move.await_runs(ids)

    def on(self, move: Move, event: RunEvent) -> Done | None:
        if not isinstance(event, RunEnded):
            return None
        move.progress.child, move.progress.last_child = None, event.id
        if event.status != "completed":
            raise _failure(move, f"The step {self.name!r} failed with its child.", event)
        if event.id not in _ended(move):
            raise StepFailed(f"The step {self.name!r} lost its child: run {event.id} was deleted.")
        result = _result(move, event.id, _ended(move)[event.id].result)
        return Done(split(result) if self.result_key is None else {self.result_key: result})


class StartWorkflows(Step, frozen=True, tag="start_workflows"):
    items_key: str
    definition: str | None
    result_key: str
    payload_key: str
    inherit_state: bool = True

    def enter(self, move: Move) -> Done:
        progress, items = move.progress, move.items(self.items_key)
        move.guardrails.check("max_started_workflows", progress.started_workflows + len(items))
        move.guardrails.check("the items of one fan-out", len(items), MOST_ITEMS)
        withheld = (self.items_key, self.result_key, self.payload_key, INDEX_KEY)
        inherited = (
            {key: value for key, value in move.state.items() if key not in withheld}
            if self.inherit_state
            else {}
        )
        ids = move.new_ids(len(items))
        patch = {self.result_key: raw(ids)}
        move.check_merge(patch, self.forget)  # all or none: if their ids don't fit, no child starts
        own = [{self.payload_key: item, INDEX_KEY: raw(index)} for index, item in enumerate(items)]
        _start_children(move, self.definition, ids, inherited, own)
        progress.started_workflows += len(ids)
        return Done(patch)


class WaitForWorkflows(Waiter, frozen=True, tag="wait_for_workflows"):
    runs: str | tuple[int, ...]
    mode: modes.Mode = "all"
    quorum: int | None = None
    result_key: str | None = None

    @property
    def spends(self) -> bool:
        return False

    def check(self, definition: Definition) -> None:
        if not isinstance(self.runs, str):
            modes.check_can_be_met(self.name, self.mode, self.quorum, len(self.runs))

    def enter(self, move: Move) -> Done | None:
        ids = self._ids(move)
        tally = move.progress.tally = Tally(len(ids), move.progress.epoch)
        if modes.is_hopeless(self.mode, self.quorum, tally):
            shortfall = modes.shortfall(self.mode, self.quorum, tally)
            raise StepFailed(f"The step {self.name!r} {shortfall}: it has too few runs.")
        if not ids:
            return Done(None if self.result_key is None else {self.result_key: raw({})})
        move.await_runs(ids)
        return None

    def on(self, move: Move, event: RunEvent) -> Done | None:
        tally = move.progress.tally
        if not isinstance(event, RunEnded) or tally is None:
            return None
        if event.status == "completed":
            tally.succeeded += 1
        else:
            tally.failed += 1
        if modes.is_hopeless(self.mode, self.quorum, tally):
            shortfall = modes.shortfall(self.mode, self.quorum, tally)
            raise _failure(move, f"The step {self.name!r} {shortfall}.", event)
        if not modes.is_met(self.mode, self.quorum, tally):
            return None
        detail = _failures(move, tally) if tally.failed else None
        if self.result_key is None:
            return Done(detail=detail)
        completed = {id: run.result for id, run in _ended(move).items() if run.status == "completed"}
        results = {id: _result(move, id, completed[id]) for id in self._ids(move) if id in completed}
        return Done({self.result_key: raw(results)}, detail=detail)

    def _ids(self, move: Move) -> list[int]:
        value = move.value(self.runs) if isinstance(self.runs, str) else list(self.runs)
        ids = value if isinstance(value, list) else [value]
        if not all(type(id) is int and 0 < id < 2**63 and id != move.run.id for id in ids):
            found = "the state has no such key" if value is UNSET else f"found {brief(value)}"
            raise StepFailed(
                f"The step {self.name!r} needs the ids of other runs under {self.runs!r}, but {found}."
            )
        move.guardrails.check("the items of one fan-out", len(ids), MOST_ITEMS)
        return list(dict.fromkeys(ids))
