"""What handlers pay for charges, permits, checkpoints, chunks and transactions."""

from collections.abc import AsyncIterator, Awaitable, Callable
from statistics import median

import asyncpg

from benchmarks.features.rig import NEVER_BINDS, Row, calls_a_second, case, rig, share, timed
from benchmarks.harness.output import figure
from queuety_async import Allowance, Queuety, Rate, State, current

BRANCHES = 10_000
CHUNKS = 100_000
TRANSACTIONS = 4000
POOL_SIZE = 8  # As many as the handlers of a default pool get.
INSERT = "INSERT INTO notes (key) VALUES ($1)"

LIMITS = {
    "group_cost_budgets": {"branches": 100, "model": 100},
    "group_rate_limits": {"model:tokens": Rate(NEVER_BINDS, per=60)},
    "allowances": {"tenant:*": Allowance(NEVER_BINDS, per="month")},
}


async def do_nothing(app: Queuety) -> None:
    pass


async def charge_and_settle(app: Queuety) -> None:
    await (await current().charge(100)).settle(5)


async def take_permit(app: Queuety) -> None:
    async with app.permit(uses={"model": 1, "model:tokens": 100}, spend=100) as permit:
        permit.settle(spend=5, uses={"model:tokens": 5})


async def checkpoint(app: Queuety) -> None:
    await current().checkpoint("reply", lambda: "a short reply")


async def branches_a_second(
    dsn: str, work: Callable[[Queuety], Awaitable[None]], account: str | None = None, count: int = BRANCHES
) -> float:
    """The branches of one fan-out, under a cost budget and a tree limit."""
    async with rig(dsn, **LIMITS) as r:

        @r.app.step(concurrency_group="branches")
        async def ask(state: State, item: int) -> None:
            await work(r.app)

        flow = r.app.workflow("fan-out").max_tree_spend(NEVER_BINDS).for_each("items", ask)
        flow = flow.account(account) if account else flow
        return count * await r.run_all([flow.bind({"items": list(range(count))})])


@case
async def metered(dsn: str) -> AsyncIterator[Row]:
    plain = await branches_a_second(dsn, do_nothing)
    yield Row("Plain branches under a budget", f"{figure(plain)} branches/s")
    for what, work, account, least in [
        ("Branches that charge and settle under one tree limit", charge_and_settle, None, 0.4),
        ("The same with an account's allowance too", charge_and_settle, "tenant:acme", 0.4),
        ("Branches that take a permit with spend", take_permit, None, 0.3),
        ("Branches that store a checkpoint", checkpoint, None, 0.5),
    ]:
        yield share(what, await branches_a_second(dsn, work, account), plain, least, "branches/s")


@case
async def lone_permit(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn, **LIMITS) as r:
        entering, leaving = [], []
        with r.app.acting_for("tenant:acme"):
            for _ in range(300):
                block = r.app.permit(uses={"model": 1, "model:tokens": 100}, spend=100)
                entering.append(await timed(block.__aenter__()))
                leaving.append(await timed(block.__aexit__(None, None, None)))
                await r.app.db.fetch("SELECT")  # It waits until the end is stored.
    measured = f"{figure(median(entering) * 1000)} ms to enter, {figure(median(leaving) * 1000)} ms to leave"
    yield Row("A permit with spend, when nothing waits", measured)


@case
async def chunks(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:

        @r.app.job
        async def talk() -> None:
            for _ in range(CHUNKS):
                await current().emit("token ")

        await talk.dispatch()
        rate = CHUNKS / await timed(r.flush())
    yield Row("Chunks that one handler emits", f"{figure(rate)}/s", "20,000/s", rate >= 20_000)


@case
async def transactions(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:
        await r.app.db.fetch("CREATE TABLE notes (id bigserial PRIMARY KEY, key integer)")

        @r.app.job
        async def note(key: int) -> None:
            await (await current().transaction()).execute(INSERT, key)

        async def note_in_asyncpg(key: int) -> None:
            async with pool.acquire() as connection, connection.transaction():
                await connection.execute(INSERT, key)

        async with asyncpg.create_pool(r.dsn, min_size=0, max_size=POOL_SIZE) as pool:
            bare = await calls_a_second(TRANSACTIONS, note_in_asyncpg)
        rate = await r.drain(map(note.bind, range(TRANSACTIONS)))
        assert await r.app.db.fetch("SELECT count(*) FROM notes") == [(2 * TRANSACTIONS,)]
    yield Row("An insert and its commit in bare asyncpg", f"{figure(bare)}/s")
    yield share("Jobs that make that insert in `transaction()`", rate, bare, 0.5)
