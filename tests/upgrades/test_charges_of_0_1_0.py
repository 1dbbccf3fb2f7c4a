"""The upgrade brings what 0.1.0 charged into the ledger, and bills no fork twice."""

from queuety_async import Queuety, current

CHARGES = """
import asyncio, sys
from queuety_async import Queuety, current

app = Queuety(sys.argv[1], schema=sys.argv[2])

@app.job
async def lone():
    await (await current().charge(100)).settle(3)

@app.step
async def ask(state):
    await current().charge(10)

async def main():
    child = app.workflow("child").then(ask)
    flow = app.workflow("flow").max_spend(25).max_tree_spend(99).tags(tenant="acme")
    flow = flow.then(ask).run_workflow(child).then(ask).wait_for_signal("go").then(ask)
    async with app:
        await lone.dispatch()
        run = await flow.dispatch({})
        await app.worker().flush()
        await run.fork(at=2)
        await app.worker().flush()

asyncio.run(main())
"""


async def test_charges_and_forks_carry_over(queuety_dsn, schema, admin, start_0_1_0):
    assert await (await start_0_1_0("-c", CHARGES, queuety_dsn, schema)).wait() == 0
    spend_of_flows = "SELECT spend, tree_spend FROM workflow_status WHERE name = 'flow' ORDER BY id"
    assert list(map(tuple, await admin.fetch(spend_of_flows))) == [(20, 30), (20, 20)]

    async with Queuety(queuety_dsn, schema=schema) as app:
        assert list(map(tuple, await admin.fetch(spend_of_flows))) == [(20, 30), (10, 10)]
        fork, run = await app.workflows.list(name="flow")
        rows = await admin.fetch("""
            SELECT root_id, tags ->> 'tenant', sum(amount), bool_and(is_settled) FROM spend_ledger
            GROUP BY 1, 2 ORDER BY 1""")
        assert list(map(tuple, rows)) == [
            (run.id, "acme", 30, True),
            (fork.id, "acme", 10, True),
            (None, None, 3, True),
        ]

        @app.step
        async def ask(state):
            await current().charge(5)
            await current().charge(5)

        await app.signal(fork.id, "go")
        await app.worker().flush()
        status = await app.workflow_status(fork.id)
        assert "max_spend is 25, but 30 would be needed" in status.error
        assert status.budget.spend == 15
