"""A run's limits, each beside its use and under the name that people read."""

import msgspec

from queuety_async.workflows.status import Budget

# For each limit: its name in words, and the field of a `Budget` that holds its use.
RUN_LIMITS: dict[str, tuple[str, str | None]] = {
    "max_spend": ("Spend", "spend"),
    "max_cost_units": ("Cost units", "cost_units"),
    "max_transitions": ("Transitions", "transitions"),
    "max_state_bytes": ("State bytes", "public_state_bytes"),
    "max_started_workflows": ("Runs started", "started_workflows"),
    "max_for_each_items": ("Fan-out items", None),
    "max_tree_spend": ("Tree spend", "tree_spend"),
    "max_tree_cost_units": ("Tree cost units", "tree_cost_units"),
    "max_tree_workflows": ("Tree runs", "tree_workflows"),
}
# Three of the limits count something else in a durable function.
DURABLE_LABELS = {
    "max_transitions": "Calls",
    "max_for_each_items": "Calls at once",
    "max_state_bytes": "Record bytes",
}


class RunLimit(msgspec.Struct, frozen=True):
    """`used` is `None` for a limit that keeps no count, and `limit` for one that is not set."""

    name: str
    label: str
    used: int | None
    limit: int | None


def run_limits(budget: Budget, *, is_durable: bool = False) -> list[RunLimit]:
    """The limits that can be set on a run. Those of a tree are left out unless it counts against one."""
    has_tree = budget.tree_workflows is not None
    labels = DURABLE_LABELS if is_durable else {}
    return [
        RunLimit(name, labels.get(name, label), getattr(budget, use) if use else None, getattr(budget, name))
        for name, (label, use) in RUN_LIMITS.items()
        if has_tree or not name.startswith("max_tree_")
    ]
