"""The app under test. Every handler writes to the journal."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from benchmarks.soak.journal import VARIABLE, note
from queuety_async import Abort, Allowance, BudgetExceeded, Debounce, Queuety, Rate, State, current

OLD_VERSION, NEW_VERSION = "1", "2"
VERSION_VARIABLE = "SOAK_VERSION"
IS_NEW = os.environ.get(VERSION_VARIABLE, NEW_VERSION) == NEW_VERSION
"""The load is dispatched by the new version, while workers of either may be up."""

BUDGETS = {"providers": 14, "tenant": 6, "serial": 2, "model": 8, "customer": 2, "stream": 1, "document": 1}
"""A queue's units, those of each of its groups, a concurrency_limit, and two groups in one job's `uses`.
The last two are an order key and a debounce key, which each allow one job at a time."""
RATE_UNITS, RATE_SECONDS = 15, 0.5
MAX_SPEND, MAX_COST_UNITS = 10, 7
ALLOWANCE, WORST_CASE, ACTUAL = 30, 5, 2
BRANCHES, CHILDREN = 6, 2
BATCH_SIZE = 10
BEAT = 1.0
CREATE_EFFECTS = "CREATE TABLE effects (name text NOT NULL)"  # no key, so that a repeat is stored


@asynccontextmanager
async def vitals() -> AsyncIterator[None]:
    async def sample() -> None:
        process = psutil.Process()
        while True:
            note("vitals", process.memory_info().rss, len(asyncio.all_tasks()), process.num_fds())
            await asyncio.sleep(1)

    sampler = asyncio.create_task(sample()) if VARIABLE in os.environ else None
    try:
        yield
    finally:
        if sampler:
            sampler.cancel()


app = Queuety(
    resources=vitals,
    queue_cost_budgets={"providers": BUDGETS["providers"]},
    group_cost_budgets={
        "tenant:*": BUDGETS["tenant"],
        "model": BUDGETS["model"],
        "customer:*": BUDGETS["customer"],
    },
    allowances={"payer:*": Allowance(ALLOWANCE)},
    group_rate_limits={"metered": Rate(RATE_UNITS, per=RATE_SECONDS)},
)
# Each fault may spend an attempt, and a burial must mean that the queue went wrong.
job = app.job(max_attempts=50, backoff=[0.2])
step = app.step(max_attempts=50, backoff=[0.2])


def ran(key: int) -> int:
    """Every job returns its attempt, so that a stored result says which execution made it."""
    context = current()
    note("ran", key, context.job_id, context.attempt)
    return context.attempt


async def hold(seconds: float, scopes: dict[str, int], holder: str = "job") -> None:
    token = f"{holder}:{current().job_id}@{time.monotonic_ns()}"
    note("take", token, *(f"{scope}={units}" for scope, units in scopes.items()))
    try:
        await asyncio.sleep(seconds)
    finally:
        note("give", token)


async def write_once(name: str) -> None:
    connection = await current().transaction()
    await connection.execute("INSERT INTO effects VALUES ($1)", name)


@job
async def plain(key: int) -> int:
    return ran(key)


@job
def threaded(key: int) -> int:
    """A thread can't be stopped, so a worker that thaws has a late result to offer."""
    attempt = ran(key)
    time.sleep(4)
    return attempt


@job
async def pay(key: int) -> int:
    await write_once(f"pay:{key}")
    await asyncio.sleep(0.02)
    return ran(key)


@job
async def flaky(key: int) -> int:
    if (attempt := ran(key)) == 1:
        await write_once(f"rolled-back:{key}")
        raise ValueError("meant to fail")
    return attempt


@job
async def doomed(key: int) -> int:
    ran(key)
    raise Abort("meant to fail")


@app.job(queue="providers", concurrency_group="tenant:{tenant}", cost_units="{cost}", max_attempts=50)
async def call_provider(key: int, tenant: int, cost: int) -> int:
    await hold(0.02, {"providers": cost, f"tenant:{tenant}": cost})
    return ran(key)


@app.job(uses={"customer:{customer}": 1, "model": "{size}"}, max_attempts=50)
async def ask_model(key: int, customer: int, size: int) -> int:
    await hold(0.02, {"model": size, f"customer:{customer}": 1})
    return ran(key)


@app.job(concurrency_group="serial", concurrency_limit=BUDGETS["serial"], max_attempts=50)
async def serial(key: int) -> int:
    await hold(0.015, {"serial": 1})
    return ran(key)


@app.job(concurrency_group="metered", max_attempts=50, backoff=[0.2])
async def metered(key: int) -> int:
    if admitted := (await app.jobs.get(current().job_id).status()).started_at:
        note("admitted", current().job_id, admitted.timestamp())
    return ran(key)


@app.job(account="payer:{payer}", max_attempts=50, backoff=[0.2])
async def bill(key: int, payer: int) -> int:
    """Each payer has more of these than its allowance covers."""
    receipt, began = secrets.token_hex(8), time.time()
    with suppress(BudgetExceeded):
        charge = await current().charge(WORST_CASE, labels={"receipt": receipt})
        note("billed", receipt, key, current().attempt, began)
        await asyncio.sleep(0.02)
        await charge.settle(ACTUAL)
        note("settled", receipt)
    return ran(key)


@app.job(account="payer:{payer}", max_attempts=50, backoff=[0.2])
async def converse(key: int, payer: int) -> int:
    """Its permit shares an allowance with `bill`, and budgets with `ask_model` and `embed`."""
    receipt, began = secrets.token_hex(8), time.time()
    uses = {"model": 2, f"customer:{key % 4}": 1}
    with suppress(BudgetExceeded):
        async with app.permit(uses=uses, spend=WORST_CASE, labels={"receipt": receipt}) as permit:
            note("billed", receipt, key, current().attempt, began)
            await hold(0.02, uses, "permit")
            permit.settle(spend=ACTUAL)
            note("settled", receipt)
    return ran(key)


@app.job(ordered_by="stream:{stream}", max_attempts=50, backoff=[0.1])
async def append(key: int, stream: int) -> int:
    """Keys rise with each dispatch. Some jobs fail once, which gives the next a chance to overtake."""
    note("turn", f"stream:{stream}", key)
    await hold(0.005, {f"stream:{stream}": 1})
    if (attempt := ran(key)) == 1 and key % 20 == 0:
        raise ValueError("meant to fail")
    return attempt


@app.job(debounce=Debounce(0.2, key="{document}", max_wait=1), max_attempts=50, backoff=[0.2])
async def reindex(document: int, revision: int) -> None:
    """It is slow enough for edits to arrive while it runs."""
    note("turn", f"document:{document}", revision)
    await hold(0.3, {f"document:{document}": 1})
    note("indexed", document, revision)


@app.batch(size=BATCH_SIZE, wait=0.1, uses={"model": 2}, max_attempts=50, backoff=[0.2])
async def embed(keys: list[int]) -> list[int | Exception]:
    """Some batches fail whole and some items alone. Both run again singly, and then succeed."""
    note("batch", *keys)
    await hold(0.02, {"model": 2})
    failing = {key for key in keys if key % 50 == 0 and len(keys) > 1}
    for key in set(keys) - failing:
        await write_once(f"embed:{key}")
    if len(keys) > 1 and any(key % 101 == 0 for key in keys):
        raise ValueError("meant to fail")
    return [ValueError("meant to fail") if key in failing else key for key in keys]


if IS_NEW:

    @job
    async def greet(key: int, is_polite: bool = False) -> int:
        """An old worker that took this would not know the second argument."""
        if not is_polite:
            raise Abort("an argument was dropped")
        return ran(key)

else:

    @job
    async def greet(key: int) -> int:
        raise Abort("an old worker ran a job that it doesn't understand")


@job
async def beat() -> None:
    note("beat", current().job_id)


app.schedule("beat", beat.bind(), every=BEAT)


def moved(state: State) -> State:
    return {"trail": [*state.get("trail", []), current().step_name]}


@step
async def reserve(state: State) -> State:
    await write_once(f"reserve:{state['key']}")
    return {**moved(state), "items": list(range(BRANCHES)), "parts": list(range(CHILDREN))}


@app.step(queue="providers", concurrency_group="tenant:0{tenant}", cost_units=2, max_attempts=50)
async def quote(state: State, item: int) -> State:
    await hold(0.01, {"providers": 2, f"tenant:0{state['tenant']}": 2})
    return {"square": item * item}


@step
async def pack(state: State) -> State:
    await write_once(f"pack:{state['key']}:{state['item']}")
    return {"packed": state["item"]}


@step
async def ship(state: State) -> State:
    return moved(state)


order = (
    app.workflow("order")
    .then(reserve)
    .for_each("items", quote, "quotes")
    .wait_for_signal("approval", "approval")
    .start_workflows("parts", app.workflow("part").then(pack), "part_ids")
    .wait_for_workflows("part_ids", result_key="packs")
    .then(ship)
)


@step
async def spend(state: State, item: int) -> None:
    began = time.time()
    await current().charge(3)
    note("charged", state["key"], 3, began)


@step
async def wander(state: State) -> State:
    note("wandered", state["key"], len(state.get("trail", [])), 2)
    return {**moved(state), "_next_step": "wander"}


spender = app.workflow("spender").max_spend(MAX_SPEND).for_each("items", spend)
wanderer = app.workflow("wanderer").max_cost_units(MAX_COST_UNITS).then(wander, cost_units=2)


@job
async def square(key: int, n: int) -> int:
    await write_once(f"square:{key}:{n}")
    return n * n


@app.durable
async def review(key: int) -> None:
    """The timeout is shorter than any step of the clock, and far longer than the work."""

    async def draft() -> int:
        await write_once(f"draft:{key}")
        return key

    async with asyncio.timeout(1800):
        drafted = await current().step("draft", draft, max_attempts=50, backoff=[0.2])
        squares = await asyncio.gather(*(square(key, n) for n in range(CHILDREN)))
        await asyncio.sleep(0.5)
        approval = await current().wait_for_signal("approval")
    if (drafted, squares, approval) != (key, [n * n for n in range(CHILDREN)], {"of": key}):
        raise Abort(f"its calls gave {drafted}, {squares} and {approval}")


async def label(state: State) -> State:
    return moved(state)


# The new version has a step in the middle that the old one lacks.
parcel = app.workflow("parcel").then(ship, name="weigh")
parcel = (parcel.then(step(label)) if IS_NEW else parcel).then(ship)


@step
async def count(state: State, event: object) -> State:
    return {"count": state["count"] + 1, "_event": "counted"}


counter = (
    app.machine("counter")
    .state("idle").on("add", "counting").on("close", "closed")
    .state("counting").action(count).on("counted", "idle")
    .state("closed", terminal="completed")
)  # fmt: skip
