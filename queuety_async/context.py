"""What a running handler can see and do."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, TypeVar, Unpack, overload

from queuety_async.errors import InvalidPayload, InvalidTransition
from queuety_async.values import codec
from queuety_async.values.readers import reader_of
from queuety_async.values.tags import checked_labels
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, whole

if TYPE_CHECKING:
    import asyncpg

T = TypeVar("T")
Plain = TypeVar("Plain", bound=str | float | None)
Awaited = Literal["job", "run", "permit"]
AttachmentKind = Literal["checkpoint", "progress", "artifact"]
Labels = dict[str, str] | None
Settle = Callable[[int, Labels], Awaitable[None]]


class DurableStepOptions(TypedDict, total=False):
    """They mean what they do for a job, and have the same defaults."""

    max_attempts: int
    backoff: Literal["exponential", "linear", "fixed"] | Sequence[Duration]
    timeout: Duration


class Charge:
    """A row of the ledger."""

    def __init__(self, amount: int, store: Settle) -> None:
        self.amount: int = amount
        """What was charged, or after `settle`, what it came to."""
        self._store = store

    async def settle(self, actual: int, *, labels: Mapping[str, str] | None = None) -> None:
        """Replace the amount with what it really came to, and add `labels` to the charge's own.

        It is always stored, even past a limit. If the database is down, this returns, and the amount is
        stored when the database is back.
        """
        await self._store(whole(actual, "the settled amount", minimum=0), checked_labels(labels))
        self.amount = actual


class Context(ABC):
    """The job that is running: a plain job, or a step, branch or action of a run.

    Once the job is no longer this worker's (cancelled, or taken back), what would store something
    raises `InvalidTransition`. A plain `def` handler calls the methods with `anyio.from_thread.run`.
    """

    __slots__ = ()

    job_id: int
    name: str
    """The handler's name."""
    attempt: int
    """It is 1 on the first attempt."""
    workflow_id: int | None
    """The id of the run or machine."""
    step_name: str | None
    index: int | None
    """A branch's position among its items."""
    error: str | None
    """In a compensation or a hook: why the run is ending."""
    resources: Any
    """The value of the app's `resources=`."""
    trace: str | None
    """What the app's tracer gave when the work was dispatched."""

    _account: str | None = None
    _tags: dict[str, str] | None = None
    _is_body = False
    """Whether this is the body of a durable function, where the app's calls are recorded."""
    _is_durable = False
    """Whether this is such a body or one of its steps, where calling a job doesn't just run it."""

    @property
    def account(self) -> str | None:
        """The account that is charged here: that of `acting_for`, or else the job's own."""
        here = acting.get()
        return (here and here.account) or self._account

    @property
    def tags(self) -> dict[str, str]:
        """The job's tags, with those of `acting_for` on top."""
        here = acting.get()
        return (self._tags or {}) | (here.tags if here else {})

    async def charge(self, amount: int, *, labels: Mapping[str, str] | None = None) -> Charge:
        """Count `amount` against the run, its trees and the account, before spending it.

        It is stored at once, and stays counted if the attempt fails or its worker dies. One that would fit
        but for charges that are not settled yet waits for them. One that would pass a limit is not stored,
        and raises `BudgetExceeded`, which fails the job or run with no retry unless it is caught.
        """
        return Charge(
            amount, await self._charge(whole(amount, "a charge", minimum=0), checked_labels(labels))
        )

    @overload
    async def checkpoint(self, key: str, make: Callable[[], Awaitable[Plain]]) -> Plain: ...
    @overload
    async def checkpoint(self, key: str, make: Callable[[], Plain]) -> Plain: ...
    @overload
    async def checkpoint(self, key: str, make: Callable[[], object]) -> Any: ...
    @overload
    async def checkpoint(self, key: str, make: Callable[[], object], *, type: type[T]) -> T: ...
    async def checkpoint(self, key: str, make: Callable[[], Any], *, type: type[Any] | None = None) -> Any:
        """Call `make` and store its value, unless an earlier attempt of this job did.

        Every attempt gets the value as read back from JSON; `type=` makes that a model.
        """
        key = checked_name(key, "a checkpoint's key", InvalidPayload)
        what = f"the checkpoint {key!r}"
        stored = await self._fetch("checkpoint", key)
        if stored is None:
            value = make()
            stored = codec.encode(
                await value if isawaitable(value) else value,
                what,
                restored_by=reader_of(Any if type is None else type),
            )
            await self._attach("checkpoint", key, stored)
        return codec.decode(stored) if type is None else codec.reader(type, what)(stored)

    @overload
    async def step(
        self, name: str, make: Callable[[], Awaitable[Plain]], **options: Unpack[DurableStepOptions]
    ) -> Plain: ...
    @overload
    async def step(
        self, name: str, make: Callable[[], Plain], **options: Unpack[DurableStepOptions]
    ) -> Plain: ...
    @overload
    async def step(
        self, name: str, make: Callable[[], object], **options: Unpack[DurableStepOptions]
    ) -> Any: ...
    @overload
    async def step(
        self, name: str, make: Callable[[], object], *, type: type[T], **options: Unpack[DurableStepOptions]
    ) -> T: ...
    async def step(self, name: str, make: Callable[[], Any], *, type: Any = None, **options: Any) -> Any:
        """In the body of a durable function: call `make` in this worker, and record its value.

        A replay gets the recorded value. `type=` reads it back from JSON as that type. Out of attempts,
        it raises `JobFailed`.
        """
        raise only_in_a_body("step()", "In a job, checkpoint() keeps a value for later attempts.")

    @overload
    async def wait_for_signal(self, name: str) -> dict[str, Any]: ...
    @overload
    async def wait_for_signal(self, name: str, *, type: type[T]) -> T: ...
    async def wait_for_signal(self, name: str, *, type: Any = None) -> Any:
        """In the body of a durable function: take the oldest signal of that name, or wait for one.

        Two waits for one name at once fail the run, so give each question a name of its own.
        """
        raise only_in_a_body("wait_for_signal()", "In a workflow, add a wait_for_signal step.")

    @overload
    async def transaction(self) -> "asyncpg.Connection[Any]": ...
    @overload
    async def transaction(self, session: T) -> T: ...
    async def transaction(self, session: Any = None) -> Any:
        """A connection whose writes commit together with this job's completion, or not at all.

        Given a SQLAlchemy `AsyncSession` or `AsyncConnection`, the completion joins its transaction
        instead. Leave it open and uncommitted: Queuety commits or rolls back, and closes it.
        """
        return await self._begin(session)

    async def emit(self, data: object) -> None:
        """Append a chunk to the `stream()` of this job's run or machine, or else of the job.

        It doesn't wait for the commit. Chunks keep their order, and are stored before the job completes.
        """
        await self._emit(codec.encode(data, "the chunk"))

    async def progress(self, value: object) -> None:
        """Show `value` in this job's status, in place of the last one."""
        await self._attach("progress", "", codec.encode(value, "the progress"))

    async def put_artifact(self, name: str, value: object) -> None:
        """Store a value with the run, or else with the job, outside the state and its budget."""
        name = checked_name(name, "an artifact's name", InvalidPayload)
        await self._attach("artifact", name, codec.encode(value, f"the artifact {name!r}"))

    async def get_artifact(self, name: str, default: Any = None) -> Any:
        """The artifact that this run or job has under `name`, or `default`."""
        stored = await self._fetch("artifact", checked_name(name, "an artifact's name", InvalidPayload))
        return default if stored is None else codec.decode(stored)

    def _parent_in(self, db: object) -> "ParentRun | None":
        """The run that work belongs to if it is dispatched to `db` from here."""
        return None

    def _waiting_for(
        self, session: object, kind: Awaited, id: int, fail: Callable[[Exception], None]
    ) -> AbstractContextManager[None]:
        """Entered while the handler waits for other work. `fail` ends a wait that could never end."""
        return nullcontext()

    @abstractmethod
    async def _charge(self, amount: int, labels: Labels) -> Settle: ...

    @abstractmethod
    async def _begin(self, session: Any) -> Any: ...

    @abstractmethod
    async def _emit(self, data: str) -> None: ...

    @abstractmethod
    async def _attach(self, kind: AttachmentKind, name: str, value: str) -> None: ...

    @abstractmethod
    async def _fetch(self, kind: AttachmentKind, name: str) -> str | None: ...


class ParentRun(NamedTuple):
    """The run that a handler belongs to, as the work that it dispatches sees it."""

    id: int
    is_own_step: bool
    """The handler is a job of the run itself, and not a plain job that belongs to it."""
    is_cleanup: bool
    """The handler is a compensation or a hook, or follows from one."""
    is_stopping: bool
    """The handler has been told to stop."""


class Acting(NamedTuple):
    """What the `acting_for` blocks around the running code say."""

    account: str | None
    tags: dict[str, str]


running: ContextVar[Context | None] = ContextVar("queuety_context", default=None)
acting: ContextVar[Acting | None] = ContextVar("queuety_acting", default=None)


class WrongPlace(InvalidTransition):
    """A call is made where it can't work. A step that raises this is not tried again."""


def only_in_a_body(what: str, cure: str) -> WrongPlace:
    return WrongPlace(f"{what} works only in the body of a durable function. {cure}")


def current() -> Context:
    """The context of the handler that is running."""
    context = running.get()
    if context is None:
        raise InvalidTransition(
            "current() works only in a handler that a worker runs. "
            "To call one directly, use testing.context()."
        )
    return context
