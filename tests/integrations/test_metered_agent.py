"""A durable pydantic-ai agent on a metered client, against a provider that keeps its own bill."""

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from queuety_async import Allowance, BudgetExceeded
from queuety_async.integrations.llm import metered_client
from queuety_async.integrations.pydantic_ai import QueuetyDurability
from tests.support import model_provider as fake
from tests.support.waiting import eventually, reaches
from tests.support.workers import worker_processes

ACCOUNT = "tenant:acme"


@pytest.fixture
async def provider():
    async with fake.model_provider() as provider:
        yield provider


@pytest.fixture
async def models(app, provider):
    async with metered_client(app, uses={"provider": 1}, prices=fake.PRICES) as http:
        options = {"api_key": "none", "http_client": http}
        yield {
            "openai": OpenAIChatModel("my-model", provider=OpenAIProvider(f"{provider.url}/v1", **options)),
            "anthropic": AnthropicModel(
                "my-model", provider=AnthropicProvider(base_url=provider.url, **options)
            ),
        }


@pytest.fixture
def chat(app):
    def chat(model, tools=(), **options):
        agent = Agent(model, name="helper", tools=tools, capabilities=[QueuetyDurability(**options)])

        @app.durable
        async def chat() -> str:
            try:
                return (await agent.run("Say hello in Polish.")).output
            except BudgetExceeded as refusal:
                return refusal.budget

        return chat

    return chat


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
async def test_a_run_pays_the_bill_and_stops_at_either_kind_of_limit(
    app, provider, models, chat, sdk, stream
):
    await app.accounts.set_allowance("tenant:poor", Allowance(1))
    chat = chat(models[sdk], stream=stream)
    paid, poor, limited = [
        await chat.options(**options).dispatch()
        for options in ({"account": ACCOUNT}, {"account": "tenant:poor"}, {"max_spend": 1})
    ]
    await app.worker().flush()

    assert [await run.result(timeout=0) for run in (paid, poor)] == ["Cześć", "allowance"]
    assert "max_spend is 1," in (await limited.status()).error
    assert "".join([chunk.data async for chunk in paid.stream()]) == ("Cześć" if stream else "")
    balance = await app.accounts.balance(ACCOUNT)
    assert (len(provider.uses), balance.spent, balance.unsettled) == (1, provider.billed, 0)


async def test_a_stream_that_breaks_starts_again_under_its_next_attempt(app, provider, models, chat):
    provider.faults = ["breaks"]
    run = await chat(models["openai"], stream=True, model_steps={"backoff": [0]}).dispatch()
    await app.worker().flush()

    assert await run.result(timeout=0) == "Cześć"
    chunks = [(chunk.attempt, chunk.data) async for chunk in run.stream()]
    assert chunks == [(1, "Cze"), (1, "ś"), (2, "Cze"), (2, "ś"), (2, "ć")]
    assert (await run.status()).budget.spend > provider.billed


async def test_a_request_that_the_provider_refuses_is_not_made_again(app, provider, models, chat):
    provider.faults = ["400"]
    run = await chat(models["openai"]).dispatch()
    await app.worker().flush()

    status = await run.status()
    assert (status.status, status.budget.spend, len(provider.bodies)) == ("failed", 0, 1)
    assert "status_code: 400" in status.error


async def test_a_fallback_model_answers_after_a_refusal_but_gets_past_no_allowance(
    app, provider, models, chat
):
    await app.accounts.set_allowance("tenant:poor", Allowance(1))
    provider.faults = ["400"]
    chat = chat(FallbackModel(*models.values()))
    runs = [await chat.options(account=account).dispatch() for account in (ACCOUNT, "tenant:poor")]
    await app.worker().flush()

    assert [await run.result(timeout=0) for run in runs] == ["Cześć", "allowance"]
    assert len(provider.bodies) == 2


async def test_a_sub_agent_that_a_tool_runs_directly_is_paid_by_the_run(app, provider, models, chat):
    helper = Agent(models["anthropic"], name="inner", capabilities=[QueuetyDurability()])

    async def delegate(question: str) -> str:
        return (await helper.run(question)).output

    run = await chat(models["openai"], [delegate]).dispatch()
    await app.worker().flush()

    assert (await run.result(timeout=0), len(provider.uses)) == ("Cześć", 3)
    assert (await run.status()).budget.spend == provider.billed


@pytest.mark.parametrize("stream", [False, True])
async def test_a_cancel_stops_the_request_and_frees_its_units(app, provider, models, chat, stream):
    await app.groups.set_budget("provider", 1)
    provider.faults = ["stalls"]
    chat = chat(models["openai"], stream=stream)
    async with app.worker():
        run = await chat.dispatch()
        await eventually(lambda: provider.bodies)
        await run.cancel()
        assert await (await chat.dispatch()).result(timeout=20) == "Cześć"
        assert (await reaches(run, "cancelled")).budget.spend > provider.uses[0].cost


WORKER = """
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from queuety_async.integrations.llm import metered_client
from queuety_async.integrations.pydantic_ai import QueuetyDurability
from tests.support.model_provider import PRICES

app = Queuety(schema=os.environ["QUEUETY_SCHEMA"], group_cost_budgets={"provider": 1})
http = metered_client(app, uses={"provider": 1}, prices=PRICES)
model = OpenAIChatModel("my-model", provider=OpenAIProvider(os.environ["URL"], "none", http_client=http))
agent = Agent(model, name="helper", capabilities=[QueuetyDurability(stream=True)])

@agent.tool_plain
async def look_up(page: int) -> str:
    note("looked up", page=page)
    if page == int(os.environ["HANGS_AT"]):
        await asyncio.Event().wait()
    return "found"

@app.durable
async def chat() -> str:
    return (await agent.run("go")).output
"""


def two_rounds_of_two_tools(body):
    done = sum(message["role"] == "tool" for message in body["messages"])
    return [("look_up", {"page": done + number}) for number in (1, 2)] if done < 4 else "Cześć"


@pytest.mark.slow
@pytest.mark.parametrize("during", ["a request", "a tool"])
async def test_after_a_kill_only_the_call_that_was_under_way_is_made_again(app, env, provider, during):
    provider.model = two_rounds_of_two_tools
    provider.faults = [None, "stalls"] if during == "a request" else []
    async with worker_processes(env.dsn, env.schema, source=WORKER) as workers:

        def start(hangs_at):
            return workers.start("--lease", 2, URL=f"{provider.url}/v1", HANGS_AT=str(hangs_at))

        first = await start(4 if during == "a tool" else 0)
        program = "import worker_app as w; print(w.app.blocking(w.chat.dispatch()).id)"
        dispatcher = await workers.python("-c", program, URL=provider.url)
        assert await dispatcher.wait(60) == 0
        run = app.workflows.get(int(dispatcher.output))

        async def is_under_way():
            recorded = [entry for entry in await run.timeline() if entry.kind == "transition"]
            if during == "a request":
                return len(provider.bodies) == 2
            return len(recorded) == 5 and workers.ledger.entries("looked up", page=4)

        await eventually(is_under_way, timeout=60)
        await first.kill()
        await start(0)
        assert await run.result(timeout=60) == "Cześć"
        pages = sorted(entry.page for entry in workers.ledger.entries("looked up"))

    rounds = [len(body["messages"]) // 3 for body in provider.bodies]
    assert (rounds, pages) == {
        "a request": ([0, 1, 1, 2], [1, 2, 3, 4]),
        "a tool": ([0, 1, 2], [1, 2, 3, 4, 4]),
    }[during]
    assert [chunk.data async for chunk in run.stream()] == ["Cze", "ś", "ć"]
    spend = (await run.status()).budget.spend
    assert spend > provider.billed if during == "a request" else spend == provider.billed
