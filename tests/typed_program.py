"""A user's program for `mypy --strict`, which also fails on a `type: ignore` that catches nothing."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, assert_type

import asyncpg
from fastapi import FastAPI
from sqlalchemy.ext.asyncio import AsyncSession

from queuety_async import (
    END,
    SELF,
    Abort,
    Allowance,
    BudgetExceeded,
    Context,
    Event,
    JobHandle,
    JobState,
    JobStatus,
    Queuety,
    Rate,
    RetryLater,
    State,
    WorkflowHandle,
    WorkflowStatus,
    current,
    testing,
)


@dataclass
class Style:
    tone: str


@dataclass
class Summary:
    text: str


@asynccontextmanager
async def open_clients() -> AsyncIterator[dict[str, str]]:
    yield {}


app = Queuety(
    "postgresql:///app",
    schema="queuety",
    queue_cost_budgets={"providers": 20, "exports": 8},
    group_cost_budgets={"openai": 12, "tenant:*": 6},
    queue_rate_limits={"embeddings": Rate(90_000, per=60)},
    resources=open_clients,
)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with app, app.worker():
        yield


@app.job(queue="providers", concurrency_group="openai", concurrency_limit=3, cost_units=5)
async def summarize(doc_id: int, style: Style | None = None) -> Summary:
    return Summary("")


@app.job
def count_words(text: str) -> int:
    return len(text.split())


@app.job(concurrency_group="tenant:{tenant_id}", backoff=[1, timedelta(hours=1)], rate_limit=Rate(5))
def bill(tenant_id: int) -> None: ...


@summarize.on_buried
async def alert(job: JobStatus) -> None: ...


@app.middleware
async def timed(context: Context, call_next: Callable[[], Awaitable[object]]) -> object:
    return await call_next()


@app.step
async def plan(state: State) -> State:
    return {"tasks": [], "_next_step": END}


@app.step(concurrency_group="openai", cost_units=5, rate_units="{item.tokens}")
async def research(state: State, item: str) -> State:
    return {}


@app.step
async def publish(state: Style) -> Summary:
    return Summary(state.tone)


@app.step
def unpublish(state: State) -> None: ...


@app.step
async def answer(state: State, event: Event) -> State:
    return {"_event": event.name}


@app.guard
def is_editor(state: State, event: Event) -> bool:
    return bool(event.payload["by"] == "ana")


research_run = (
    app.workflow("research_run")
    .version("research.v2")
    .max_transitions(20)
    .max_for_each_items(12)
    .max_state_bytes(32768)
    .max_cost_units(80)
    .max_started_workflows(8)
    .max_tree_spend(200_000)
    .then(plan)
    .for_each("tasks", research, "results")
    .wait_for_signal("approval", "review")
    .then(publish, cost_units=2, compensate=unpublish)
)
crawl = app.workflow("crawl").then(plan).start_agents("tasks", SELF).wait_for_agents()
chat = (
    app.machine("chat")
    .state("idle").on("message", "answering").after(timedelta(days=1), "done")
    .state("answering").action(answer, on_error="idle").on("answered", "review")
    .state("review").on("approve", "done", guard=is_editor).on("reject", "idle")
    .state("done", terminal="completed")
)  # fmt: skip

app.schedule("nightly", summarize.bind(1), cron="0 3 * * *", timezone="Europe/Warsaw", overlap="skip")
app.schedule("refresh", research_run.bind({}), every=timedelta(minutes=30))


async def jobs(conn: "asyncpg.Connection[asyncpg.Record]", session: AsyncSession) -> None:
    job = assert_type(await summarize.dispatch(42), JobHandle[Summary])
    assert_type(await summarize.options(cost_units=8, delay=60).dispatch(doc_id=42), JobHandle[Summary])
    await summarize.options(connection=conn, unique=True, after=job).dispatch(42)
    await summarize.options(connection=session).options(priority="high").dispatch(42, Style("dry"))
    assert_type(await app.jobs.dispatch_many(summarize.bind(n) for n in range(9)), list[JobHandle[Summary]])
    assert_type(await app.jobs.dispatch("summarize", {"doc_id": 42}), JobHandle[Any])
    assert_type(await summarize(42), Summary)
    assert_type(count_words("a b"), int)
    assert_type(await (await count_words.dispatch("a b")).result(), int)
    assert_type(await (await bill.dispatch(1)).result(), None)
    assert_type(await job.result(timeout=30), Summary)
    assert_type((await job.status()).status, JobState)
    assert_type((await job.explain()).reason, str)
    await job.cancel()
    await app.jobs.get(job.id).retry()
    assert_type(await app.jobs.list(status="buried"), list[JobStatus])
    assert_type(await app.jobs.retry_buried() + await app.jobs.purge(), int)


async def inside_a_handler(ask: Callable[[str], Awaitable[str]], session: AsyncSession) -> None:
    context = current()
    assert_type((context.job_id, context.attempt, context.workflow_id), tuple[int, int, int | None])
    try:
        charge = await context.charge(4096)
    except BudgetExceeded as error:
        assert_type((error.budget, error.limit, error.needed), tuple[str, int, int])
        raise Abort("too dear") from error
    await charge.settle(12)
    text = assert_type(await context.checkpoint("ask-1", lambda: ask("why?")), str)
    await (await context.transaction()).execute("SELECT 1")
    assert_type(await context.transaction(session), AsyncSession)
    await context.emit("a token")
    await context.progress({"pages": 10})
    await context.put_artifact("draft", text)
    raise RetryLater(30, pause="group")


async def workflows(conn: "asyncpg.Connection[asyncpg.Record]", states: list[State]) -> None:
    run = await research_run.idempotency_key("brief:42").dispatch({"brief_id": 42}, connection=conn)
    assert_type((run.id, run.created), tuple[int, bool])
    runs = await app.workflows.dispatch_many(research_run.tags(tenant="acme").bind(state) for state in states)
    assert_type(runs, list[WorkflowHandle])
    await app.signal(run.id, "approval", {"by": "ana"})
    status = assert_type(await app.workflow_status(run.id), WorkflowStatus)
    print(status.status, status.state, status.error, status.current_step, status.current_step_name)
    print(status.definition_version, status.definition_hash, status.idempotency_key)
    assert_type((status.budget.max_cost_units, status.budget.public_state_bytes), tuple[int | None, int])
    assert_type(await run.result(timeout=60), State)
    assert_type(app.workflows.get(run.id), WorkflowHandle)
    assert_type(await app.workflows.find(idempotency_key="brief:42"), WorkflowHandle | None)
    assert_type(await app.workflows.list(tags={"tenant": "acme"}), list[WorkflowStatus])
    await run.set_limits(max_cost_units=200)
    await run.retry()
    async for chunk in run.stream(after=7, descendants=True):
        print(chunk.id, chunk.workflow_id, chunk.step, chunk.index, chunk.attempt, chunk.data)


async def machines() -> None:
    machine = await chat.dispatch({"thread_id": 42})
    await machine.send("message", {"text": "..."}, idempotency_key="m1")
    print((await app.machines.get(machine.id).status()).current_state)


async def operating() -> None:
    await app.worker(queues=["critical", "default"], concurrency=100).run()
    assert_type(await app.worker().flush(), int)
    await app.worker(lease=30, max_memory_mb=900).once(time_budget=60)
    await app.groups.set_budget("tenant:acme", 24)
    await app.groups.set_rate("tenant:acme", Rate(1000, per=3600))
    await app.groups.pause("openai")
    await app.queues.resume("providers")
    async with testing.isolated(app) as env:
        await env.advance(timedelta(days=3))
    with testing.context(attempt=2):
        await summarize(1)


async def mistakes(job: JobHandle[Summary], run: WorkflowHandle) -> None:
    await summarize.dispatch("42")  # type: ignore[arg-type]
    await summarize.dispatch()  # type: ignore[call-arg]
    await summarize.dispatch(42, tone="dry")  # type: ignore[call-arg]
    await summarize.options(delay=1).dispatch(42, "dry")  # type: ignore[arg-type]
    await summarize("42")  # type: ignore[arg-type]
    await count_words.dispatch(1)  # type: ignore[arg-type]
    await bill.dispatch("1")  # type: ignore[arg-type]
    summarize.bind("42")  # type: ignore[arg-type]
    summarize.options(priority="asap")  # type: ignore[arg-type]
    summarize.options(delay="1h")  # type: ignore[arg-type]
    summarize.options(memory_mb=5)  # type: ignore[call-arg]
    summarize.options(connection="postgresql:///app")  # type: ignore[arg-type]
    summarize.on_buried(count_words)  # type: ignore[type-var]
    print((await job.result()).title)  # type: ignore[attr-defined]
    await app.jobs.dispatch_many([summarize])  # type: ignore[arg-type]
    app.jobs.get("7")  # type: ignore[arg-type]
    app.job(delay=5)  # type: ignore[call-overload]
    app.job(backoff="sometimes")  # type: ignore[arg-type]
    app.middleware(alert)  # type: ignore[type-var]
    app.schedule("s", summarize, every=1)  # type: ignore[arg-type]
    app.schedule("s", summarize.bind(1), every=1, overlap="queue")  # type: ignore[arg-type]
    app.worker(concurency=5)  # type: ignore[call-arg]
    research_run.then(summarize)  # type: ignore[arg-type]
    research_run.then(research)  # type: ignore[arg-type]
    research_run.for_each("tasks", plan)  # type: ignore[arg-type]
    research_run.parallel([plan, publish, unpublish, answer])  # type: ignore[list-item]
    chat.state("busy").action(plan)  # type: ignore[arg-type]
    research_run.then(plan, cost=2)  # type: ignore[call-arg]
    research_run.for_each("tasks", research, mode="most")  # type: ignore[arg-type]
    research_run.max_cost_units("80")  # type: ignore[arg-type]
    chat.state("over", terminal="done")  # type: ignore[arg-type]
    await run.set_limits(max_cost=1)  # type: ignore[call-arg]
    await app.groups.set_rate("openai", 5)  # type: ignore[arg-type]
    await current().charge(1.5)  # type: ignore[arg-type]
    testing.context(atempt=2)  # type: ignore[call-arg]
    RetryLater(30, pause="all")  # type: ignore[arg-type]
    Queuety(group_cost_budgets={"openai": "12"})  # type: ignore[dict-item]


async def accounts() -> None:
    with app.acting_for("tenant:acme", tags={"request": "r-1"}):
        await summarize.options(account="tenant:acme", tags={"a": "b"}, detached=True).dispatch(1)
    await research_run.account("tenant:acme").cleanup_spend(5).dispatch({}, detached=True)
    await current().charge(100, labels={"model": "large"})
    assert_type(current().account, str | None)
    await app.accounts.set_allowance("tenant:*", Allowance(100, per="month", timezone="Europe/Warsaw"))
    assert_type((await app.accounts.balance("tenant:acme")).spent, int)
    await app.erase(account="tenant:acme")

    Allowance(100, per="year")  # type: ignore[arg-type]
    Queuety(allowances={"tenant:*": 100})  # type: ignore[dict-item]
    await current().charge(1, labels={"tokens": 5})  # type: ignore[dict-item]
