"""The app: wiring only."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import timedelta
from typing import Any, ParamSpec, Protocol, Self, TypeVar, Unpack, cast, overload

import asyncpg

from queuety_async.context import running
from queuety_async.declarations.declarations import Declarations
from queuety_async.declarations.limits import ALLOWANCE, BUDGET, RATE, declare_allowance, declare_limit
from queuety_async.durable.check import ReplayDifference, check_replay
from queuety_async.durable.function import Durable, DurableOptions
from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.batch import BatchDecorator, BatchJob, BatchOptions
from queuety_async.jobs.catalog import Jobs
from queuety_async.jobs.dispatch import JobCall
from queuety_async.jobs.handler import HANDLER, HandlerOptions, Middleware, Registry
from queuety_async.jobs.job import Job, JobOptions
from queuety_async.jobs.options import Priority
from queuety_async.limits.scopes import Rates, Scopes, declared
from queuety_async.machines.builder import Machine
from queuety_async.machines.guard import Guard
from queuety_async.machines.handle import MachineHandle, MachineStatus
from queuety_async.machines.state import Event
from queuety_async.permits.block import PermitBlock, checked_terms, pretend_permit
from queuety_async.permits.permit import Permit
from queuety_async.schedules.schedule import SCHEDULE, Overlap, Schedules, checked_schedule
from queuety_async.spend.accounts import Accounts
from queuety_async.spend.allowance import Allowance, declared_allowances
from queuety_async.spend.erasure import Erased, Erasure
from queuety_async.spend.owner import acting_for
from queuety_async.store.address import Pool, checked_schema
from queuety_async.store.blocking import Blocking
from queuety_async.store.database import AnyConnection, Database, Session, Settings
from queuety_async.store.schema import open_schema
from queuety_async.values.retention import Retention, checked_retention
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, whole
from queuety_async.worker.settings import WorkerOptions, WorkerSettings, checked_lease
from queuety_async.worker.worker import Worker
from queuety_async.workflows.building.blueprint import Draft
from queuety_async.workflows.building.builder import Workflow
from queuety_async.workflows.building.step_handler import StepHandler
from queuety_async.workflows.catalog import Runs
from queuety_async.workflows.engine.definition import FORMAT, Definition
from queuety_async.workflows.handle import WorkflowHandle
from queuety_async.workflows.status import WorkflowStatus
from queuety_async.workflows.storage.dispatch import RunCall

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")
M = TypeVar("M", bound=Middleware)


class JobDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Job[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Job[P, R, R]: ...


class Queuety:
    """Jobs, workflows and machines in one PostgreSQL schema.

    Building one does no I/O. `async with app:` opens it on the running loop: it installs or upgrades
    the schema, and stores the handlers, budgets, rates and schedules that the app declares.

    Args:
        dsn: By default `QUEUETY_DSN`, read when the app opens.
        schema: The PostgreSQL schema that holds all that Queuety stores.
        pool: An asyncpg pool to use for calls and `transaction()`, in place of one of `pool_size`.
        listen_dsn: A direct connection for wake-ups, when `dsn` is a transaction pooler.
        migrate: `False` only checks the schema.
        resources: A factory of an async context manager. Its value is `current().resources`.
        retention: How long completed and cancelled work, and the history of a long-lived run, are kept.
            `None` keeps them.
        failure_retention: How long buried jobs and failed runs are kept. By default it is for good.
        key_retention: How long an idempotency key is kept, once its run is gone. By default it is for good.
        ledger_retention: How long the ledger keeps each charge; `None` keeps them.
        queue_cost_budgets: How many units may be in use at once in each queue, by name or `prefix*` pattern.
        group_cost_budgets: The same for groups.
        queue_rate_limits: A `Rate` for each queue, or a list of rates that all hold.
        group_rate_limits: The same for groups.
        allowances: What accounts may spend, by name or `prefix*` pattern.
        permit_lease: How long after this process's last sign of life its permits are freed. A handler's
            permits have its worker's `lease`.
    """

    def __init__(
        self,
        dsn: str | None = None,
        *,
        schema: str = "queuety",
        pool: Pool | None = None,
        pool_size: int = 10,
        listen_dsn: str | None = None,
        migrate: bool = True,
        resources: Callable[[], AbstractAsyncContextManager[Any]] | None = None,
        retention: Duration | None = timedelta(days=7),
        failure_retention: Duration | None = None,
        key_retention: Duration | None = None,
        ledger_retention: Duration | None = timedelta(days=400),
        queue_cost_budgets: Mapping[str, int] | None = None,
        group_cost_budgets: Mapping[str, int] | None = None,
        queue_rate_limits: Mapping[str, Rates] | None = None,
        group_rate_limits: Mapping[str, Rates] | None = None,
        allowances: Mapping[str, Allowance] | None = None,
        permit_lease: Duration = 30,
    ) -> None:
        if not isinstance(dsn, str | None):
            raise InvalidDefinition(
                f"dsn must be a string, not a {type(dsn).__name__}. Pass a pool as pool=."
            )
        if not isinstance(pool, asyncpg.Pool | None):
            raise InvalidDefinition(f"pool must be an asyncpg pool, not a {type(pool).__name__}.")
        if not isinstance(migrate, bool):
            raise InvalidDefinition(f"migrate must be True or False, not {migrate!r}.")
        if inspect.isasyncgenfunction(resources) or not (resources is None or callable(resources)):
            raise InvalidDefinition(
                "resources must be a function that returns an async context manager, "
                "such as one decorated with @asynccontextmanager."
            )
        self.db = Database(
            Settings(dsn, checked_schema(schema), pool, listen_dsn, whole(pool_size, "pool_size"), migrate)
        )
        self._blocking = Blocking(self, self.db)
        declarations = Declarations([HANDLER, SCHEDULE, ALLOWANCE, BUDGET, RATE])
        self.registry = Registry(self.db, declarations)
        self.jobs: Jobs = Jobs(self.registry)
        """Finds jobs, dispatches them by name, and acts on many."""
        self.workflows = Runs(self.registry, WorkflowHandle, WorkflowStatus)
        """The `Runs` of durable functions and definitions."""
        self.machines = Runs(self.registry, MachineHandle, MachineStatus)
        """The `Runs` of machines."""
        self.queues: Scopes = Scopes(self.db, "queue")
        """Changes the budgets, rates and pauses of queues."""
        self.groups: Scopes = Scopes(self.db, "group")
        """The same for groups."""
        self.accounts: Accounts = Accounts(self.db)
        """Reads balances, and changes allowances and credit."""
        self._permit_lease = checked_lease(permit_lease, "permit_lease")
        self.schedules: Schedules = Schedules(self.registry)
        """Sets, pauses and lists schedules."""
        self.open_resources = resources
        """The `resources` factory. A process that runs no handler may set it to `None` before opening."""
        self._retention = Retention(
            work=checked_retention(retention, "retention"),
            ledger=checked_retention(ledger_retention, "ledger_retention"),
            failures=checked_retention(failure_retention, "failure_retention"),
            keys=checked_retention(key_retention, "key_retention"),
        )
        for allowance in declared_allowances(allowances):
            declare_allowance(declarations, allowance)
        for limit in (
            *declared("queue", queue_cost_budgets, queue_rate_limits),
            *declared("group", group_cost_budgets, group_rate_limits),
        ):
            declare_limit(declarations, limit)

    def __repr__(self) -> str:
        return f"<Queuety schema={self.db.settings.schema!r}>"

    async def __aenter__(self) -> Self:
        await self.db.open(self._prepare)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.db.close()

    def blocking(self, call: Awaitable[R]) -> R:
        """Make any call of the app from code that is not async, as in `app.blocking(job.dispatch(7))`.

        The first one opens the app on a background thread, until the process exits. It is safe across
        threads and forks.
        """
        return self._blocking.run(call)

    async def _prepare(self, session: Session) -> None:
        await open_schema(session)
        await self.registry.publish(session)
        if self.open_resources is not None:
            session.resources = await session.exits.enter_async_context(self.open_resources())

    @overload
    def job(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[JobOptions]
    ) -> Job[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def job(self, function: Callable[P, R], /, **options: Unpack[JobOptions]) -> Job[P, R, R]: ...
    @overload
    def job(self, /, **options: Unpack[JobOptions]) -> JobDecorator: ...
    def job(self, function: Any = None, /, **options: Unpack[JobOptions]) -> Any:
        """Make a function the handler of a job. Use it as `@app.job` or `@app.job(...)`.

        The handler runs at least once for each dispatch. A plain `def` runs in a thread.
        """
        if function is None:
            return lambda function: Job(self.registry, function, options)
        return Job(self.registry, function, options)

    def batch(self, function: None = None, /, **options: Unpack[BatchOptions]) -> BatchDecorator:
        """Make a function that takes a list the handler of up to `size` jobs at once.

        A batch that is not full starts when its oldest item has waited `wait` seconds.
        """
        if function is not None:
            raise InvalidDefinition("A batch handler needs a size. Write @app.batch(size=100).")
        return cast(BatchDecorator, lambda function: BatchJob(self.registry, function, options))

    @overload
    def step(self, function: Callable[P, R], /, **options: Unpack[HandlerOptions]) -> StepHandler[P, R]: ...
    @overload
    def step(self, /, **options: Unpack[HandlerOptions]) -> Callable[[Callable[P, R]], StepHandler[P, R]]: ...
    def step(self, function: Any = None, /, **options: Unpack[HandlerOptions]) -> Any:
        """Make a function a handler for workflow steps and machine actions."""
        if function is None:
            return lambda function: StepHandler(self.registry, function, options)
        return StepHandler(self.registry, function, options)

    @overload
    def durable(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[DurableOptions]
    ) -> Durable[P, R]: ...
    @overload
    def durable(
        self, /, **options: Unpack[DurableOptions]
    ) -> Callable[[Callable[P, Coroutine[Any, Any, R]]], Durable[P, R]]: ...
    def durable(self, function: Any = None, /, **options: Unpack[DurableOptions]) -> Any:
        """Make an async function a workflow. What it awaits is recorded, and replayed after a crash."""
        if function is None:
            return lambda function: Durable(self.registry, function, options)
        return Durable(self.registry, function, options)

    async def check_replay(self) -> list[ReplayDifference]:
        """List the unfinished runs of durable functions that this code could not take further.

        It replays each run, makes no call, and stores nothing.
        """
        return await check_replay(self.db, self.registry)

    @overload
    def guard(self, function: Callable[[S, Event], bool], /, *, name: str | None = None) -> Guard[S]: ...
    @overload
    def guard(self, /, *, name: str | None = None) -> Callable[[Callable[[S, Event], bool]], Guard[S]]: ...
    def guard(self, function: Any = None, /, *, name: str | None = None) -> Any:
        """Make a pure, synchronous function of `(state, event)` a guard for machines' transitions."""
        if function is None:
            return lambda function: Guard(self.registry, function, name)
        return Guard(self.registry, function, name)

    def middleware(self, function: M) -> M:
        """Run `function(context, call_next)` around every job, step and action. The first is outermost."""
        try:
            inspect.signature(function).bind("context", "call_next")
        except TypeError:
            raise InvalidDefinition("A middleware is an async function of (context, call_next).") from None
        self.registry.middleware.append(function)
        return function

    def workflow(self, name: str) -> Workflow:
        """Begin a workflow's definition."""
        return Workflow(
            self.registry, Draft(Definition(format=FORMAT, name=checked_name(name, "a workflow's name")))
        )

    def machine(self, name: str) -> Machine:
        """Begin a state machine's definition."""
        return Machine(
            self.registry,
            Draft(Definition(format=FORMAT, name=checked_name(name, "a machine's name"), is_machine=True)),
        )

    def schedule(
        self,
        name: str,
        call: JobCall[Any] | RunCall,
        *,
        every: Duration | None = None,
        cron: str | None = None,
        timezone: str = "UTC",
        overlap: Overlap = "allow",
    ) -> None:
        """Dispatch `call` once a tick, however many workers there are. Missed ticks collapse into one."""
        self.schedules.declare(name, call, checked_schedule(name, call, every, cron, timezone, overlap))

    def permit(
        self,
        *,
        uses: Mapping[str, int] | None = None,
        spend: int | None = None,
        labels: Mapping[str, str] | None = None,
        timeout: Duration | None = None,
        priority: Priority = "normal",
    ) -> AbstractAsyncContextManager[Permit]:
        """Make an `async with` block for one call, which is entered once its groups admit it.

        The permit waits in the same line as jobs, and `spend` is charged before the block is entered. After
        `timeout` it raises `TimeoutError`. If it could never fit, or the charge is refused, it raises
        `BudgetExceeded`. In both cases it has taken and charged nothing. If this process dies, the end of its
        lease frees the units, and the charge stays unsettled.
        """
        terms, context = checked_terms(uses, spend, labels, timeout, priority), running.get()
        if context is not None and not self.db.is_open:
            return pretend_permit(context, terms)
        return PermitBlock(self.db, terms, self._permit_lease)

    def acting_for(
        self, account: str | None = None, *, tags: Mapping[str, str] | None = None
    ) -> AbstractContextManager[None]:
        """Make a `with` block that gives this account and these tags to all that is dispatched or charged.

        Whatever that work starts inherits them. Work that names an account of its own keeps that.
        """
        return acting_for(account, tags)

    async def erase(
        self, account: str | None = None, *, tags: Mapping[str, str] | None = None, timeout: Duration = 60
    ) -> Erased:
        """Cancel and remove all the work of an account, or all that has these tags. No compensation runs.

        The ledger keeps only the amounts and times, and when erasing by tags, the accounts. It waits up to
        `timeout` for running handlers to stop, and then raises `TimeoutError`. It is safe to call again.
        """
        return await Erasure(self.db, account, tags).run(timeout)

    def worker(self, **options: Unpack[WorkerOptions]) -> Worker:
        """A worker for this app's handlers. Use it with `async with`, or await `run`, `flush` or `once`."""
        return Worker(self, self.registry, self.schedules, WorkerSettings.checked(options), self._retention)

    async def signal(
        self,
        run_id: int,
        name: str,
        payload: object = None,
        *,
        idempotency_key: str | None = None,
        connection: AnyConnection = None,
    ) -> None:
        """The same as `app.workflows.get(run_id).signal(...)`."""
        await self.workflows.get(run_id).signal(
            name, payload, idempotency_key=idempotency_key, connection=connection
        )

    async def workflow_status(self, run_id: int) -> WorkflowStatus:
        """The same as `app.workflows.get(run_id).status()`."""
        return await self.workflows.get(run_id).status()
