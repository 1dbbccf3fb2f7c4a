"""An app that runs on 0.1.0 and on this release.

Run as a program, it leaves work of every kind in flight, notes the ids, and waits to be killed.
"""

import asyncio
import os
from datetime import timedelta
from types import SimpleNamespace

from queuety_async import Abort, Queuety, Rate, RetryLater, current
from tests.support.ledger import VARIABLE, Ledger
from tests.support.waiting import eventually, reaches


def build(dsn, schema, ledger, *, stalls):
    """With `stalls`, the handlers that are to be caught running never return."""
    app = Queuety(
        dsn,
        schema=schema,
        group_cost_budgets={"tenant:*": 4},
        group_rate_limits={"slow": Rate(2, per=3600)},
    )

    async def stall(name):
        if stalls:
            ledger.note("stalled", name=name)
            await asyncio.Event().wait()

    @app.job
    async def double(number: int) -> int:
        ledger.note("doubled", number=number)
        return number * 2

    @app.job(concurrency_group="tenant:{tenant}", cost_units=3)
    async def answer(tenant: str) -> str:
        context = current()

        async def ask() -> str:
            await (await context.charge(100)).settle(7)
            ledger.note("asked", job=context.job_id)
            return tenant.upper()

        reply = await context.checkpoint("ask", ask)
        await context.emit(context.attempt)
        await context.progress("half")
        await context.put_artifact(f"attempt {context.attempt}", reply)
        await stall("answer")
        return reply

    @app.job(max_attempts=1)
    async def fragile() -> str:
        if stalls:
            raise Abort("not yet")
        return "mended"

    @app.job(backoff=[600])
    async def flaky() -> int:
        if stalls:
            raise ValueError("try again")
        return current().attempt

    @app.job
    async def throttled() -> str:
        if stalls:
            raise RetryLater(600)
        return "let through"

    @app.step
    async def reserve(state):
        await current().charge(5)
        await current().emit("reserved")
        await current().put_artifact("receipt", {"number": 1})
        return {"reserved": True}

    @app.step
    async def release(state):
        await stall("release")
        ledger.note("released")

    @app.step(max_attempts=1)
    async def pay(state):
        if stalls:
            raise Abort("declined")
        return {"paid": True}

    @app.step(cost_units=2)
    async def square(state, item):
        if item == 3:
            await stall("square")
        ledger.note("squared", item=item)
        return item * item

    @app.step
    async def total(state, aggregate):
        return {"total": sum(each["output"] for each in aggregate["results"])}

    @app.step
    async def research(state):
        if state["agent_task"] != "quick":
            await stall("research")
        await current().charge(40)
        return {"found": state["agent_task"]}

    @app.step
    async def reply(state, event):
        if event.payload["text"] == "first":
            await stall("reply")
        return {"replies": [*state["replies"], event.payload["text"]], "_event": "replied"}

    approval = app.workflow("approval").max_spend(20).then(reserve).wait_for_signal("approve").then(reserve)
    agent = app.workflow("agent").then(research)
    team = (
        app.workflow("team").max_tree_spend(100).start_agents("tasks", agent).wait_for_agents(mode="settled")
    )
    app.schedule("hourly", double.bind(1000), every=timedelta(hours=1))
    return SimpleNamespace(
        app=app,
        double=double,
        answer=answer,
        fragile=fragile,
        flaky=flaky,
        throttled=throttled,
        approval=approval,
        plain=app.workflow("plain").version("v1").then(reserve),
        order=app.workflow("order").then(reserve).then(pay),
        refund=app.workflow("refund").then(reserve, compensate=release).then(pay),
        squares=app.workflow("squares").max_cost_units(9).for_each("items", square, reducer=total),
        sleeper=app.workflow("sleeper").must_complete_within(7200).delay(600).wait_for_signal("early"),
        nested=app.workflow("nested").run_workflow(approval, "inner"),
        follower=app.workflow("follower").wait_for_workflows("ids", "all", "results"),
        team=team,
        chat=(
            app.machine("chat")
            .state("idle").on("message", "replying").after(3000, "closed")
            .state("replying").action(reply).on("replied", "idle")
            .state("closed", terminal="completed")
        ),
    )  # fmt: skip


async def leave_work_in_flight(work, ledger):
    app, ids = work.app, {}

    async def keep(name, dispatched, status=None):
        handle = await dispatched
        ids[name] = handle.id
        if status is not None:
            await reaches(handle, status)
        return handle

    await app.queues.pause("held")
    await app.queues.set_budget("held", 10)
    await keep("completed", work.double.dispatch(1), "completed")
    await keep("buried", work.fragile.dispatch(), "buried")
    await (await keep("cancelled", work.double.options(delay=600).dispatch(2))).cancel()
    delayed = await keep("delayed", work.double.options(delay=600, unique="once").dispatch(3))
    await keep("after", work.double.options(after=delayed).dispatch(4))
    await keep("paused", work.double.options(queue="held", priority="high").dispatch(5))
    await keep("backing_off", work.flaky.dispatch(), "scheduled")
    await keep("retrying_later", work.throttled.dispatch(), "scheduled")
    await keep("running", work.answer.dispatch("acme"), "processing")
    await keep("over_budget", work.answer.dispatch("acme"))
    rated = work.double.options(concurrency_group="slow")
    await keep("rated_first", rated.dispatch(6), "completed")
    await keep("rated_second", rated.dispatch(7), "completed")
    await keep("over_rate", rated.dispatch(8))

    await keep("completed_run", work.plain.tags(a="b").idempotency_key("k").dispatch({"n": 1}), "completed")
    await keep("failed_run", work.order.dispatch({}), "failed")
    await keep("compensating_run", work.refund.dispatch({}), "compensating")
    waiting = await keep("waiting_run", work.approval.dispatch({}), "waiting_for_signal")
    await (await keep("paused_run", work.approval.dispatch({}), "waiting_for_signal")).pause()
    await keep("following_run", work.follower.dispatch({"ids": [waiting.id]}), "waiting_for_workflows")
    await keep("parent_run", work.nested.dispatch({}))
    await (await keep("sleeping_run", work.sleeper.dispatch({}))).signal("early", {"heard": True})
    fan_out = await keep("fan_out", work.squares.dispatch({"items": [1, 2, 3]}))
    tree = await keep("tree", work.team.dispatch({"tasks": ["quick", "slow", "slower"]}))
    chat = await keep("machine", work.chat.dispatch({"replies": []}))
    await chat.send("message", {"text": "first"})
    await chat.send("message", {"text": "second"})

    async def has_settled():
        waiting_runs = await app.workflows.list(status="waiting_for_signal", name="approval")
        return (
            (await fan_out.status()).parts_succeeded == 2
            and (await tree.status()).parts_succeeded == 1
            and any(run.parent_id == ids["parent_run"] for run in waiting_runs)
        )

    await eventually(has_settled)
    await ledger.wait_for("stalled", 6)
    return ids


async def main():
    ledger = Ledger(os.environ[VARIABLE])
    work = build(None, os.environ["QUEUETY_SCHEMA"], ledger, stalls=True)
    async with work.app, work.app.worker(concurrency=20):
        ledger.note("ready", ids=await leave_work_in_flight(work, ledger))
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
