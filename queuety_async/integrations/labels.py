"""Map any number of queues and groups to a bounded set of metric labels."""

from collections import defaultdict
from collections.abc import Iterable

from queuety_async.monitoring import BudgetUsage

MOST_NAMES = 50
OTHER = "(other)"


class Labels:
    """A name that the app gave a limit of its own is its label; else its pattern is; else the name.

    Each kind has the first `MOST_NAMES` labels that it meets, for good: a choice of the busiest would be
    bounded in each scrape, but not in the store that keeps them all.
    """

    def __init__(self) -> None:
        self._given: defaultdict[str, set[str]] = defaultdict(set)
        self._declared: set[tuple[str, str]] = set()
        self._patterns: list[tuple[str, str]] = []

    def learn(self, budgets: Iterable[BudgetUsage]) -> None:
        """Take note of the limits, and label them before tenants' names use up the room."""
        notable = [row for row in budgets if row.is_pattern or row.declared_budget or row.declared_rate]
        self._declared = {(row.kind, row.name) for row in notable}
        patterns = [(row.kind, row.name) for row in notable if row.is_pattern]
        self._patterns = sorted(patterns, key=lambda pattern: -len(pattern[1]))
        for row in notable:
            self.of(row.kind, row.name)

    def of(self, kind: str, name: str) -> str:
        if (kind, name) not in self._declared:
            matches = (each for of, each in self._patterns if of == kind and name.startswith(each[:-1]))
            name = next(matches, name)
        given = self._given[kind]
        if len(given) < MOST_NAMES:
            given.add(name)
        return name if name in given else OTHER
