"""What `@app.durable` makes of a function."""

import sys
from collections.abc import Callable, Coroutine, Mapping
from contextvars import copy_context
from functools import cached_property, partial
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar, Unpack

from queuety_async.context import WrongPlace, running
from queuety_async.durable.context import BodyContext, Origin
from queuety_async.durable.digests import by_name, digest
from queuety_async.durable.engine.reactions import DurableBody
from queuety_async.durable.replay.body import Body
from queuety_async.durable.replay.ending import StartOver
from queuety_async.durable.replay.record import CallId
from queuety_async.errors import BudgetExceeded, InvalidDefinition, InvalidPayload, InvalidTransition
from queuety_async.jobs.handler import Handler, Registry
from queuety_async.jobs.options import PRIORITIES, Priority, one_of, refuse_unknown
from queuety_async.spend.owner import checked_detached
from queuety_async.store.database import AnyConnection
from queuety_async.values import codec
from queuety_async.values.tags import checked_account, checked_tags
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, seconds
from queuety_async.workflows.building.blueprint import checked_limit
from queuety_async.workflows.engine.definition import FORMAT, LIMITS, Definition
from queuety_async.workflows.engine.run import BodyProgress, Progress
from queuety_async.workflows.handle import Limits, WorkflowHandle
from queuety_async.workflows.storage.dispatch import Bundle, RunCall, dispatch_run, dispatch_runs

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class DurableOptions(Limits, total=False):
    name: str
    version: str
    queue: str
    priority: Priority
    must_complete_within: Duration
    cleanup_spend: int


class RunOptions(Limits, total=False):
    idempotency_key: str
    account: str
    detached: bool
    tags: Mapping[str, str]
    connection: AnyConnection
    priority: Priority
    delay: Duration
    must_complete_within: Duration
    cleanup_spend: int


class DurableHandle(WorkflowHandle, Generic[R_co]):
    """The handle of a run of a durable function."""

    __slots__ = ()

    async def result(self, timeout: Duration | None = None) -> R_co:  # type: ignore[override]
        """What the function returns. Raises `WorkflowFailed` if it never will, or `TimeoutError`."""
        value: Any = await super().result(timeout)
        return value  # type: ignore[no-any-return]


class DurableWithOptions(Generic[P, R]):
    """A durable function with options for one run, or for many."""

    def __init__(self, function: "Durable[P, R]", given: RunOptions) -> None:
        self._function = function
        self._given = given
        owner = f"A run of {function.run_name!r}"
        refuse_unknown(given, owner, RunOptions)
        key, tags = given.get("idempotency_key"), given.get("tags")
        self._key = None if key is None else checked_name(key, "idempotency_key")
        self._tags = None if tags is None else checked_tags(tags) or None
        self._account = None if (account := given.get("account")) is None else checked_account(account)
        self._is_detached = checked_detached(given.get("detached"))
        self._limits = _checked_limits(given)
        priority, delay = given.get("priority"), given.get("delay")
        body = BodyProgress(
            priority=None if priority is None else one_of(priority, "priority", PRIORITIES),
            delay=None if delay is None else seconds(delay, "delay", allow_zero=True) or None,
        )
        self._progress = codec.dump(
            Progress(limits=self._limits or None, deadline=_deadline(given), body=body)
        )

    def options(self, **options: Unpack[RunOptions]) -> "DurableWithOptions[P, R]":
        """Return this function with further options, which override those that it has."""
        return DurableWithOptions(self._function, self._given | options)

    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> RunCall:
        """Make a call with these arguments, for `app.workflows.dispatch_many` or a schedule."""
        function = self._function
        payload = function.signature.encode_arguments(args, kwargs)
        limit = self._limits.get("max_state_bytes", function.limits.get("max_state_bytes"))
        if limit is not None and (size := len(payload.encode())) > limit:
            raise BudgetExceeded(
                "max_state_bytes", limit, size, f"for the arguments of {function.run_name!r}"
            )
        call = RunCall(function.bundle, payload, self._key, self._tags, self._given.get("connection"))
        call.account, call.is_detached = self._account, self._is_detached
        call.progress, call.decode = self._progress, function.signature.decode_result
        if (context := running.get()) is not None and context._is_body:
            call.digest = digest(by_name(function, args, kwargs))
        return call

    async def dispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> DurableHandle[R]:
        """Store a run. On return it is committed, or is part of the given connection's transaction."""
        call, registry = self.bind(*args, **kwargs), self._function.registry
        if isinstance(context := running.get(), BodyContext):
            handle: DurableHandle[R] = await context._dispatch(
                self._function.run_name, call, partial(self._dispatch_on, call)
            )
            return handle
        run = await dispatch_run(registry, call)
        return DurableHandle(registry, run.id, created=run.is_new, decode=call.decode)

    async def _dispatch_on(self, call: RunCall, connection: AnyConnection) -> DurableHandle[R]:
        registry = self._function.registry
        [run] = await dispatch_runs(registry, [call], connection)
        return DurableHandle(registry, run.id, created=run.is_new)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        """In the body of a durable function: run this one as its child, and give its result."""
        name = self._function.run_name
        if not isinstance(context := running.get(), BodyContext):
            raise WrongPlace(
                f"The durable function {name!r} can be awaited only in the body of another. "
                f"From here, use `run = await {name}.dispatch(...)`, and then `await run.result()`."
            )
        return context._call_run(
            self._function.registry, partial(self.bind, *args, **kwargs), sys._getframe(1)
        )


class Durable(Handler, DurableWithOptions[P, R]):
    """A durable function. As a handler it is named with its version, so that two can stand side by side."""

    is_step = True

    def __init__(self, registry: Registry, function: Callable[P, Any], given: DurableOptions) -> None:
        self.run_name = checked_name(
            given.get("name", getattr(function, "__name__", None)), "a function's name"
        )
        """The name of its runs."""
        owner = f"The durable function {self.run_name!r}"
        refuse_unknown(given, owner, DurableOptions)
        version = given.get("version")
        self.version = None if version is None else checked_name(version, "version")
        work: Any = {name: value for name, value in given.items() if name in ("queue", "priority")}
        name = handler_name(self.run_name, self.version)
        Handler.__init__(self, registry, function, work | {"name": name})
        if not self.is_async:
            raise InvalidDefinition(f"{owner} must be an `async def`.")
        self.signature.check_is_by_name()
        self.limits = {name: limit for name, limit in _checked_limits(given).items() if limit is not None}
        options = self.declared.complete()
        step = DurableBody(
            name=self.run_name, handler=name, queue=options.queue or "", priority=options.priority or ""
        )
        self.bundle = Bundle(
            Definition(
                format=FORMAT,
                name=self.run_name,
                version=self.version,
                steps=(step,),
                is_durable=True,
                limits=self.limits,
                deadline=_deadline(given),
            )
        )
        DurableWithOptions.__init__(self, self, {})
        registry.add(self)

    def __repr__(self) -> str:
        return f"<durable function {self.name!r}>"

    def start_over(self, /, *args: P.args, **kwargs: P.kwargs) -> NoReturn:
        """End the body, and begin this same run again with these arguments and an empty record."""
        context = running.get()
        if not isinstance(context, BodyContext) or context.function is not self:
            raise InvalidTransition(f"start_over() works only in the body of {self.name!r} itself.")
        raise StartOver(self.signature.encode_arguments(args, kwargs))

    def new_body(self, arguments: str, origin: Origin, began_at: float) -> Body:
        """A body that has not run yet."""
        try:
            decoded = self.signature.decode_arguments(arguments)
        except InvalidPayload as error:
            cure = "Deploy code that takes these arguments. To remove or retype one, use a new version=."
            raise InvalidPayload(f"{error}. {cure}") from None
        body = Body(began_at, self._is_registered)
        body.loop.name = self.run_name
        variables = copy_context()
        variables.run(running.set, BodyContext(body, self, self.run_name, origin))
        body.start(partial(self._run, decoded), variables, self._line)
        return body

    async def _run(self, arguments: dict[str, Any]) -> str:
        value = await self.function(**arguments)
        try:
            return "null" if value is None else self.signature.encode_result(value)
        except InvalidPayload as error:
            raise InvalidPayload(f"{error} ({self._line})") from None

    @cached_property
    def _line(self) -> str:
        code = getattr(self.function, "__code__", None)
        return self.name if code is None else f"{code.co_filename}, line {code.co_firstlineno}"

    def _is_registered(self, call: CallId) -> bool:
        handlers = self.registry.handlers
        if call.kind == "child":
            return any(isinstance(each, Durable) and each.run_name == call.name for each in handlers.values())
        return call.kind != "job" or call.name in handlers


def handler_name(name: str, version: str | None) -> str:
    return name if version is None else f"{name}@{version}"


def _deadline(given: Mapping[str, Any]) -> float | None:
    duration = given.get("must_complete_within")
    return None if duration is None else seconds(duration, "must_complete_within")


def _checked_limits(given: Mapping[str, Any]) -> dict[str, int | None]:
    return {
        name: None if limit is None else checked_limit(name, limit)
        for name, limit in given.items()
        if name in LIMITS or name == "cleanup_spend"
    }
