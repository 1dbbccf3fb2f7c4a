"""A context for calling a handler directly, with no database."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ParamSpec

from queuety_async.context import AttachmentKind, Context, Labels, Settle, running
from queuety_async.errors import BudgetExceeded, InvalidTransition
from queuety_async.values import codec

P = ParamSpec("P")


@dataclass(kw_only=True)
class FakeContext(Context):
    """Keeps in memory what the handler stores, for the test to look at."""

    job_id: int = 1
    name: str = "handler"
    attempt: int = 1
    workflow_id: int | None = None
    step_name: str | None = None
    index: int | None = None
    error: str | None = None
    resources: Any = None
    trace: str | None = None
    # A default value would hide the property that `Context` has of each name. A factory doesn't.
    account: str | None = field(default_factory=lambda: None)
    tags: dict[str, str] = field(default_factory=dict)
    max_spend: int | None = None
    connection: Any = None
    """What `transaction()` returns."""
    charges: list[int] = field(default_factory=list)
    labels: list[dict[str, str]] = field(default_factory=list)
    """Those of each charge."""
    emitted: list[Any] = field(default_factory=list)
    checkpoints: dict[str, Any] = field(default_factory=dict)
    artifacts: dict[str, Any] = field(default_factory=dict)
    last_progress: Any = None

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(f"_{name}" if name in ("account", "tags") else name, value)

    async def _charge(self, amount: int, labels: Labels) -> Settle:
        needed, position = sum(self.charges) + amount, len(self.charges)
        if self.max_spend is not None and needed > self.max_spend:
            raise BudgetExceeded("max_spend", self.max_spend, needed, f"for a charge of {amount}")
        self.charges.append(amount)
        self.labels.append(labels or {})

        async def settle(actual: int, more_labels: Labels) -> None:
            self.charges[position] = actual
            self.labels[position] |= more_labels or {}

        return settle

    async def _begin(self, session: Any) -> Any:
        if session is None and self.connection is None:
            raise InvalidTransition("The handler calls transaction(). Pass connection= to testing.context().")
        return self.connection if session is None else session

    async def _emit(self, data: str) -> None:
        self.emitted.append(codec.decode(data))

    async def _attach(self, kind: AttachmentKind, name: str, value: str) -> None:
        if kind == "progress":
            self.last_progress = codec.decode(value)
        else:
            self._named(kind)[name] = codec.decode(value)

    async def _fetch(self, kind: AttachmentKind, name: str) -> str | None:
        return codec.dump(self._named(kind)[name]) if name in self._named(kind) else None

    def _named(self, kind: AttachmentKind) -> dict[str, Any]:
        return self.checkpoints if kind == "checkpoint" else self.artifacts


def _as_current(make: Callable[P, FakeContext]) -> Callable[P, AbstractContextManager[FakeContext]]:
    """Takes its parameters from `make`, so that a type checker knows them."""

    @contextmanager
    def context(*args: P.args, **fields: P.kwargs) -> Iterator[FakeContext]:
        fake = make(*args, **fields)
        token = running.set(fake)
        try:
            yield fake
        finally:
            running.reset(token)

    return context


context = _as_current(FakeContext)
"""In `with context(attempt=2) as fake:`, `current()` gives a `FakeContext` that has those fields."""
