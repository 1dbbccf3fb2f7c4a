"""The handlers' own record of the units in use and of the model's bill, as a check on Queuety's."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Meter:
    def __init__(self) -> None:
        self.running: dict[str, dict[str, int]] = {}
        """By worker, the cost of each file that it has in hand."""
        self.handled = Counter[str]()
        self.peak = 0
        self.calls = Counter[str]()
        """How often the model was called for each file."""
        self.billed = 0

    def bill(self, file: str, price: int) -> int:
        self.calls[file] += 1
        self.billed += price
        return price

    @property
    def in_use(self) -> int:
        return sum(sum(costs.values()) for costs in self.running.values())

    @contextmanager
    def holding(self, worker: str, file: str, cost: int) -> Iterator[None]:
        self.running.setdefault(worker, {})[file] = cost
        self.peak = max(self.peak, self.in_use)
        try:
            yield
        finally:
            self.running[worker].pop(file, None)
            self.handled[worker] += 1
