"""A run's limits. Reaching one is fine; a move that would pass one raises `BudgetExceeded`."""

from typing import TYPE_CHECKING

from queuety_async.errors import BudgetExceeded
from queuety_async.values.codec import LARGEST_VALUE
from queuety_async.workflows.engine.definition import TREE_LIMITS
from queuety_async.workflows.engine.run import Missing, Tree

if TYPE_CHECKING:
    from queuety_async.workflows.engine.move import Move

MOST_ITEMS = 250_000
MOST_INHERITED_BYTES = 2**30


def check(move: "Move", budget: str, needed: int, ceiling: int | None = None) -> None:
    """`ceiling` is what holds whatever the run's own limit is."""
    limit = move.limits.get(budget)
    if limit is not None and needed > limit:
        raise exceeded(move, budget, limit, needed)
    if ceiling is not None and needed > ceiling:
        raise exceeded(move, f"the hard limit on {budget}", ceiling, needed)


def exceeded(move: "Move", budget: str, limit: int, needed: int) -> BudgetExceeded:
    return BudgetExceeded(budget, limit, needed, f"for {move.step_name!r}")


def check_transition(move: "Move") -> None:
    check(move, "max_transitions", move.progress.transitions + 1)


def check_state(move: "Move", size: int) -> None:
    check(move, "max_state_bytes", size, LARGEST_VALUE)


def check_cost(move: "Move", units: int) -> None:
    if units:
        check(move, "max_cost_units", move.progress.cost_units + move.progress.held_units + units)
        for limit, used in _tree_costs(move):
            if used + units > limit:
                raise exceeded(move, "max_tree_cost_units", limit, used + units)


def cost_room(move: "Move") -> float:
    """The units that the run can still afford."""
    if move.run.trees and move.run.facts.trees is None:
        raise Missing(trees=True)
    limit = move.limits.get("max_cost_units")
    own = float("inf") if limit is None else limit - move.progress.cost_units - move.progress.held_units
    return min([own, *(limit - used for limit, used in _tree_costs(move))])


def count_descendants(move: "Move", count: int) -> None:
    for tree in move.trees:
        needed = tree.workflows + move.new_descendants + count
        if count and tree.max_tree_workflows is not None and needed > tree.max_tree_workflows:
            raise exceeded(move, "max_tree_workflows", tree.max_tree_workflows, needed)
    move.new_descendants += count


def _tree_costs(move: "Move") -> list[tuple[int, int]]:
    """Trees are not loaded for a first try. If one has no room, the commit is refused, and then they are."""
    if not move.trees:
        return []
    change = sum(move.cost_change)
    return [
        (tree.max_tree_cost_units, tree.cost_units + tree.held_units + change)
        for tree in move.trees
        if tree.max_tree_cost_units is not None
    ]


def plant_tree(move: "Move") -> None:
    """Start counting this run's tree, if it has tree limits of its own."""
    own = {budget: limit for budget in TREE_LIMITS if (limit := move.limits.get(budget)) is not None}
    if not own:
        return
    [id] = move.new_ids(1)
    progress = move.progress  # a fork begins with counters
    tree = Tree(id, None, cost_units=progress.cost_units, workflows=progress.started_workflows, **own)
    move.trees = [*move.trees, tree]
    move.planted = tree
