"""What handlers pay for charges, checkpoints and chunks."""

from collections.abc import AsyncIterator, Awaitable, Callable

from benchmarks.features.budgets import NEVER_BINDS
from benchmarks.features.rig import Row, case, rig, share, timed
from benchmarks.harness.output import figure
from queuety_async import Allowance, State, current

BRANCHES = 20_000
CHUNKS = 100_000


async def do_nothing() -> None:
    pass


async def charge_and_settle() -> None:
    await (await current().charge(100)).settle(5)


async def checkpoint() -> None:
    await current().checkpoint("reply", lambda: "a short reply")


async def branches_a_second(
    dsn: str, work: Callable[[], Awaitable[None]], account: str | None = None
) -> float:
    allowances = {"tenant:*": Allowance(NEVER_BINDS, per="month")}
    async with rig(dsn, group_cost_budgets={"model": 500}, allowances=allowances) as r:

        @r.app.step(concurrency_group="model")
        async def ask(state: State, item: int) -> None:
            await work()

        flow = r.app.workflow("fan-out").max_tree_spend(NEVER_BINDS).for_each("items", ask)
        flow = flow.account(account) if account else flow
        return BRANCHES * await r.run_all([flow.bind({"items": list(range(BRANCHES))})])


@case
async def writes(dsn: str) -> AsyncIterator[Row]:
    plain = await branches_a_second(dsn, do_nothing)
    for what, work, account, least in [
        ("Branches that charge and settle under one tree limit", charge_and_settle, None, 0.4),
        ("The same with an account's allowance too", charge_and_settle, "tenant:acme", 0.4),
        ("Branches that store a checkpoint", checkpoint, None, 0.5),
    ]:
        yield share(what, await branches_a_second(dsn, work, account), plain, least, "branches/s")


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
