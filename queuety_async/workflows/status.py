"""What can be read about a run."""

from datetime import datetime
from enum import StrEnum
from typing import Any, Self

import msgspec

from queuety_async.values import codec
from queuety_async.workflows.engine.state import State


class WorkflowState(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    WAITING_FOR_SIGNAL = "waiting_for_signal"
    WAITING_FOR_WORKFLOWS = "waiting_for_workflows"
    COMPENSATING = "compensating"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Budget(msgspec.Struct, frozen=True):
    """A run's use, and its limits (`None` where unset). The tree is the nearest that it counts against."""

    transitions: int
    cost_units: int
    spend: int
    started_workflows: int
    public_state_bytes: int
    tree_cost_units: int | None
    tree_spend: int | None
    tree_workflows: int | None
    max_transitions: int | None
    max_cost_units: int | None
    max_for_each_items: int | None
    max_state_bytes: int | None
    max_started_workflows: int | None
    max_spend: int | None
    max_tree_cost_units: int | None
    max_tree_spend: int | None
    max_tree_workflows: int | None


class RunStatus(msgspec.Struct, frozen=True):
    """What workflow runs and machines both have. In a list, `state` is left empty."""

    id: int
    name: str
    error: str | None
    definition_version: str | None
    definition_hash: str
    idempotency_key: str | None
    parent_id: int | None
    root_id: int
    account: str | None
    tags: dict[str, str]
    created_at: datetime
    updated_at: datetime
    finished_at: datetime | None
    wake_at: datetime | None
    budget: Budget
    state: State

    @classmethod
    def select(cls, view: str, *, with_state: bool) -> str:
        plain = [
            name
            for name in (*cls.__struct_fields__, *Budget.__struct_fields__)
            if name not in ("budget", "tags", "state")
        ]
        state = "state::text" if with_state else "NULL AS state"
        return f"SELECT {', '.join(plain)}, tags::text, {state} FROM queuety.{view}"

    @classmethod
    def of(cls, row: Any) -> Self:
        fields = dict(row, tags=codec.decode(row["tags"] or "{}"), state=codec.decode(row["state"] or "{}"))
        fields["budget"] = Budget(*(fields.pop(name) for name in Budget.__struct_fields__))
        fields["status"] = cls.__annotations__["status"](fields["status"])
        return cls(**fields)


class WorkflowStatus(RunStatus, frozen=True):
    """A row of the view `workflow_status`. `parts_*` count the branches or runs that its step waits for."""

    status: WorkflowState
    current_step: int | None
    current_step_name: str | None
    deadline_at: datetime | None
    parts_total: int | None
    parts_succeeded: int | None
    parts_failed: int | None


class TimelineEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A row of the view `workflow_events`. Only a transition has a `number`, counting from 1."""

    number: int | None
    kind: str
    step_name: str | None
    at: datetime
    detail: str | None
    output: Any
    changes: list[dict[str, Any]] | None = None
    """How large values changed, where `output` would have repeated most of them."""


def why_it_ended(run_id: int, status: str, error: str | None) -> str:
    return f"Run {run_id} {'failed' if status == 'failed' else 'was cancelled'}: {error}"
