"""Random mixes of jobs, runs, machines, forks, hooks and retries keep every limit, and agree with the ledger.

A plan says what one handler charges, what it starts and whether it then fails. The handlers keep a book of
their own, and carry in each plan the limits that it must fall under, so the test doesn't rely on Queuety's
idea of those.
"""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest

from queuety_async import Abort, Allowance, BudgetExceeded, InvalidTransition, current
from tests.support.waiting import eventually

ALLOWANCES = {"small": 150, "large": 2500}
CLEANUP = 15


def random_plan(rng, depth):
    def charge():
        worst = rng.randint(0, 40)
        return worst, rng.choice([None, rng.randint(0, worst)])

    return {
        "kind": rng.choice(["job", "job", "run", "fan-out", "child", "machine", "fork"]),
        "charges": [charge() for _ in range(rng.randint(0, 3))],
        "at_once": rng.random() < 0.5,
        "starts": [random_plan(rng, depth - 1) for _ in range(rng.randint(1, 2) if depth else 0)],
        "fails": rng.choice([None, None, None, "once", "for good"]),
        "max_spend": rng.choice([None, rng.randint(0, 150)]),
        "max_tree_spend": rng.choice([None, rng.randint(0, 300)]),
        "account": rng.choice([None, None, None, None, *ALLOWANCES]),
        "detached": rng.random() < 0.1,
    }


class World:
    def __init__(self, apps):
        self.spent = Counter()
        """By account, and by the name that `start` gives to each limit."""
        self.limits = dict(ALLOWANCES)
        self.overspent = set()
        self.refusals = self.charges = self.started = 0
        for app in apps:
            self.register(app)

    def register(self, app):
        @app.job(backoff=[0], max_attempts=2)
        async def job(plan: dict):
            await self.perform(app, plan)

        @job.on_buried
        async def hook(status):
            await self.perform(app, status.payload["plan"] | {"starts": [], "fails": None})

        @app.step(backoff=[0], max_attempts=2)
        async def step(state, second=None):
            await self.perform(app, state["plan"])

        @app.step
        async def undo(state):
            await self.perform(app, state["plan"] | {"starts": [], "fails": None})

    async def perform(self, app, plan):
        owner = plan["owner"]
        if owner["run"] and current().workflow_id:
            # A parent that is retried starts its child afresh, as another run with a max_spend of its own.
            name = f"{owner['run']}, as {current().workflow_id}"
            self.limits[name] = self.limits[owner["run"]]
            owner = owner | {"run": name}
        calls = [self.call(owner, *charge) for charge in plan["charges"]]
        for call in [asyncio.gather(*calls)] if plan["at_once"] else calls:
            await call
        if current().attempt == 1 and current().index in (None, 0):
            for inner in plan["starts"]:
                with suppress(InvalidTransition):
                    await self.start(app, inner, owner)
        if plan["fails"] == "for good":
            raise Abort("as planned")
        if plan["fails"] == "once" and current().attempt == 1:
            raise ConnectionError

    async def call(self, owner, worst, actual):
        try:
            charge = await current().charge(worst)
        except (BudgetExceeded, InvalidTransition):
            self.refusals += 1
            return
        names = [name for name in (owner["account"], owner["run"], *owner["trees"]) if name]
        self.charges += 1
        self.spent.update(dict.fromkeys(["all", *names], worst))
        self.overspent |= {name for name in names if worst and self.spent[name] > self.limits[name]}
        await asyncio.sleep(0.001)
        if actual is not None:
            self.spent.subtract(dict.fromkeys(["all", *names], worst - actual))
            await charge.settle(actual)

    async def start(self, app, plan, outer):
        self.started += 1
        kind, name, detached = plan["kind"], f"run {self.started}", plan["detached"]
        owner = outer | {"account": plan["account"] or outer["account"]}
        if detached:
            owner |= {"run": None, "trees": []}
        if kind == "job":
            options = {"account": plan["account"], "detached": detached}
            await app.jobs.dispatch("job", {"plan": plan | {"owner": owner}}, **options)
            return
        step, undo = app.registry.handlers["step"], app.registry.handlers["undo"]
        flow = app.machine(name).state("only").action(step) if kind == "machine" else app.workflow(name)
        if kind == "fan-out":
            flow = flow.for_each("items", step, mode="settled").on_failure(undo)
        elif kind != "machine":
            flow = (flow.wait_for_signal("go") if kind == "fork" else flow).then(step, compensate=undo)
        owner["run"] = None
        if plan["max_spend"] is not None:
            flow, owner["run"] = flow.max_spend(plan["max_spend"]), name
            self.limits[name] = plan["max_spend"] + CLEANUP
        flow = flow.cleanup_spend(CLEANUP)
        if kind == "child":
            flow = app.workflow(f"parent of {name}").run_workflow(flow)
        if plan["max_tree_spend"] is not None and kind != "machine":
            flow, owner["trees"] = (
                flow.max_tree_spend(plan["max_tree_spend"]),
                [*owner["trees"], f"tree of {name}"],
            )
            self.limits[f"tree of {name}"] = plan["max_tree_spend"] + CLEANUP
        state = {"plan": plan | {"owner": owner}, "items": [0, 1, 2]}
        with app.acting_for(plan["account"]):
            if kind == "fork":
                # The source only waits. Its fork gets the signal that lets it go on.
                source = await flow.dispatch(state, detached=True)
                await (await source.fork(at=0, detached=detached)).signal("go")
            else:
                await flow.dispatch(state, detached=detached)


ALL_DONE = """
SELECT NOT EXISTS (SELECT FROM job_status WHERE status IN ('pending', 'scheduled', 'processing'))
    AND NOT EXISTS (SELECT FROM workflow_status WHERE finished_at IS NULL AND status <> 'waiting_for_signal')
    AND NOT EXISTS (SELECT FROM machine_status WHERE status = 'running')
"""
DISAGREEMENTS = """
WITH RECURSIVE runs AS (
    SELECT id, parent_id, spend, tree_spend FROM workflow_status
    UNION ALL SELECT id, parent_id, spend, tree_spend FROM machine_status
), below AS (
    SELECT id AS top, id FROM runs UNION ALL SELECT top, runs.id FROM below JOIN runs ON parent_id = below.id
), figures AS (
    SELECT 'job ' || id AS what, spend AS shown,
        (SELECT sum(amount) FROM spend_ledger WHERE job_id = j.id) AS summed
    FROM job_status AS j
    UNION ALL
    SELECT 'run ' || id, spend, (SELECT sum(amount) FROM spend_ledger WHERE workflow_id = runs.id) FROM runs
    UNION ALL
    SELECT 'tree ' || id, tree_spend, (
        SELECT sum(amount) FROM spend_ledger JOIN below ON workflow_id = below.id WHERE top = runs.id)
    FROM runs WHERE id IN (SELECT run_id FROM trees)
    UNION ALL
    SELECT 'account ' || account, spent, (SELECT sum(amount) FROM spend_ledger WHERE account = a.account)
    FROM account_status AS a
    UNION ALL
    SELECT 'unsettled ' || account, unsettled, (
        SELECT sum(amount) FROM spend_ledger WHERE account = a.account AND NOT is_settled)
    FROM account_status AS a
)
SELECT * FROM figures WHERE shown <> coalesce(summed, 0)
"""


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 13))])
async def test_no_mix_passes_a_limit_or_disagrees_with_the_ledger(open_app, conn, seed):
    allowances = {name: Allowance(amount) for name, amount in ALLOWANCES.items()}
    apps = [await open_app(allowances=allowances) for _ in range(2)]
    world, rng = World(apps), random.Random(seed)
    for _ in range(8):
        account = rng.choice([None, "large"])
        with apps[0].acting_for(account):
            await world.start(apps[0], random_plan(rng, 3), {"account": account, "run": None, "trees": []})

    async with apps[0].worker(concurrency=8), apps[1].worker(concurrency=8):
        await eventually(lambda: conn.fetchval(ALL_DONE), timeout=60)
        await apps[0].jobs.retry_buried()
        for failed in await apps[0].workflows.list(status="failed", limit=1000):
            with suppress(InvalidTransition):
                await apps[0].workflows.get(failed.id).retry()
        await eventually(lambda: conn.fetchval(ALL_DONE), timeout=60)

    assert world.overspent == set()
    assert await conn.fetch(DISAGREEMENTS) == []
    assert await conn.fetchval("SELECT sum(amount) FROM spend_ledger") == world.spent["all"]
    for account in ALLOWANCES:
        assert (await apps[0].accounts.balance(account)).spent == world.spent[account]
    assert world.charges > 30
    assert world.refusals > 0
