"""An agent in a durable function."""

import asyncio
import threading

import pytest
from pydantic_ai import (
    Agent,
    DeferredToolResults,
    FunctionToolset,
    ModelHTTPError,
    ModelResponse,
    TextPart,
    Tool,
    ToolCallPart,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import DynamicToolset

from queuety_async import Allowance, InvalidPayload, WorkflowFailed, current
from queuety_async.integrations.pydantic_ai import QueuetyDurability, resolve_external_event


@pytest.fixture
def calling(made):
    """A model that calls these tools at once, and then answers with what they returned."""

    def calling(*tools):
        async def respond(messages, _):
            made.append("model")
            if len(messages) == 1:
                return ModelResponse([ToolCallPart(name, {}) for name in tools])
            return ModelResponse([TextPart(" ".join(str(part.content) for part in messages[-1].parts))])

        return FunctionModel(respond)

    return calling


@pytest.fixture
def dispatch(app):
    async def dispatch(agent, **limits):
        @app.durable(**limits)
        async def chat(prompt: str) -> str:
            return (await agent.run(prompt)).output

        return await chat.dispatch("go")

    return dispatch


async def test_tools_run_side_by_side_and_plain_ones_in_threads(flush, made, calling, dispatch):
    both = threading.Barrier(2, timeout=10)

    def left() -> str:
        both.wait()
        return "left"

    def right() -> str:
        both.wait()
        return "right"

    agent = Agent(
        calling("left", "right"),
        name="helper",
        instructions=lambda: "Be brief.",
        tools=[left, right],
        capabilities=[QueuetyDurability()],
    )
    run = await dispatch(agent)
    await flush()
    assert await run.result(timeout=0) == "left right"
    assert (await agent.run("outside a durable function")).output == "left right"
    assert made == ["model"] * 4


@pytest.fixture
def tokens():
    return []


@pytest.fixture
def asking_agent(made, calling, tokens):
    async def refund() -> str:
        made.append("refund")
        return "refunded"

    async def ask(ctx, requests, token):
        tokens.append((token, requests.approvals[0].tool_call_id))

    return Agent(
        calling("refund"),
        name="helper",
        tools=[Tool(refund, requires_approval=True)],
        capabilities=[HandleDeferredToolCalls(ask, id="approvals"), QueuetyDurability()],
    )


async def test_an_answer_that_does_not_fit_is_refused_and_the_run_goes_on_waiting(
    app, flush, made, tokens, asking_agent, dispatch
):
    run = await dispatch(asking_agent)
    await flush()
    [(token, call_id)] = tokens
    approval = {"approvals": {call_id: True}}
    for answer, cause in [
        (DeferredToolResults(approvals={"mistyped": True}), f"'mistyped' in its approvals.*{call_id}"),
        (DeferredToolResults(calls={call_id: "done"}), "in its calls"),
        (approval | {"metadata": {"mistyped": {}}}, "in its metadata"),
        (approval | {"answered_by": {"mistyped": "Ana"}}, "in its answered_by"),
        ({"approvals": {call_id: "yes"}}, f"approvals.{call_id}: "),
        ({"aprovals": {call_id: True}}, "undecided"),
        (True, "not a DeferredToolResults"),
        (None, "not a DeferredToolResults"),
        (object(), "can't be stored"),
    ]:
        with pytest.raises(InvalidPayload, match=cause):
            await resolve_external_event(app, token, answer)
    await resolve_external_event(app, token, approval)
    await flush()
    assert (await run.result(timeout=0), made) == ("refunded", ["model", "refund", "model"])


async def test_a_partial_answer_leaves_the_other_calls_to_a_further_handler(app, flush, calling, dispatch):
    asked = []

    def ask(ctx, requests, token):
        asked.append((token, requests.approvals[0].tool_call_id))

    tools = [Tool(lambda: "done", name=name, requires_approval=True) for name in ("left", "right")]
    handlers = [HandleDeferredToolCalls(ask, name=name) for name in ("first", "second")]
    agent = Agent(
        calling("left", "right"), name="helper", tools=tools, capabilities=[QueuetyDurability(), *handlers]
    )
    run = await dispatch(agent)
    for is_partial in (True, False):
        await flush()
        token, call_id = asked[-1]
        await resolve_external_event(app, token, {"approvals": {call_id: True}}, partial=is_partial)
    await flush()
    assert await run.result(timeout=0) == "done done"


async def test_a_handler_whose_own_answer_does_not_fit_is_asked_again(env, flush, made, calling, dispatch):
    def ask(ctx, requests, token):
        made.append("ask")
        call_id = requests.approvals[0].tool_call_id if made.count("ask") > 1 else "mistyped"
        return DeferredToolResults(approvals={call_id: True})

    tool = Tool(lambda: "refunded", name="refund", requires_approval=True)
    capabilities = [HandleDeferredToolCalls(ask), QueuetyDurability()]
    run = await dispatch(Agent(calling("refund"), name="helper", tools=[tool], capabilities=capabilities))
    await flush()
    await env.advance(60)
    await flush()
    assert (await run.result(timeout=0), made) == ("refunded", ["model", "ask", "ask", "model"])


async def test_a_tool_waits_days_for_an_approval_and_nothing_is_asked_again(
    app, env, flush, made, tokens, asking_agent, dispatch
):
    run = await dispatch(asking_agent)
    await flush()
    await env.advance(3 * 86_400)
    assert (await run.status()).status == "waiting_for_signal"
    [(token, call_id)] = tokens
    with pytest.raises(InvalidPayload, match="not a token"):
        await resolve_external_event(app, token.replace(":", ":0", 1), {})
    await resolve_external_event(app, token, DeferredToolResults(approvals={call_id: True}))
    await flush()
    assert await run.result(timeout=0) == "refunded"
    assert (made, len(tokens)) == (["model", "refund", "model"], 1)


async def test_an_agent_outlasts_a_mistyped_approval_and_a_spent_allowance(app, flush, made, dispatch):
    async def respond(messages, _):
        await current().charge(10)
        made.append("model")
        return ModelResponse([ToolCallPart("refund", {}, "c1") if len(messages) == 1 else TextPart("done")])

    async def refund() -> None:
        made.append("refund")

    async def ask_person(context, requests):
        return requests.build_results(approvals=await current().wait_for_signal("c1", type=dict[str, bool]))

    durability = QueuetyDurability(wait_for_credit=lambda _: current().wait_for_signal("topped up"))
    agent = Agent(
        FunctionModel(respond),
        name="helper",
        tools=[Tool(refund, requires_approval=True)],
        capabilities=[HandleDeferredToolCalls(ask_person), durability],
    )
    await app.accounts.set_allowance("acme", Allowance(15))
    with app.acting_for("acme"):
        run = await dispatch(agent)
    for name, payload in [("c1", {"c1": "yes"}), ("c1", {"c1": True}), ("topped up", None)]:
        await run.signal(name, payload)
        await flush()
        assert (await run.status()).status == "waiting_for_signal"
    await app.accounts.credit("acme", 5)
    await run.signal("topped up")
    await flush()
    assert await run.result(timeout=0) == "done"
    assert made == ["model", "refund", "model"]


async def test_tools_that_are_refused_side_by_side_share_one_wait_for_credit(
    app, flush, note, made, calling, dispatch
):
    async def search() -> int:
        return (await current().charge(10)).amount

    async def wait_for_credit(_):
        await note("capped")
        await current().wait_for_signal("topped up")

    durability = QueuetyDurability(wait_for_credit=wait_for_credit)
    agent = Agent(calling(*["search"] * 3), name="helper", tools=[search], capabilities=[durability])
    await app.accounts.set_allowance("acme", Allowance(0))
    with app.acting_for("acme"):
        run = await dispatch(agent)
    for credit in (10, 20):
        await flush()
        assert (await run.status()).status == "waiting_for_signal"
        await app.accounts.credit("acme", credit)
        await run.signal("topped up")
    await flush()
    assert await run.result(timeout=0) == "10 10 10"
    assert made == ["model", "capped", "capped", "model"]


async def test_a_tool_in_the_body_starts_a_child_whose_spend_counts_against_the_tree(
    app, flush, calling, dispatch
):
    async def pay():
        await current().charge(60)

    @app.durable
    async def sub_agent() -> None:
        await current().step("pay", pay)

    async def delegate() -> str:
        await asyncio.gather(sub_agent(), sub_agent())
        return "done"

    tool = Tool(delegate, metadata={"queuety": False})
    agent = Agent(calling("delegate"), name="helper", tools=[tool], capabilities=[QueuetyDurability()])
    run = await dispatch(agent, max_tree_spend=100)
    await flush()
    with pytest.raises(WorkflowFailed, match="max_tree_spend is 100"):
        await run.result(timeout=0)


@pytest.mark.parametrize("per_run_step", [False, True])
async def test_a_toolset_closes_its_connection_on_the_loop_that_opened_it(
    flush, made, calling, dispatch, per_run_step
):
    class Connected(FunctionToolset):
        async def __aenter__(self):
            made.append("opened")
            self.reader = asyncio.create_task(asyncio.Event().wait())
            return self

        async def __aexit__(self, *_):
            self.reader.cancel()
            await asyncio.wait([self.reader])
            assert self.reader.get_loop() is asyncio.get_running_loop()
            made.append("closed")

    async def fetch() -> str:
        return "fetched"

    toolset = DynamicToolset(lambda _: Connected([fetch]), per_run_step=per_run_step, id="remote")
    agent = Agent(calling("fetch"), name="helper", toolsets=[toolset], capabilities=[QueuetyDurability()])
    run = await dispatch(agent)
    await flush()
    assert await run.result(timeout=0) == "fetched"
    assert made.count("opened") == made.count("closed") > 0


async def test_instructions_take_a_step_and_a_typed_answer_outlasts_a_replay(app, flush, made):
    async def respond(messages, info):
        made.append(info.instructions)
        return ModelResponse([ToolCallPart(info.output_tools[0].name, {"response": [len(made)]})])

    async def instructions() -> str:
        return await current().step("read", lambda: made.append("read") or "Be brief.")

    agent = Agent(
        FunctionModel(respond),
        name="helper",
        instructions=instructions,
        output_type=list[int],
        capabilities=[QueuetyDurability()],
    )

    @app.durable
    async def chat() -> list[int]:
        first = await agent.run("one")
        await current().wait_for_signal("more")
        return first.output + (await agent.run("two", message_history=first.all_messages())).output

    run = await chat.dispatch()
    await flush()
    await run.signal("more", {})
    await flush()
    assert (await run.result(timeout=0), made) == ([2, 4], ["read", "Be brief."] * 2)


async def test_text_streams_to_the_run(flush, dispatch):
    async def tokens(messages, _):
        for token in ("Hel", "lo"):
            yield token

    agent = Agent(
        FunctionModel(stream_function=tokens), name="helper", capabilities=[QueuetyDurability(stream=True)]
    )
    run = await dispatch(agent)
    await flush()
    assert await run.result(timeout=0) == "Hello"
    assert [chunk.data async for chunk in run.stream()] == ["Hel", "lo"]
    assert (await run.status()).budget.transitions == 1


async def test_a_models_error_keeps_its_class_and_a_retry_asks_again(app, flush, made):
    async def respond(messages, _):
        made.append("model")
        if len(made) <= 2:
            raise ModelHTTPError(503, "small")
        return ModelResponse([TextPart("back")])

    durability = QueuetyDurability(model_steps={"max_attempts": 2, "backoff": [0]})
    agent = Agent(FunctionModel(respond), name="helper", capabilities=[durability])

    @app.durable
    async def chat() -> str:
        try:
            return (await agent.run("go")).output
        except ModelHTTPError as error:
            raise OSError(f"the provider said {error.status_code}") from error

    run = await chat.dispatch()
    await flush()
    assert "the provider said 503" in (await run.status()).error
    await run.retry()
    await flush()
    assert (await run.result(timeout=0), len(made)) == ("back", 3)
