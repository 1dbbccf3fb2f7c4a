"""What `@app.job` makes of a function."""

import hashlib
import sys
from collections.abc import Callable, Coroutine, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack

import msgspec

from queuety_async.context import only_in_a_body, running
from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.dispatch import JobCall, dispatch_job
from queuety_async.jobs.handle import JobHandle
from queuety_async.jobs.handler import Handler, HandlerOptions, Registry
from queuety_async.jobs.keys import Debounce, fill_key
from queuety_async.jobs.options import Options, Spec, WorkOptions, checked_options, refuse_unknown
from queuety_async.jobs.status import JobStatus
from queuety_async.spend.owner import checked_detached
from queuety_async.store.database import AnyConnection
from queuety_async.store.paging import checked_id
from queuety_async.values import codec
from queuety_async.values.tags import checked_tags
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, seconds

P = ParamSpec("P")
R = TypeVar("R")
Returned = TypeVar("Returned")
Hook = TypeVar("Hook", bound=Callable[[JobStatus], Any])


class KeyOptions(TypedDict, total=False):
    """What a job's handler or a dispatch can set, and a step can't."""

    ordered_by: str
    debounce: Debounce


class JobOptions(HandlerOptions, KeyOptions, total=False):
    pass


class DispatchOptions(WorkOptions, KeyOptions, total=False):
    delay: Duration
    run_at: datetime
    unique: bool | str
    after: "JobHandle[Any] | int"
    connection: AnyConnection
    tags: Mapping[str, str]
    detached: bool


class Recipe:
    """Makes calls from payloads, for a handler's options with a dispatch's own on top."""

    def __init__(
        self,
        name: str,
        declared: Options,
        given: Mapping[str, Any],
        defaults: Callable[[set[str] | None], str],
    ) -> None:
        owner = f"a dispatch of {name!r}"
        options = dict(given)
        self._name = name
        self._connection = options.pop("connection", None)
        self._more = _timing(
            options.pop("delay", None), options.pop("run_at", None), options.pop("after", None)
        )
        if (tags := options.pop("tags", None)) is not None and (tags := checked_tags(tags)):
            self._more["tags"] = codec.dump(tags)
        if checked_detached(options.pop("detached", False)):
            self._more["is_detached"] = True
        unique = options.pop("unique", None)
        self._is_unique_by_arguments = unique is True
        if unique is not None and not isinstance(unique, bool):
            self._more["unique_key"] = "key:" + checked_name(unique, f"unique of {owner}")
        self._options = (
            checked_options(options, owner, takes=DispatchOptions).over(declared) if options else declared
        ).complete()
        self._options.check_limit_has_group(f"A dispatch of {name!r}")
        _refuse_combinations(self._options, given, owner)
        if self._options.batch is not None:
            self._more["is_item"] = True
        needed = None if unique is True else self._options.defaults_needed
        self.reads = self._options.reads
        self._defaults: dict[str, Any] = {} if needed == set() else codec.decode(defaults(needed))
        self._keyless_spec = (
            None if self._options.is_templated else self._options.spec(name, {}, **self._more)
        )
        self._spec = self._make_spec({}) if needed == set() else None

    def call(self, payload: str, decode: Callable[[str], Any]) -> JobCall[Any]:
        return JobCall(
            self._spec or self._make_spec(codec.decode(payload)), payload, decode, self._connection
        )

    def _make_spec(self, arguments: dict[str, Any]) -> Spec:
        """`queuety.key_fields` makes the same keys for a dispatch from SQL."""
        options, values = self._options, self._defaults | arguments
        spec = self._keyless_spec or options.spec(self._name, values, **self._more)
        if self._is_unique_by_arguments:
            spec = msgspec.structs.replace(spec, unique_key=self._digest(arguments))
        if options.ordered_by is not None:
            spec = _with_order_key(spec, fill_key(options.ordered_by, values))
        if (debounce := options.debounce) is not None:
            key = self._digest(arguments) if debounce.key is None else fill_key(debounce.key, values)
            spec = _with_debounce(spec, debounce, key)
        return spec

    def _digest(self, arguments: dict[str, Any]) -> str:
        """Defaults are left out rather than filled in, since a dispatch by name may not know them."""
        chosen = {
            name: value
            for name, value in arguments.items()
            if name not in self._defaults or not codec.is_same(value, self._defaults[name])
        }
        return hashlib.sha256(msgspec.json.encode(chosen, order="sorted")).hexdigest()


def _with_order_key(spec: Spec, key: str) -> Spec:
    """The keys of `ordered_by` are shared by all handlers."""
    return msgspec.structs.replace(spec, order_key="key:" + key)


def _with_debounce(spec: Spec, debounce: Debounce, key: str) -> Spec:
    """The unique key merges dispatches until the job starts. The order key then holds back the next job."""
    return msgspec.structs.replace(
        spec,
        unique_key=f"debounce:{key}",
        order_key=f"debounce:{key}:{spec.handler}",
        is_debounced=True,
        delay=debounce.seconds,
        max_wait=debounce.max_wait,
    )


def _refuse_combinations(options: Options, given: Mapping[str, Any], owner: str) -> None:
    if options.debounce is not None:
        others = {**given, "ordered_by": options.ordered_by}
        for name in ("ordered_by", "unique", "delay", "run_at", "after"):
            if others.get(name) not in (None, False):
                raise InvalidDefinition(
                    f"debounce decides when a job runs and which dispatches merge, "
                    f"so {owner} can't have {name} too."
                )
    if options.batch is not None:
        if options.ordered_by is not None:
            raise InvalidDefinition(f"A batch runs its items together, so {owner} can't have ordered_by.")
        amounts = (options.cost_units, options.rate_units, *(units for _, units in options.uses or ()))
        for amount in amounts:
            if isinstance(amount, str):
                raise InvalidDefinition(
                    f"A batch is admitted once, so {owner} can't take the amount {amount!r} from one item. "
                    "Take a permit for the whole call inside the handler."
                )


def _timing(
    delay: Duration | None, run_at: datetime | None, after: "JobHandle[Any] | int | None"
) -> dict[str, Any]:
    timing: dict[str, Any] = {}
    if run_at is not None:
        if delay is not None:
            raise InvalidDefinition("Give delay or run_at, not both.")
        if not isinstance(run_at, datetime) or run_at.utcoffset() is None:
            raise InvalidDefinition(f"run_at must be a datetime with a time zone, not {run_at!r}.")
        try:
            timing["run_at"] = run_at.astimezone(UTC)
        except OverflowError:
            raise InvalidDefinition(
                f"run_at is {run_at}, which in UTC is outside the years 1 to 9999."
            ) from None
    elif delay is not None and (wait := seconds(delay, "delay", allow_zero=True)):
        timing["delay"] = wait
    if after is not None:
        timing = (timing or {"delay": 0.0}) | {
            "after_id": after.id if isinstance(after, JobHandle) else checked_id(after, "job")
        }
    return timing


class JobWithOptions(Generic[P, R]):
    """A job handler with options for one dispatch, or for many."""

    def __init__(self, handler: Handler, given: DispatchOptions) -> None:
        self._handler = handler
        self._given = given
        handler.check_rate_units(given.get("rate_units"))
        self.recipe = Recipe(handler.name, handler.declared, given, handler.signature.encode_defaults)
        signature = handler.signature
        if not signature.takes_any_name and (unknown := self.recipe.reads - signature.named.keys()):
            raise InvalidDefinition(
                f"A template of {handler.name!r} reads {min(unknown)!r}, which is not one of its parameters."
            )

    def options(self, **options: Unpack[DispatchOptions]) -> "AwaitableJob[P, R]":
        """Return this job with further options, which override those that it has."""
        return AwaitableJob(self._handler, self._given | options)

    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> JobCall[R]:
        """Make a call with these arguments, for `app.jobs.dispatch_many` or a schedule."""
        signature = self._handler.signature
        return self.recipe.call(signature.encode_arguments(args, kwargs), signature.decode_result)

    async def dispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> JobHandle[R]:
        """Store the job. On return it is committed, or is part of the given connection's transaction."""
        call = self.bind(*args, **kwargs)
        context: Any = running.get()
        if context is not None and context._is_body:
            handle: JobHandle[R] = await context._dispatch_job(self._handler, call)
            return handle
        return await dispatch_job(self._handler.registry, call)


class AwaitableJob(JobWithOptions[P, R]):
    """What `options()` returns."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        """In the body of a durable function: run the job with these options, and give its result."""
        context: Any = running.get()
        if context is None or not context._is_durable:
            name = self._handler.name
            raise only_in_a_body(f"Awaiting {name}.options(...)(...)", "From here, use .dispatch(...).")
        call: Coroutine[Any, Any, R] = context._call_job(self, args, kwargs, sys._getframe(1))
        return call


class Job(Handler, JobWithOptions[P, R], Generic[P, R, Returned]):
    """A job handler. Calling it runs the plain function, except in a durable function, where it is a job."""

    takes: type = JobOptions
    """The `TypedDict` of its options."""

    def __init__(self, registry: Registry, function: Callable[P, Returned], given: Mapping[str, Any]) -> None:
        refuse_unknown(
            given, f"the handler {given.get('name', getattr(function, '__name__', None))!r}", self.takes
        )
        common: Any = {name: value for name, value in given.items() if name in HandlerOptions.__annotations__}
        Handler.__init__(self, registry, function, common)
        self._declare({name: value for name, value in given.items() if name not in common})
        JobWithOptions.__init__(self, self, {})
        registry.add(self)

    def _declare(self, options: dict[str, Any]) -> None:
        """Take the options that not every handler has."""
        self.signature.check_is_by_name()
        self.declared = checked_options(options, f"the handler {self.name!r}", takes=KeyOptions).over(
            self.declared
        )

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Returned:
        context: Any = running.get()
        returned: Returned = (
            context._call_job(self, args, kwargs, sys._getframe(1))
            if context is not None and context._is_durable
            else self.function(*args, **kwargs)
        )
        return returned

    def on_buried(self, hook: Hook) -> Hook:
        """Run `hook(status)` as a job of its own, on the same queue, whenever such a job is buried."""
        self.buried_hook = BuriedHook(self.registry, hook, {"name": f"{self.name}.on_buried"})
        return hook


class BuriedHook(Handler):
    loads_arguments = True

    def __init__(self, registry: Registry, function: Callable[..., Any], given: HandlerOptions) -> None:
        super().__init__(registry, function, given)
        if len(self.signature.named) != 1:
            raise InvalidDefinition(f"The hook {self.name!r} must take one parameter, the job's status.")
        registry.add(self)

    @cached_property
    def _read(self) -> Callable[[str], dict[str, int]]:
        return codec.reader(dict[str, int], f"The payload of {self.name!r}")

    async def job_arguments(self, payload: str) -> dict[str, Any]:
        [name] = self.signature.named
        return {name: await JobHandle(self.registry.db, self._read(payload)["job_id"]).status()}
