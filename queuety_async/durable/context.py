"""What `current()` gives the body of a durable function. All that it offers is recorded, or refused."""

import asyncio
import sys
from collections.abc import Callable
from contextvars import copy_context
from functools import cached_property, lru_cache, partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import msgspec

from queuety_async.context import AttachmentKind, Context, acting, current
from queuety_async.durable import operations
from queuety_async.durable.digests import by_name, digest, digestible
from queuety_async.durable.engine.body_step import body_job
from queuety_async.durable.replay.body import Body
from queuety_async.durable.replay.calls import Call
from queuety_async.durable.replay.mistakes import USE_A_STEP, calling_line, refusal
from queuety_async.durable.requests import Attempts, ChildRequest, JobRequest, RunWait, StepRequest
from queuety_async.durable.shared_wait import SharedWait
from queuety_async.errors import InvalidDefinition, InvalidPayload
from queuety_async.jobs.dispatch import JobCall, dispatch_jobs
from queuety_async.jobs.handle import JobHandle
from queuety_async.jobs.handler import Handler, Registry
from queuety_async.jobs.options import Spec, checked_options
from queuety_async.values import codec
from queuety_async.values.readers import reader_of
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, seconds
from queuety_async.workflows.handle import RunHandle
from queuety_async.workflows.storage.dispatch import RunCall

DEFAULT_ATTEMPTS = Attempts()


class Origin(NamedTuple):
    """What a body's context has from its run, and from the job in which it is begun or replayed."""

    run_id: int
    job_id: int
    trace: str | None
    resources: Any
    account: str | None
    tags: dict[str, str] | None


class BodyContext(Context):
    _is_body = _is_durable = True
    attempt = 1
    step_name = None
    index = None

    def __init__(self, body: Body, function: Handler, name: str, origin: Origin) -> None:
        self.workflow_id, self.job_id, self.trace, self.resources, self._account, self._tags = origin
        self.name = name
        self.function = function
        self._body = body

    @cached_property
    def credit_wait(self) -> SharedWait:
        """For the steps of agents that an allowance has refused."""
        return SharedWait()

    @property
    def error(self) -> str | None:  # type: ignore[override]
        return self._body.cancel_reason

    def step(
        self,
        name: str,
        make: Callable[[], Any],
        *,
        type: Any = None,
        max_attempts: int | None = None,
        backoff: Any = None,
        timeout: Duration | None = None,
    ) -> Call[Any]:
        encode, decode = _step_codec(
            name if isinstance(name, str) else checked_name(name, "a step's name"), type
        )
        if not callable(make):
            if asyncio.iscoroutine(make):
                make.close()
            raise InvalidDefinition(
                f"The step {name!r} ({calling_line()}) takes a function, not the result of calling one. "
                "Pass `lambda: fetch(url)`, not `fetch(url)`."
            )
        attempts = DEFAULT_ATTEMPTS
        if max_attempts is not None or backoff is not None or timeout is not None:
            given = {"max_attempts": max_attempts, "backoff": backoff, "timeout": timeout}
            options = checked_options(given, f"the step {name!r}")
            attempts = Attempts(
                options.max_attempts or attempts.most,
                options.backoff or attempts.backoff,
                options.timeout or attempts.timeout,
            )
        request = StepRequest(make, encode, attempts, copy_context())
        return Call(self._body, "step", name, "", request, decode, sys._getframe(1))

    def wait_for_signal(self, name: str, *, type: Any = None) -> Call[Any]:
        name = checked_name(name, "a signal's name")
        decode = _reader(type, f"The signal {name!r}")
        return Call(self._body, "signal", name, "", None, decode, sys._getframe(1))

    def emit(self, data: object) -> Call[None]:
        text = _naming_the_line(codec.encode, data, "the chunk")
        step: Any = current
        return self._operation("emit", "", lambda: step()._emit_in_transaction(text), sys._getframe(1))

    def _call_job(
        self, job: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
    ) -> Call[Any]:
        handler = job._handler
        self._check_is_ours(handler.registry, handler.name)
        if job is handler and not handler.is_async:
            raise refusal(
                f"call {handler.name!r} directly, since that would run the plain function here",
                f"Use `await {handler.name}.options()(...)`.",
            )
        call: JobCall[Any] = _naming_the_line(job.bind, *args, **kwargs)
        spec = call.spec
        if spec.is_debounced:
            raise refusal(
                f"await a call of {handler.name!r}, which has debounce=, "
                "since later dispatches would change its recorded arguments",
                "Dispatch it, and await the handle's result().",
            )
        if call.connection is not None or spec.unique_key or spec.after_id is not None or spec.is_detached:
            raise refusal(
                f"await a call of {handler.name!r} that has connection=, unique=, after= or detached=",
                "Dispatch it, and await the handle's result().",
            )
        arguments = by_name(handler, args, kwargs)
        if spec.tags is not None or acting.get() is not None:
            tags = self.tags | codec.decode(spec.tags or "{}")
            account = spec.account or self.account
            spec = msgspec.structs.replace(spec, account=account, tags=codec.dump(tags) if tags else None)
        request = JobRequest(_as_call(spec, self.error is not None), call.payload)
        return Call(self._body, "job", handler.name, digest(arguments), request, call.decode, caller)

    def _call_run(self, registry: Registry, bind: Callable[[], Any], caller: FrameType) -> Call[Any]:
        call: RunCall = _naming_the_line(bind)
        definition = call.bundle.definition
        self._check_is_ours(registry, definition.name)
        if call.key is not None or call.connection is not None or call.is_detached:
            raise refusal(
                f"await a call of {definition.name!r} that has a key or a connection, or is detached",
                "Dispatch it, and await the handle's result().",
            )
        account, tags = call.account, call.tags and self.tags | call.tags
        if acting.get() is not None:
            account, tags = account or self.account, tags or self.tags
        request = ChildRequest(call.bundle, call.payload, call.progress, account, tags or None)
        kind: Any = "child" if definition.is_durable else "workflow"
        hash = call.digest or digest(codec.decode(call.payload))
        return Call(self._body, kind, definition.name, hash, request, call.decode, caller)

    async def _record(self, method: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        caller, action = _first_outside(sys._getframe()), method.__name__
        if isinstance(owner, JobHandle | RunHandle) and action == "result":
            return await self._result_of(owner, caller, *args, **kwargs)
        if kwargs.get("connection") is not None:
            raise refusal("pass connection= in its body", "Pass `await current().transaction()` in a step.")
        readers = [owner._decode] if isinstance(owner, RunHandle) else []
        if action == "dispatch_many":
            args = (list(args[0] if args else kwargs.pop("calls")),)
            readers = [getattr(call, "decode", codec.decode) for call in args[0]]
        name = f"{getattr(owner, 'name', None) or type(owner).__name__}.{action}"
        hash = digest([getattr(owner, "id", None), digestible(list(args)), kwargs])
        make = partial(operations.make_once, method, owner, args, kwargs)
        return await self._operation(name, hash, make, caller, readers)

    def _dispatch_job(self, handler: Handler, call: JobCall[Any]) -> Any:
        async def dispatch(connection: Any) -> JobHandle[Any]:
            return (await dispatch_jobs(handler.registry, [call], connection))[0]

        return self._dispatch(handler.name, call, dispatch)

    def _dispatch(self, name: str, call: JobCall[Any] | RunCall, dispatch: Callable[[Any], Any]) -> Any:
        """`dispatch` takes the connection to store `call` on."""
        if call.connection is not None:
            raise refusal("pass connection= in its body", "Pass `await current().transaction()` in a step.")

        async def make() -> Any:
            return await dispatch(await current().transaction())

        caller = _first_outside(sys._getframe())
        made = self._operation(f"{name}.dispatch", digest(digestible(call)), make, caller, [call.decode])
        made.request.payload = call.payload
        return made

    def _operation(
        self, name: str, hash: str, make: Callable[[], Any], caller: FrameType, readers: Any = ()
    ) -> Call[Any]:
        request = StepRequest(make, operations.encode, operations.OPERATION_ATTEMPTS, copy_context())
        decode = partial(operations.decode, self.function.registry, readers)
        return Call(self._body, "operation", name, hash, request, decode, caller)

    async def _result_of(self, handle: Any, caller: FrameType, timeout: Duration | None = None) -> Any:
        request: JobRequest | RunWait
        if isinstance(handle, RunHandle):
            name, request = f"run {handle.id}", RunWait(handle.id)
        else:
            # A job of the function's own handler waits behind that job, and then reads its result.
            spec = body_job(
                self.function.name, self.function.declared.queue or "default", "normal", "call", 0.0
            )
            name = f"job {handle.id}"
            request = JobRequest(msgspec.structs.replace(spec, after_id=handle.id), str(handle.id))
        limit = None if timeout is None else max(0.001, seconds(timeout, "timeout", allow_zero=True))
        try:
            async with asyncio.timeout(limit):
                return await Call(self._body, "result", name, "", request, handle._decode, caller)
        except TimeoutError:
            raise TimeoutError(f"{name.capitalize()} did not end within {limit:g} seconds.") from None

    def _check_is_ours(self, registry: Registry, name: str) -> None:
        if registry is not self.function.registry:
            raise refusal(f"call {name!r}, which belongs to another app", "Dispatch it in a step.")

    def _unrecorded_call(self) -> Exception:
        return refusal("make this call of the app's in its body, since it can't be recorded", USE_A_STEP)

    async def _charge(self, *_: Any) -> NoReturn:
        raise refusal("charge() in its body, since a replay would charge again", USE_A_STEP)

    async def _begin(self, session: Any) -> NoReturn:
        raise refusal("begin a transaction() in its body, since a replay would write again", USE_A_STEP)

    async def _emit(self, data: str) -> None:
        await self.emit(codec.decode(data))

    async def _attach(self, kind: AttachmentKind, name: str, value: str) -> None:
        caller = _first_outside(sys._getframe())
        await self._operation(f"put {kind}", "", lambda: current()._attach(kind, name, value), caller)

    async def _fetch(self, kind: AttachmentKind, name: str) -> str | None:
        if kind == "checkpoint":
            raise refusal("use checkpoint()", "Use `await current().step(name, make)`, which is recorded.")
        caller = _first_outside(sys._getframe())
        fetch = partial(self._operation, f"get {kind}", digest(name), lambda: current()._fetch(kind, name))
        stored: str | None = await fetch(caller)
        return stored


@lru_cache(maxsize=1024)
def _as_call(spec: Spec, is_cleanup: bool) -> Spec:
    return msgspec.structs.replace(spec, role="call", step_name=spec.handler, is_cleanup=is_cleanup)


@lru_cache(maxsize=1024)
def _reader(kind: Any, what: str) -> Callable[[str], Any]:
    try:
        return codec.decode if kind is None else codec.reader(kind, what)
    except TypeError as error:
        raise InvalidDefinition(
            f"{what} ({calling_line()}) has a type that JSON can't hold: {error}"
        ) from None


@lru_cache(maxsize=1024)
def _step_codec(name: str, kind: Any) -> tuple[Callable[[Any], str], Callable[[str], Any]]:
    what = f"The result of the step {checked_name(name, 'the name of a step')!r}"
    decode = _reader(kind, what)
    if kind is None:
        return lambda value: "null" if value is None else codec.encode(value, what), decode
    restored_by = reader_of(kind)

    def encode(value: object) -> str:
        text = codec.encode(value, what, restored_by=restored_by)
        decode(text)  # What the body could not read must not be recorded.
        return text

    return encode, decode


def _naming_the_line(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except InvalidPayload as error:
        raise InvalidPayload(f"{error} ({calling_line()})") from None


def _first_outside(frame: FrameType) -> FrameType:
    """The nearest caller that is not part of this package."""
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("queuety_async."):
        frame = frame.f_back
    return frame
