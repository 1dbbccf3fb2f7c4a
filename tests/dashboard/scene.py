"""A schema with something of every kind in it, for pages to show."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from urllib.parse import urlencode

from queuety_async import Abort, Allowance, Rate, current
from queuety_async.monitoring import Monitor
from tests.support.waiting import eventually, reaches

MARKUP = """"'></title><img src=x onerror=alert(1)>"""
SECTIONS = [
    "",
    "budgets",
    "accounts",
    "charges",
    "waiting",
    "permits",
    "jobs",
    "workflows",
    "machines",
    "schedules",
    "workers",
    "handlers",
]


@asynccontextmanager
async def permits(apps, *, held, **terms):
    """Each app asks for a permit. In the block, `held` of those are held, and the others wait."""

    async def hold(app):
        async with app.permit(**terms):
            await asyncio.Future()

    async def are_all_there():
        found = await Monitor(apps[0]).permits()
        return (found.held, found.waiting.value) == (held, len(apps) - held)

    tasks = [asyncio.create_task(hold(app)) for app in apps]
    try:
        await eventually(are_all_there)
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@asynccontextmanager
async def busy(app, mark=""):
    """Work of every kind, held still under a live worker. `mark` ends every name, value and error."""
    release = asyncio.Event()

    @app.job(
        name=f"summarize{mark}", queue=f"providers{mark}", concurrency_group="tenant:{tenant}", cost_units=2
    )
    async def summarize(tenant: str):
        await release.wait()

    @app.job(name=f"export_report{mark}", queue="exports", ordered_by="bucket:{path}")
    async def export_report(path: str):
        raise Abort(f"The bucket refused the upload{mark}")

    @app.step
    async def plan(state):
        return {"topics": [f"{topic}{mark}" for topic in ("pricing", "rivals", "patents", "hiring", "press")]}

    @app.step(name=f"research{mark}", concurrency_group="openai", cost_units=5)
    async def research(state, item):
        model = "large" if current().index % 2 else "small"
        charge = await current().charge(8200, labels={"model": f"{model}{mark}", "topic": item})
        if current().index > 2:
            await release.wait()
        await charge.settle(8200)

    @app.step
    async def publish(state):
        return None

    @app.step
    async def answer(state, event):
        return {"_event": "answered"}

    @app.job(name=f"search{mark}")
    async def search(topic: str) -> str:
        await (await current().charge(900, labels={"model": "small"})).settle(300)
        return f"Three sources on {topic}"

    @app.durable(name=f"investigate{mark}", max_spend=5000)
    async def investigate(topic: str) -> None:
        await asyncio.gather(search(topic), search("rivals"))
        await current().step(f"outline{mark}", lambda: [topic])
        await current().emit(f"Waiting for a review{mark}")
        async with asyncio.timeout(86_400):
            await current().wait_for_signal(f"review{mark}")

    review = app.workflow(f"review{mark}").wait_for_signal(f"approval{mark}")
    brief = (
        app.workflow(f"research_brief{mark}")
        .version(f"v2{mark}")
        .max_cost_units(40)
        .max_spend(60_000)
        .max_transitions(20)
        .then(plan)
        .start_workflows("topics", review)
        .for_each("topics", research, "findings")
        .wait_for_signal("approval", timeout=3600, on_timeout="plan")
        .then(publish)
    )
    chat = (
        app.machine(f"chat{mark}")
        .state("idle")
        .on(f"message{mark}", "answering")
        .after(86400, f"done{mark}")
        .state("answering")
        .action(answer, on_error="idle")
        .on("answered", "review")
        .state("review")
        .on("approve", f"done{mark}")
        .on("reject", "idle")
        .state(f"done{mark}", terminal="completed")
    )
    app.schedule(f"nightly{mark}", export_report.bind("all"), cron="0 3 1 1 *", timezone="Europe/Warsaw")
    await app.queues.set_budget(f"providers{mark}", 20)
    await app.groups.set_budget("tenant:*", 6)
    await app.groups.set_budget("openai", 24)
    await app.groups.set_rate("openai", Rate(60, per=600))

    await app.accounts.set_allowance("tenant:*", Allowance(50_000, per="month"))
    await app.db.fetch("SELECT setval('queuety.job_ids', $1), setval('queuety.run_ids', $1)", 2**52)

    await app.groups.set_budget(f"vision{mark}", 1)
    await app.schedules.set(f"weekly:acme{mark}", export_report.bind("acme"), every=7 * 86_400)
    async with app.worker(), permits([app] * 2, held=1, uses={f"vision{mark}": 1}):
        try:
            buried, _ = [await export_report.dispatch(f"reports/q3.csv{mark}") for _ in range(2)]
            account = f"tenant:acme{mark}"
            run = (
                await brief.account(account)
                .tags(tenant=f"acme{mark}")
                .idempotency_key(f"brief:42{mark}")
                .dispatch({})
            )
            machine = await chat.dispatch({"thread": f"42{mark}"})
            await machine.send(f"message{mark}", {"text": f"Hello{mark}"})
            later = await export_report.options(delay=3600).dispatch("later")
            await summarize.dispatch(f"globex{mark}")
            *_, waiting = await app.jobs.dispatch_many(summarize.bind(f"acme{mark}") for _ in range(8))
            function = await investigate.dispatch(f"tides{mark}")
            await reaches(function, "waiting_for_signal")
            await reaches(buried, "buried")

            async def is_still():
                status = await run.status()
                running = await app.jobs.list(status="processing")
                return (status.parts_succeeded, status.budget.spend, len(running)) == (3, 41_000, 6)

            await eventually(is_still)
            details = [f"jobs/{buried.id}", f"jobs/{waiting.id}", f"runs/{run.id}", f"runs/{machine.id}"]
            details += [
                f"runs/{function.id}",
                f"runs/{run.id}/children",
                f"account?{urlencode({'name': account})}",
            ]
            yield SimpleNamespace(
                buried=buried,
                waiting=waiting,
                later=later,
                run=run,
                machine=machine,
                summarize=summarize,
                paths=SECTIONS + details,
            )
        finally:
            release.set()
