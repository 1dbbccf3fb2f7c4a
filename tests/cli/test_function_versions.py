"""What the commands say when a deploy has left runs of a durable function behind."""

from queuety_async import current

RELABELED = """
from queuety_async import Queuety
app = Queuety()

@app.durable(version="1")
async def order(amount: int) -> None: ...
"""
CHANGED = """
from queuety_async import Queuety
app = Queuety()

@app.job
async def pay(amount: int) -> None: ...

@app.durable
async def order(amount: int) -> None:
    await pay(amount + 1)
"""


async def in_flight(app, *amounts):
    @app.job
    async def pay(amount: int) -> None: ...

    @app.durable
    async def order(amount: int) -> None:
        await pay(amount)
        await current().wait_for_signal("ship")

    runs = [await order.dispatch(amount) for amount in amounts]
    await app.worker().flush()
    return runs


async def test_doctor_and_status_name_the_versions_even_behind_a_pause(queuety, app, open_app):
    [run] = await in_flight(app, 10)
    await run.signal("ship")
    new = await open_app()

    @new.durable(version="1")
    async def order(amount: int) -> None: ...

    await queuety("queue", "pause", "default")
    async with new.worker():
        doctor, status = await queuety.run("doctor"), await queuety("workflow", "status", run.id)
        listed = await queuety("workflow", "list")
    for answer in (doctor, status):
        assert 'no version of "order", but live workers have only version "1"' in answer.out
        assert '@app.durable(name="order") with no version=' in answer.out
    assert (doctor.code, "queuety work`" in doctor.out) == (1, False)
    assert status.row("definition_version") == "definition_version (none)"
    assert "Units Spend" in listed.row("Spend")


async def test_the_check_says_each_finding_once(queuety, app, write_module):
    first, second = await in_flight(app, 10, 20)
    check = "workflow", "check-replay", "--app"
    relabeled = await queuety.run(*check, f"{write_module(RELABELED)}:app")
    assert 'this app has only version "1"' in relabeled.row("order (no version)")
    assert relabeled.row("Runs") == f"Runs {first.id}, {second.id}"

    changed = await queuety.run(*check, f"{write_module(CHANGED)}:app")
    assert "with other arguments" in changed.row("The body calls")
    assert changed.row(f"Run {first.id}:").endswith('recorded {"amount":10}, now {"amount":11}')
    assert changed.row(f"Run {second.id}:").endswith('recorded {"amount":20}, now {"amount":21}')
    assert (relabeled.code, changed.code, changed.row("go on")) == (1, 1, "2 runs could not go on.")
