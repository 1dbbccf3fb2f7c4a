"""Twelve tenants share one provider from four processes, while some of those are killed."""

import asyncio
import json
from collections import Counter

import pytest

from queuety_async import Queuety
from tests.faults import agent_service as service
from tests.faults import provider as limits
from tests.faults.provider import provider
from tests.support.waiting import eventually
from tests.support.workers import worker_processes

pytestmark = pytest.mark.slow

WINDOWS = 4


async def dispatch_backlog(env):
    async with Queuety(env.dsn, schema=env.schema) as app:
        answer, plan = app.job(service.answer.function), app.step(service.plan.function)
        for _ in range(40):
            for tenant in service.TENANTS:
                with app.acting_for(tenant):
                    await answer.dispatch(tenant)
                    await (
                        app.workflow("agent").then(plan).then(plan, name="again").dispatch({"tenant": tenant})
                    )


@pytest.mark.timeout(180)
async def test_the_provider_refuses_nothing_is_well_used_and_sends_the_bill_that_the_ledger_expects(
    env, app, conn
):
    await dispatch_backlog(env)
    async with (
        provider() as model,
        worker_processes(env.dsn, env.schema, module=service.__name__) as processes,
    ):

        def start(kind):
            if kind == "web":
                return processes.python("-m", service.__name__, PROVIDER_PORT=str(model.port))
            return processes.start("--lease", 2, "--concurrency", 24, PROVIDER_PORT=str(model.port))

        kinds = ["worker", "web", "worker", "web"]
        running = [await start(kind) for kind in kinds]
        await eventually(lambda: model.served, 30)
        began = model.served[0]["at"]

        def is_among(calls, process):
            return any(call["pid"] == str(process.pid) for call in calls)

        async def replace_during_a_call(number):
            await eventually(lambda: model.served[-1]["at"] > began + (number + 1) * service.WINDOW, 30)
            await eventually(lambda: is_among(model.open_calls, running[number]), 30)
            await running[number].kill()
            running[number] = await start(kinds[number])

        for number in range(WINDOWS - 1):
            await replace_during_a_call(number)
        ended = began + WINDOWS * service.WINDOW
        await eventually(lambda: model.served[-1]["at"] > ended, 30)
        await eventually(lambda: all(is_among(model.served, process) for process in running), 30)
        killed = {str(process.pid) for process in processes.started if process not in running}
        assert await asyncio.gather(*(process.terminate(60) for process in running)) == [0] * 4

    assert model.refused == []
    assert {call["source"] for call in model.served} == {"job", "step", "web"}
    used = sum(call["tokens"] for call in model.served if call["at"] < ended)
    assert used >= 0.9 * limits.TOKENS * (ended - began) / limits.WINDOW

    bill = Counter()
    for call in model.served:
        bill[call["tenant"]] += call["price"]
    for tenant, allowance in service.SMALL_ALLOWANCES.items():
        assert allowance / 2 < bill[tenant] <= (await app.accounts.balance(tenant)).spent <= allowance

    rows = await conn.fetch("SELECT account, amount, is_settled, labels::text FROM spend_ledger")
    charges = {json.loads(row["labels"])["call"]: dict(row) | json.loads(row["labels"]) for row in rows}
    assert len(charges) == len(rows)
    for call in model.served:
        charge = charges[call["call"]]
        assert (charge["account"], charge["model"]) == (call["tenant"], call["model"])
        assert (
            charge["amount"] == call["price"] if charge["is_settled"] else charge["amount"] >= call["price"]
        )
    settled = {name for name, charge in charges.items() if charge["is_settled"]}
    assert settled <= {call["call"] for call in model.served}
    unsettled = [charge for charge in charges.values() if not charge["is_settled"]]
    assert {charge["pid"] for charge in unsettled} == killed
