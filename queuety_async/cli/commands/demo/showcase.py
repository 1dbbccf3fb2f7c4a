"""Make-believe work of every kind, so that each page of the demo's dashboard has something to show."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress

from queuety_async import Abort, Allowance, BudgetExceeded, Debounce, Queuety, Rate, State, current

TENANTS = ("acme", "globex", "initech")
QUEUES = ["agents", "default", "webhooks"]
ROUND = 2.0
# While this many jobs are pending, as when a visitor has paused a queue, no more are dispatched.
LONGEST_BACKLOG = 200
LONGEST_LINE = 40

Work = Callable[[str, int], Awaitable[None]]
"""It starts something for a tenant, given the number of the round."""


class Showcase:
    def __init__(self, dsn: str, schema: str) -> None:
        self.app = Queuety(
            dsn,
            schema=schema,
            group_cost_budgets={"model": 4, "tenant:*": 4},
            group_rate_limits={"model:tokens": Rate(600_000, per=60)},
            allowances={"tenant:*": Allowance(50_000_000, per="month")},
        )
        self._work = [self._agents(), self._workflows(), self._machines(), self._jobs()]

    async def run(self) -> None:
        """Work, and start more work, until cancelled."""
        async with self.app.worker(queues=QUEUES, drain_timeout=0.1):
            for number in itertools.count():
                if await self.app.jobs.count(status="pending", limit=LONGEST_BACKLOG) < LONGEST_BACKLOG:
                    tenant = TENANTS[number % len(TENANTS)]
                    # A visitor may have set a budget that is too small for any of the work.
                    with self.app.acting_for(f"tenant:{tenant}"), suppress(BudgetExceeded):
                        for start in self._work:
                            await start(tenant, number)
                await asyncio.sleep(ROUND)

    async def _call_model(self, model: str) -> None:
        tokens, price = random.randrange(500, 4_000), 3 if model == "large" else 1
        uses = {"model": 1, "model:tokens": 4_000}
        async with self.app.permit(uses=uses, spend=4_000 * price, labels={"model": model}) as permit:
            await asyncio.sleep(random.uniform(0.6, 1.6))
            permit.settle(spend=tokens * price, uses={"model:tokens": tokens})

    def _agents(self) -> Work:
        app = self.app

        @app.job(queue="agents", concurrency_group="tenant:{tenant}", backoff=[2])
        async def ask(tenant: str, question: str) -> str:
            if random.random() < 0.1:
                raise ConnectionError("The provider closed the connection.")
            await self._call_model(random.choice(("small", "large")))
            return f"Notes on {question}"

        @app.durable(queue="agents")
        async def look_into(tenant: str, topic: str) -> list[str]:
            return await asyncio.gather(*(ask(tenant, f"{side} of {topic}") for side in ("costs", "risks")))

        @app.durable(queue="agents", max_tree_spend=100_000)
        async def research(tenant: str, topics: list[str]) -> str:
            await ask(tenant, "a plan")
            notes = await asyncio.gather(*(look_into(tenant, topic) for topic in topics))
            await current().emit(f"A draft from {sum(map(len, notes))} notes waits for a review.")
            try:
                async with asyncio.timeout(60):
                    await current().wait_for_signal("review")
            except TimeoutError:
                return "Published without a review"
            return "Published"

        async def start(tenant: str, number: int) -> None:
            # The first one has too little for a single call, so there is a limit to raise.
            limited = research.options(max_tree_spend=3_000) if number == 0 else research
            if number < len(TENANTS) or number % 2:
                await limited.dispatch(tenant, ["tides", "moss"])

        return start

    def _workflows(self) -> Work:
        @self.app.step(cost_units=2)
        async def translate(state: State, language: str) -> State:
            await self._call_model("small")
            return {"language": language}

        @self.app.step
        async def publish(state: State) -> None:
            await current().emit("Published")

        release = (
            self.app.workflow("release_notes")
            .max_cost_units(20)
            .max_spend(50_000)
            .for_each("languages", translate, "translations")
            .delay(15)
            .then(publish)
        )

        async def start(tenant: str, number: int) -> None:
            if number % 5 == 0:
                await release.tags(tenant=tenant).dispatch({"languages": ["de", "fr", "pl"]})

        return start

    def _machines(self) -> Work:
        ticket = (
            self.app.machine("support_ticket")
            .state("open")
            .on("answer", "answered")
            .after(120, "closed")
            .state("answered")
            .on("reopen", "open")
            .after(30, "closed")
            .state("closed", terminal="completed")
        )

        async def start(tenant: str, number: int) -> None:
            if number % 5 == 0:
                await ticket.tags(tenant=tenant).dispatch({"subject": f"Question {number + 1}"})

        return start

    def _jobs(self) -> Work:
        app = self.app

        @app.job(queue="webhooks", ordered_by="hooks:{tenant}")
        async def deliver(tenant: str, event: int) -> None:
            if event == 0:
                raise Abort("The receiver answered 410 Gone.")
            await asyncio.sleep(0.3)

        @app.job(debounce=Debounce(10, key="{tenant}", max_wait=30))
        async def reindex(tenant: str, revision: int) -> None:
            await asyncio.sleep(0.5)

        @app.batch(size=20, wait=8, uses={"model": 1})
        async def embed(texts: list[str]) -> list[int]:
            await asyncio.sleep(1)
            return [len(text) for text in texts]

        @app.job
        async def send_summary(tenant: str) -> None:
            await asyncio.sleep(0.2)

        app.schedule("heartbeat", send_summary.bind("staff"), every=15)

        async def start(tenant: str, number: int) -> None:
            if number < len(TENANTS):
                await app.schedules.set(f"summary:{tenant}", send_summary.bind(tenant), cron="* * * * *")
            # The line behind the buried job must not grow until it stops all the other work.
            if await app.jobs.count(ordered_by=f"hooks:{tenant}", status="pending") < LONGEST_LINE:
                await app.jobs.dispatch_many(deliver.bind(tenant, number + step) for step in range(2))
            await app.jobs.dispatch_many(embed.bind(f"Page {page}") for page in range(4))
            await reindex.dispatch(tenant, number)

        return start
