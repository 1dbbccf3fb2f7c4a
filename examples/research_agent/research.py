"""A lead agent hands questions to researchers, and a person approves its answer. Each tenant pays its own."""

import asyncio
import os
from pathlib import Path

from pydantic_ai import Agent, RunContext
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from queuety_async import Abort, Allowance, Queuety, Rate, WorkflowFailed, current
from queuety_async.integrations.llm import Price, metered_client
from queuety_async.integrations.pydantic_ai import QueuetyDurability

from . import library

URL, MODEL, PRICE, KEY = (os.getenv(f"RESEARCH_{name}") for name in ("BASE_URL", "MODEL", "PRICE", "API_KEY"))
if not URL or not MODEL:
    raise SystemExit("Set RESEARCH_BASE_URL and RESEARCH_MODEL: this agent has no default endpoint or model.")

# These hold over all runs and all workers. Spend is in millionths of a dollar.
app = Queuety(
    group_cost_budgets={"model": 4, "tenant:*": 2},
    group_rate_limits={"model:tokens": Rate(60_000, per=61)},
    allowances={"tenant:*": Allowance(5_000_000, per="month")},
)
prices = {MODEL: Price(*map(float, PRICE.split(",")))} if PRICE else {}
http = metered_client(app, uses={"model": 1, "{account}": 1}, tokens="model:tokens", prices=prices)
model = OpenAIChatModel(MODEL, provider=OpenAIProvider(URL, KEY or "none", http_client=http))


def agent(name: str, instructions: str) -> Agent[str, str]:
    """Its tools are given the folder as `context.deps`."""
    return Agent(
        model, name=name, instructions=instructions, deps_type=str, capabilities=[QueuetyDurability()]
    )


lead = agent("lead", "Split the question, and delegate each part. Then answer briefly from what you learn.")
researcher = agent("researcher", "Search the documents. Then answer briefly from them, and name the files.")


@researcher.tool
def search(context: RunContext[str], words: str) -> list[str]:
    """Search the documents for passages with these words."""
    return library.search(Path(context.deps), words)


@lead.tool(metadata={"queuety": False})  # It runs in the body, so it can start a child run.
async def delegate(context: RunContext[str], question: str) -> str:
    """Have a researcher answer one question from the documents."""
    await current().emit(f"Researching: {question}")
    try:
        return await investigate(question, context.deps)
    except WorkflowFailed:
        return "The researcher failed. Go on without this answer."


@app.durable(max_transitions=20)
async def investigate(question: str, folder: str) -> str:
    return (await researcher.run(question, deps=folder)).output


@app.durable(max_tree_spend=500_000, max_transitions=50)
async def research(question: str, folder: str) -> str:
    draft = (await lead.run(question, deps=folder)).output
    await current().emit({"draft": draft})
    async with asyncio.timeout(7 * 86_400):
        review = await current().wait_for_signal("review", type=dict[str, bool])
    if not review.get("approved"):
        raise Abort("The draft was rejected.")
    return draft
