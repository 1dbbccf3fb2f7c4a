"""A service whose tenants call one provider from jobs, steps and web requests. Run it for a web process."""

import asyncio
import json
import os
import random
import signal
import uuid
from contextlib import suppress

from queuety_async import Allowance, BudgetExceeded, Queuety, Rate, State
from tests.faults import provider

TENANTS = [f"tenant:{number}" for number in range(12)]
SMALL_ALLOWANCES = dict.fromkeys(TENANTS[:3], 6_000)
LARGE_ALLOWANCE = 1_000_000
MOST_TOKENS = 200
# A rate counts a call when it is admitted, and the provider when it arrives. The margin covers the way there.
WINDOW = provider.WINDOW + 0.3

app = Queuety(
    schema=os.environ.get("QUEUETY_SCHEMA", "queuety"),
    permit_lease=2,
    group_cost_budgets={"requests": provider.AT_ONCE, "tenant:*": 3},
    group_rate_limits={
        "requests": Rate(provider.REQUESTS, per=WINDOW),
        "tokens": Rate(provider.TOKENS, per=WINDOW),
    },
    allowances={
        name: Allowance(amount, per=None)
        for name, amount in ({"tenant:*": LARGE_ALLOWANCE} | SMALL_ALLOWANCES).items()
    },
)


async def call_model(tenant, source):
    model = random.choice(list(provider.PRICES))
    labels = {"call": uuid.uuid4().hex, "model": model, "source": source, "pid": str(os.getpid())}
    price = provider.PRICES[model]
    uses = {tenant: 1, "requests": 1, "tokens": MOST_TOKENS}
    with suppress(BudgetExceeded):
        async with app.permit(uses=uses, spend=MOST_TOKENS * price, labels=labels) as permit:
            reader, writer = await asyncio.open_connection("127.0.0.1", int(os.environ["PROVIDER_PORT"]))
            request = labels | {"tenant": tenant, "tokens": random.randint(20, 180)}
            writer.write(json.dumps(request).encode() + b"\n")
            tokens = int(await reader.readline())
            writer.close()
            permit.settle(spend=tokens * price, uses={"tokens": tokens})


@app.job
async def answer(tenant: str) -> None:
    await call_model(tenant, "job")


@app.step
async def plan(state: State) -> None:
    await call_model(state["tenant"], "step")


async def serve_requests(tenant, stopping):
    while not stopping.is_set():
        with app.acting_for(tenant):
            await call_model(tenant, "web")
        await asyncio.sleep(random.uniform(0.01, 0.05) if tenant not in SMALL_ALLOWANCES else 0.5)


async def main():
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with app:
        await asyncio.gather(*(serve_requests(tenant, stopping) for tenant in TENANTS))


if __name__ == "__main__":
    asyncio.run(main())
