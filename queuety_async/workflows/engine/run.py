"""A run as it is stored, and the facts about it that are loaded only when a move needs them."""

from typing import Any, Literal, Self

import msgspec

from queuety_async.errors import BudgetExceeded, NeedsOtherCode


class Tally(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """How far the branches of a fan-out, or the runs of a wait, have come."""

    total: int
    since: int
    """The epoch in which it began. Branches that succeeded since then are not run again."""
    next: int = 0
    """The index of the first branch that has not been started."""
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    winner: int | None = None
    """The index of the branch that succeeded first."""
    bytes: int = 0
    """The size of the outputs so far."""


class Ending(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A run that has failed or was cancelled, and is cleaning up before it takes the status `outcome`."""

    outcome: str
    cause: str
    left: list[int]
    """The positions of the steps that are still to be undone. The last goes first."""
    has_hook_left: bool = False
    """Whether `on_failure` or `on_cancel` is still to run, after those steps."""


class ExceededLimit(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The figures of a `BudgetExceeded`, in a form that can be stored."""

    budget: str
    limit: int
    needed: int
    detail: str = ""

    @classmethod
    def of(cls, error: BudgetExceeded) -> Self:
        return cls(error.budget, error.limit, error.needed, error.detail)


class BodyProgress(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Where the body of a durable function stands. Its record is in the run's history."""

    report_number: int = 0
    """Counts the reports that the run has taken, and the times that its work was stopped."""
    stopped_at_report: int = 0
    """A body in memory that is from before this number is of no use."""
    calls: int = 0
    """The last number given to a call, or to a job of the body's. It is the epoch of that job or wait."""
    first_live: int = 0
    """The run has stopped waiting for the runs of calls with lower numbers."""
    job: int | None = None
    """The number of the body's job, while it has one."""
    children: int = 0
    watched: list[int] | None = None
    """The numbers of its waits for runs that are not its children."""
    news: int = 0
    """Counts what has happened that the body must be told."""
    news_heard: int = 0
    length: int = 0
    """The facts in its record."""
    bytes: int = 0
    began_at: float | None = None
    due: float | None = None
    """The time that the run's timer is set for."""
    signals: list[str] | None = None
    """The names of the signals that it waits for."""
    waits_for: str | None = None
    has_ended: bool = False
    """Whether the body failed the run itself, and so has run its `finally` blocks."""
    reopening: dict[str, Any] | None = None
    """After a retry or a fork: the fields of the `Reopened` fact that a worker is to record."""
    cancel_reason: str | None = None
    is_told_of_cancel: bool = False
    cleanup_limit: int | None = None
    priority: str | None = None
    delay: float | None = None


class Progress(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Where a run stands, stored as JSON in its row. The views read it as jsonb, so it holds no raw NUL."""

    phase: Literal["new", "ready", "active", "ended"] = "new"
    """`ready` is between two steps, where a run stays while it is paused. `active` is inside a step."""
    position: int = 0
    """The index of its step in the definition."""
    epoch: int = 0
    """Counts visits to steps. An event from an earlier visit is ignored."""
    entries: int = 0
    """How many rows it has written to its history."""
    transitions: int = 0
    cost_units: int = 0
    """The cost of the jobs that have completed."""
    held_units: int = 0
    """The cost of the jobs that are under way."""
    jobs: int = 0
    """How many jobs are under way."""
    started_workflows: int = 0
    limits: dict[str, int | None] | None = None
    """The limits in which it differs from its definition."""
    deadline: float | None = None
    """Its own `must_complete_within` in seconds, which overrides its definition's."""
    is_paused: bool = False
    signals: int = 0
    """How many signals it has received, which is also the number of the newest."""
    unconsumed: int = 0
    """How many of those no step has taken yet."""
    tally: Tally | None = None
    is_awaiting: bool = False
    """Whether it has rows in `waits`."""
    child: int | None = None
    """The run that its `run_workflow` step is waiting for."""
    last_child: int | None = None
    """That run once it has ended, until the step completes. A retry() goes on with it."""
    loops: dict[int, int] | None = None
    """How often each `repeat_until`, by position, has jumped back."""
    to_undo: list[int] | None = None
    """The positions of the steps with a compensation that it has started, oldest first."""
    has_undone: bool = False
    ending: Ending | None = None
    outcome: str | None = None
    """Its final status, once it has one."""
    error: str | None = None
    exceeded: ExceededLimit | None = None
    """The tree limit that made it fail, if one did."""
    own_keys: list[str] | None = None
    """In a child: the keys, as JSON, that it did not inherit unchanged."""
    trigger: str | None = None
    """In a machine: the event that led to the state about to be entered."""
    body: BodyProgress | None = None


_decode_progress = msgspec.json.Decoder(Progress).decode


def read_progress(text: str) -> Progress:
    """A field that this release doesn't know would be lost at the next move, so it is refused."""
    try:
        return _decode_progress(text)
    except msgspec.ValidationError as error:
        raise NeedsOtherCode(
            f"The run was moved by a later release ({error}). Upgrade queuety-async."
        ) from None


class Tree(msgspec.Struct):
    """A row of `queuety.trees`: the limits on a run and all its descendants, and what they have used."""

    id: int
    workflow: str | None
    """The name of the workflow that declared it."""
    max_tree_cost_units: int | None = None
    max_tree_spend: int | None = None
    max_tree_workflows: int | None = None
    cost_units: int = 0
    held_units: int = 0
    workflows: int = 0


class InboxMessage(msgspec.Struct, frozen=True):
    """A row of `queuety.inbox`. Only an `ended` message has the last three fields."""

    id: int
    kind: str
    epoch: int | None = None
    other_id: int | None = None
    other_status: str | None = None


class KeptSignal(msgspec.Struct, frozen=True):
    """A signal that no step has taken yet."""

    number: int
    name: str
    payload: str


class FinishedBranch(msgspec.Struct, frozen=True, gc=False):
    """It has an `output` if it succeeded, and otherwise an `error`."""

    index: int
    epoch: int
    output: str | None = None
    error: str | None = None


class AwaitedRun(msgspec.Struct, frozen=True):
    """An ended run that another waits for."""

    id: int
    status: str
    error: str | None = None
    exceeded: ExceededLimit | None = None
    result: str | None = None


class EarlierChild(msgspec.Struct, frozen=True):
    """The child that a retried `run_workflow` step had before."""

    id: int
    status: str
    has_undone: bool
    limits: dict[str, int | None] | None


class RunningCall(msgspec.Struct, frozen=True):
    """A job of a durable function that is neither finished nor cancelled."""

    number: int
    cost_units: int
    has_started: bool


class Needs(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a move needs beyond its run's row, as `queuety.run_needs` reads it."""

    state: bool = False
    """The state, however large."""
    signal_key: str | None = None
    """Whether a signal with this idempotency key is stored."""
    signals: int | None = None
    """This many of the oldest unconsumed signals."""
    branches_since: int | None = None
    """The branches that have finished since this epoch."""
    awaited: bool = False
    """The awaited runs that have ended."""
    earlier_child: int | None = None
    """The run of this id, if it is still stored."""
    calls: list[int] | None = None
    """Which of a durable function's jobs with these numbers are still under way."""
    new_ids: int = 0
    """This many ids, for the children and trees that the move creates."""

    def plus(self, more: "Needs") -> "Needs":
        return msgspec.structs.replace(self, **msgspec.to_builtins(more))


NO_NEEDS = Needs()


class Facts(msgspec.Struct, frozen=True):
    """What `queuety.load_runs` found. The fields after `trees` answer `Needs`, and `None` means unread."""

    is_due: bool = False
    is_overdue: bool = False
    trace: str | None = None
    account: str | None = None
    tags: dict[str, str] | None = None
    inbox: list[InboxMessage] | None = None
    trees: list[Tree] | None = None
    live_claims: dict[int, int] | None = None
    """The claim of each job that was asked about, unless it was cancelled or taken back."""
    has_signal_key: bool | None = None
    signals: list[KeptSignal] | None = None
    branches: list[FinishedBranch] | None = None
    awaited: list[AwaitedRun] | None = None
    earlier_children: list[EarlierChild] | None = None
    calls: list[RunningCall] | None = None


NO_FACTS = Facts()
read_facts = msgspec.json.Decoder(Facts).decode


class Run(msgspec.Struct):
    """A run at one revision. One that is not stored yet has no id."""

    id: int | None
    revision: int
    definition: str
    progress: str
    state: str | None
    """`None` if it is large, and was not asked for."""
    trees: list[int] | None = None
    state_bytes: int | None = None
    facts: Facts = NO_FACTS


class Missing(Exception):
    """The move needs something that is not loaded. Its caller loads that and decides again."""

    def __init__(self, needs: Needs = NO_NEEDS) -> None:
        super().__init__(needs)
        self.needs = needs
