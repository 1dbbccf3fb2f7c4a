"""A run's limits. Reaching one is fine; a move that would pass one raises `BudgetExceeded`."""

from collections.abc import Mapping, Sequence

from queuety_async.errors import BudgetExceeded
from queuety_async.values.codec import LARGEST_VALUE
from queuety_async.workflows.engine.definition import TREE_LIMITS, Definition, check_limits_are_known
from queuety_async.workflows.engine.run import Missing, Progress, Run, Tree

MOST_ITEMS = 250_000
MOST_INHERITED_BYTES = 2**30


class Guardrails:
    """The limits of one run during one move, and what that move adds to the run's trees.

    A worker first decides a move without loading the trees. If one of them has no room, the database
    refuses that move, and the worker decides it again with the trees loaded.
    """

    new_tree: Tree | None = None
    new_descendants = 0

    def __init__(self, definition: Definition, run: Run, progress: Progress) -> None:
        """`progress` is the move's own, which changes as the move goes on."""
        self.limits: Mapping[str, int | None] = definition.limits
        if progress.limits:
            check_limits_are_known(progress.limits)
            self.limits = definition.limits | progress.limits
        self.trees: Sequence[Tree] = run.facts.trees or ()
        self._definition = definition
        self._run = run
        self._progress = progress
        self._cost_before = progress.cost_units
        self._held_before = progress.held_units

    @property
    def added_cost_units(self) -> int:
        return self._progress.cost_units - self._cost_before

    @property
    def added_held_units(self) -> int:
        return self._progress.held_units - self._held_before

    def check(self, budget: str, needed: int, ceiling: int | None = None) -> None:
        """`ceiling` is a fixed limit that holds whatever the run's own limit is."""
        limit = self.limits.get(budget)
        if limit is not None and needed > limit:
            raise self.exceeded(budget, limit, needed)
        if ceiling is not None and needed > ceiling:
            raise self.exceeded(f"the hard limit on {budget}", ceiling, needed)

    def exceeded(self, budget: str, limit: int, needed: int) -> BudgetExceeded:
        step_name = self._definition.step_name(self._progress.position)
        return BudgetExceeded(budget, limit, needed, f"for {step_name!r}")

    def check_transition(self) -> None:
        self.check("max_transitions", self._progress.transitions + 1)

    def check_state(self, size: int) -> None:
        self.check("max_state_bytes", size, LARGEST_VALUE)

    def check_cost(self, units: int) -> None:
        if units:
            self.check("max_cost_units", self._progress.cost_units + self._progress.held_units + units)
            for tree in self.trees:
                limit, needed = tree.max_tree_cost_units, self._cost_in(tree) + units
                if limit is not None and needed > limit:
                    raise self.exceeded("max_tree_cost_units", limit, needed)

    def affordable_units(self) -> float:
        if self._run.trees and self._run.facts.trees is None:
            raise Missing  # every load brings the trees
        room = [
            tree.max_tree_cost_units - self._cost_in(tree)
            for tree in self.trees
            if tree.max_tree_cost_units is not None
        ]
        if (limit := self.limits.get("max_cost_units")) is not None:
            room.append(limit - self._progress.cost_units - self._progress.held_units)
        return min(room, default=float("inf"))

    def count_descendants(self, count: int) -> None:
        for tree in self.trees:
            needed = tree.workflows + self.new_descendants + count
            if count and tree.max_tree_workflows is not None and needed > tree.max_tree_workflows:
                raise self.exceeded("max_tree_workflows", tree.max_tree_workflows, needed)
        self.new_descendants += count

    def needs_own_tree(self) -> bool:
        """A run shares the tree of an ancestor of the same workflow, if that is at least as tight.

        A tree of its own could refuse nothing more. And a run that dispatches itself would count against
        one tree for each generation before it.
        """
        own = self._own_tree_limits()
        return bool(own) and not any(
            tree.workflow == self._definition.name
            and all(
                getattr(tree, budget) is not None and getattr(tree, budget) <= own[budget] for budget in own
            )
            for tree in self.trees
        )

    def _own_tree_limits(self) -> dict[str, int]:
        return {budget: limit for budget in TREE_LIMITS if (limit := self.limits.get(budget)) is not None}

    def create_tree(self, id: int) -> None:
        """Begin to count the run and its descendants. A fork's counters don't begin at 0."""
        self.new_tree = Tree(
            id,
            self._definition.name,
            cost_units=self._progress.cost_units,
            workflows=self._progress.started_workflows,
            **self._own_tree_limits(),
        )
        self.trees = [*self.trees, self.new_tree]

    def _cost_in(self, tree: Tree) -> int:
        """What the tree will have used and will hold, if the move commits as it stands."""
        return tree.cost_units + tree.held_units + self.added_cost_units + self.added_held_units
