"""What a move does beyond its own run's row. `queuety.apply_effect` reads the effects."""

import msgspec

from queuety_async.jobs.options import Spec
from queuety_async.workflows.engine.run import Tree


class InMove(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """A part of a move. Many moves commit together, and a new run has no id yet, so they go by number."""

    move: int | None = None
    """The place of its move in the commit, from 1. It is set when the commit is put together."""


class HistoryEntry(InMove):
    """`queuety.history_entry`: a row of the table `history`."""

    position: int
    transition: int
    kind: str
    step_name: str | None
    resume: str | None = None
    """A `ForkPoint`, as JSON."""
    patch: str | None = None
    changes: str | None = None
    """A list of `Change`, as JSON, for the keys that are left out of `patch`."""
    forgotten: str | None = None
    detail: str | None = None
    refused_output: str | None = None
    fact: str | None = None
    """In the record of a durable function: a `Fact`, as JSON."""


class ForkPoint(msgspec.Struct, array_like=True, gc=False):
    """What a fork from a transition starts with. Every transition stores one, so it is a short array."""

    position: int
    cost_units: int
    started_workflows: int
    loops: dict[int, int] | None


class NewJob(msgspec.Struct, gc=False):
    spec: Spec
    payload: str
    epoch: int
    index: int | None


class Effect(InMove, tag=True):
    pass


class DeleteMessages(Effect):
    """Remove from the run's inbox what this move has handled."""

    ids: list[int]
    has_more: bool


class CancelJobs(Effect):
    reason: str


class StoreSignal(Effect):
    number: int
    name: str
    payload: str
    key: str | None
    is_consumed: bool


class ConsumeSignal(Effect):
    number: int


class CreateTree(Effect):
    tree: Tree


class LimitTree(Effect):
    tree_id: int
    limits: dict[str, int | None]


class FirstMove(msgspec.Struct):
    """The first move of each of a run's new children, where it is the same for all of them."""

    status: str
    step_name: str | None
    jobs: list[NewJob]


class StartChildren(Effect):
    """Each child's state is the text `inherited` followed by its text in `own`."""

    ids: list[int]
    definition: str
    progress: str
    inherited: str
    own: list[str]
    first_move: FirstMove | None = None
    """Without one, the children are due at once, and a worker makes each one's first move."""
    account: str | None = None
    tags: dict[str, str] | None = None
    """Without these two, the children have their parent's."""


class AwaitRuns(Effect):
    ids: list[int]
    epoch: int
    will_move: bool
    """Whether this same move creates them or sends them a message, so that they are sure to see the wait."""


class StopWaiting(Effect):
    pass


class RetryChild(Effect):
    child_id: int


class CancelChild(Effect):
    child_id: int


class CancelDescendants(Effect):
    pass
