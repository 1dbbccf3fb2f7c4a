"""A run as it is stored, and the facts about it that are loaded only when a move needs them."""

from typing import Any, Literal

import msgspec


class Tally(msgspec.Struct, omit_defaults=True):
    """How far the branches of a fan-out, or the runs of a wait, have come."""

    total: int
    since: int
    """The epoch in which it began. Branches that succeeded since then are not run again."""
    next: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    winner: int | None = None
    bytes: int = 0


class Ending(msgspec.Struct, omit_defaults=True):
    """A run on its way to `outcome`, with the positions of the steps still to undo. -1 is the hook."""

    outcome: str
    cause: str
    left: list[int]


class Progress(msgspec.Struct, omit_defaults=True):
    """The run's own part of its row. The views read it as jsonb, so it never holds a raw NUL."""

    phase: Literal["new", "ready", "active", "ended"] = "new"
    """`ready` is between steps: paused, or letting others have a turn."""
    position: int = 0
    epoch: int = 0
    """Counts visits to steps. An event from an earlier visit is stale."""
    entries: int = 0
    transitions: int = 0
    cost_units: int = 0
    held_units: int = 0
    """The cost of the jobs that are under way."""
    jobs: int = 0
    started_workflows: int = 0
    limits: dict[str, int | None] | None = None
    is_paused: bool = False
    signals: int = 0
    unconsumed: int = 0
    tally: Tally | None = None
    is_awaiting: bool = False
    child: int | None = None
    loops: dict[int, int] | None = None
    to_undo: list[int] | None = None
    has_undone: bool = False
    ending: Ending | None = None
    outcome: str | None = None
    error: str | None = None
    own_keys: list[str] | None = None
    """In a child: the keys, as JSON, that it did not inherit unchanged."""
    trigger: str | None = None
    """In a machine: the event that led to the state about to be entered."""


read_progress = msgspec.json.Decoder(Progress).decode


class Tree(msgspec.Struct):
    id: int
    run_id: int | None
    max_tree_cost_units: int | None = None
    max_tree_spend: int | None = None
    max_tree_workflows: int | None = None
    cost_units: int = 0
    held_units: int = 0
    workflows: int = 0


class Facts(msgspec.Struct, frozen=True):
    """`None` is not loaded."""

    is_due: bool = False
    is_overdue: bool = False
    trace: str | None = None
    inbox: list[tuple[int, str, int | None, int | None, str | None]] | None = None
    trees: list[Tree] | None = None
    live_claims: dict[int, int] | None = None
    has_key: bool | None = None
    signals: list[tuple[int, str, str]] | None = None
    branches: list[tuple[int, int, bool, str]] | None = None
    """Each finished branch's index, epoch, success, and output or error."""
    awaited: list[tuple[int, str, str | None, str | None]] | None = None
    """Each ended run's id, status, error and result."""


NO_FACTS = Facts()
read_facts = msgspec.json.Decoder(Facts).decode


class Run(msgspec.Struct):
    """A snapshot. One that is not stored yet has the id 0."""

    id: int
    revision: int
    definition: str
    progress: str
    state: str | None
    trees: list[int] | None = None
    state_bytes: int | None = None
    facts: Facts = NO_FACTS


class Missing(Exception):
    """The move needs something that is not loaded. Its caller loads that and decides again."""

    def __init__(self, **wants: Any) -> None:
        super().__init__(wants)
        self.wants = wants
