"""Make a pydantic-ai agent durable: in a durable function, each model request and tool call is a step."""

import asyncio
import secrets
import zlib
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from queuety_async.app import Queuety
from queuety_async.context import DurableStepOptions, current, running
from queuety_async.durable.context import BodyContext
from queuety_async.durable.replay.loop import InlineInBodies
from queuety_async.durable.requests import FailedWithDetails
from queuety_async.errors import BudgetExceeded, InvalidPayload, JobFailed
from queuety_async.integrations.extras import extra
from queuety_async.jobs.options import DEFAULTS

with extra("pydantic-ai"):
    from pydantic_ai import Agent, RunContext, durable_exec, messages
    from pydantic_ai.exceptions import AgentRunError, ModelHTTPError, UserError
    from pydantic_ai.models import Model
    from pydantic_core import PydanticSerializationError, to_jsonable_python

    from queuety_async.integrations.pydantic_ai_answers import Question

Deps = TypeVar("Deps")

TOOL_KEY = "queuety"
WORTH_A_RETRY = (408, 409, 429)
"""The provider gives any other status of the 400s to every attempt."""
_THREADS = InlineInBodies(max_workers=40)
"""pydantic-ai runs plain functions in threads. In a step it still does, and in the body they are called."""


class QueuetyDurability(durable_exec.BaseDurabilityCapability[Deps]):
    """Add it to an agent's `capabilities`. Outside a durable function, the agent works as before.

    Args:
        stream: Emit the text of each reply to the run's `stream()` as it comes.
        model_steps: `max_attempts`, `backoff` and `timeout` for model requests.
        tool_steps: The same for tools. A tool's `metadata={"queuety": {...}}` overrides them, and with
            `metadata={"queuety": False}` it runs in the body, where it can call jobs and wait for signals.
        wait_for_credit: An async function that is called, in the body, with the `BudgetExceeded` of a step
            that the account's allowance refuses. When it returns, that step is tried again. Steps that
            are refused side by side share one call of it.
        models: Further models that a run may ask for by name.
    """

    engine_spec: ClassVar = durable_exec.DurabilityEngineSpec(
        engine_name="Queuety",
        durable_unit_noun="step",
        durable_container_noun="durable function",
        codec=durable_exec.JSON_CODEC,
        serialization_failure=lambda error: UserError(f"A step's result can't be stored: {error}"),
        toolset_lifecycles={
            "function": "enter-always",
            # A connection can't outlive its step, since the body would close it on another event loop.
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key=TOOL_KEY,
        thread_wakeable_loop=False,
    )

    def __init__(
        self,
        *,
        stream: bool = False,
        model_steps: DurableStepOptions | None = None,
        tool_steps: DurableStepOptions | None = None,
        wait_for_credit: Callable[[BudgetExceeded], Awaitable[object]] | None = None,
        models: Mapping[str, Model] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=_emit_text if stream else None, name=name)
        self._model_steps: DurableStepOptions = model_steps or {}
        self._tool_steps: DurableStepOptions = tool_steps or {}
        self._wait_for_credit = wait_for_credit

    @property
    def in_durable_context(self) -> bool:
        return (context := running.get()) is not None and context._is_body

    def get_durable_operation_backend(self) -> "_Steps":
        config = durable_exec.RoleBasedOperationConfig[DurableStepOptions](
            model=self._model_steps,
            event={},
            capability={},
            tool=self._tool_steps,
            resolve_tool=self._of_tool,
        )
        steps = _Steps(agent_name=self.name, default_model_id=self.default_model_id, config=config)
        steps.wait_for_credit = self._wait_for_credit
        return steps

    def external_event_waiter(self) -> "_Signals":
        return _Signals()

    async def wrap_run(self, ctx: RunContext[Deps], *, handler: Any) -> Any:
        if not self.in_durable_context:
            return await super().wrap_run(ctx, handler=handler)
        with durable_exec.replay_scope(), Agent.using_thread_executor(_THREADS):
            return await super().wrap_run(ctx, handler=handler)

    def _of_tool(self, _: object, tool: Any, name: str) -> DurableStepOptions | Literal[False]:
        if tool is None:
            return self._tool_steps
        own = (tool.tool_def.metadata or {}).get(TOOL_KEY, False if tool.tool_def.durable is False else {})
        if not isinstance(own, dict) and own is not False:
            raise UserError(f"The {TOOL_KEY!r} metadata of the tool {name!r} must be a dict or False.")
        return False if own is False else {**self._tool_steps, **own}


class _Unchanged(durable_exec.ParameterTransport[Any, Any]):
    def dump(self, params: Any) -> Any:
        return params

    def load(self, payload: Any, *, runtime: object) -> Any:
        return payload


class _ToolsetForEachStep(durable_exec.ParameterTransports):
    """With any transport but pydantic-ai's own, each step opens and closes a dynamic toolset for itself."""

    def dynamic_call(self, toolset: Any) -> _Unchanged:
        return _Unchanged()


class _Steps(durable_exec.JournalCallableOperationBackend[DurableStepOptions]):
    parameter_transports = _ToolsetForEachStep()
    wait_for_credit: Callable[[BudgetExceeded], Awaitable[object]] | None = None

    def execution_attempt(self) -> int:
        return current().attempt

    async def execute(
        self,
        *,
        operation_id: durable_exec.DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: DurableStepOptions,
    ) -> object:
        if isinstance(operation_id, durable_exec.EventStreamHandlerId):
            return None  # Text is emitted inside the model's step. These other events have none.
        has_run = False

        async def make() -> object:
            nonlocal has_run
            has_run = True
            try:
                return await body()
            except Exception as error:
                is_last = current().attempt >= config.get("max_attempts", DEFAULTS.max_attempts or 1)
                if _is_final(error) or (is_last and isinstance(error, AgentRunError)):
                    raise FailedWithDetails(error, _details(error)) from error
                raise

        try:
            return await self._step_when_paid_for(name, make, config)
        except JobFailed as failure:
            # Fallback models, and the caller's own `except`, go by the class of the error.
            if (error := _rebuilt(getattr(failure, "details", None))) is None:
                raise
            raise error from failure
        finally:
            durable_exec.record_durable_unit(executed=has_run)

    async def _step_when_paid_for(
        self, name: str, make: Callable[[], Awaitable[object]], options: DurableStepOptions
    ) -> object:
        context = current()
        assert isinstance(context, BodyContext)
        while True:
            times_ended = context.credit_wait.times_ended
            try:
                return await context.step(name, make, **options)
            except BudgetExceeded as refusal:
                if self.wait_for_credit is None or refusal.budget != "allowance":
                    raise
                await context.credit_wait.join(
                    partial(self.wait_for_credit, refusal), times_ended=times_ended
                )


class _Signals(durable_exec.ExternalEventWaiter):
    """A token names a run, and the signal that it waits for."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[Any]], timeout: timedelta | None
    ) -> Any:
        context, question = current(), Question.being_asked()

        async def checked_answer() -> Any:
            answer = await ask(_token(str(context.workflow_id), key))
            if answer is not None and question is not None:
                question.check(answer, may_be_partial=True)
            return answer

        # The question is recorded with the key, so that `resolve_external_event` can check answers to it.
        asked = await context.step(
            f"{name}.token", lambda: {"key": secrets.token_hex(16), "question": msgspec.to_builtins(question)}
        )
        key: str = asked["key"]
        answer = await context.step(f"{name}.ask", checked_answer)
        if answer is not None:
            return answer
        try:
            async with asyncio.timeout(None if timeout is None else timeout.total_seconds()):
                return (await context.wait_for_signal(f"answer:{key}"))["payload"]
        except TimeoutError as error:
            raise durable_exec.ExternalEventError(f"No answer came within {timeout}.") from error


async def resolve_external_event(app: Queuety, token: str, payload: object, *, partial: bool = False) -> None:
    """Answer the wait that handed out `token`, such as one for an approval.

    An answer that doesn't fit the waiting tool calls raises `InvalidPayload`, and the run goes on waiting.
    So does one that leaves a call undecided, unless `partial` is true. The first answer that fits counts.
    """
    token = token.strip().lower()
    run_id, _, rest = token.partition(":")
    key = rest.partition(":")[0]
    if not run_id.isdecimal() or token != _token(run_id, key):
        raise InvalidPayload("That is not a token which a durable agent has handed out.")
    try:
        answer = to_jsonable_python(payload, by_alias=True)
    except PydanticSerializationError as error:
        raise InvalidPayload(f"The answer can't be stored: {error}.") from None
    run = app.workflows.get(int(run_id))
    for entry in await run.timeline():
        asked = entry.output if (entry.step_name or "").endswith(".token") else None
        if isinstance(asked, dict) and asked.get("key") == key and asked["question"] is not None:
            msgspec.convert(asked["question"], Question).check(answer, may_be_partial=partial)
    await run.signal(f"answer:{key}", {"payload": answer}, idempotency_key=f"answer:{key}")


def _token(run_id: str, key: str) -> str:
    """It ends in a checksum, since the answer to a mistyped token would wait unread."""
    text = f"{run_id}:{key}"
    return f"{text}:{zlib.crc32(text.encode(errors='replace')):08x}"


async def _emit_text(_: RunContext[Any], events: AsyncIterable[messages.AgentStreamEvent]) -> None:
    async for event in events:
        match event:
            case (
                messages.PartStartEvent(part=messages.TextPart(content=text))
                | messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text))
            ) if text and running.get() is not None:
                await current().emit(text)


def _is_final(error: Exception) -> bool:
    if isinstance(error, ModelHTTPError):
        return 400 <= error.status_code < 500 and error.status_code not in WORTH_A_RETRY
    return durable_exec.is_non_retryable(error)


def _lineage(kind: type) -> list[str]:
    """Some of pydantic-ai's error classes share a name, and differ only in their bases."""
    return [f"{each.__module__}.{each.__qualname__}" for each in kind.__mro__]


def _details(error: Exception) -> dict[str, Any]:
    fields = {name: value for name, value in vars(error).items() if not name.startswith("_")}
    plain = to_jsonable_python({"args": error.args, "fields": fields}, fallback=str)
    return {"lineage": _lineage(type(error)), **plain}


def _rebuilt(details: dict[str, Any] | None) -> Exception | None:
    """The error that `_details` describes, if it is of one of pydantic-ai's classes that are loaded."""
    kinds: list[type[Exception]] = [AgentRunError, UserError] if details else []
    while details and kinds:
        if _lineage(kind := kinds.pop()) == details["lineage"]:
            error = RuntimeError.__new__(kind)
            error.args = tuple(details["args"])
            vars(error).update(details["fields"])
            return error
        kinds += kind.__subclasses__()
    return None
