"""Run `queuety work examples.quickstart:app`, then `python -m examples.quickstart` beside it."""

import asyncio

from queuety_async import Queuety

app = Queuety(group_cost_budgets={"provider": 12})


@app.job(concurrency_group="provider", cost_units=5)
async def count_words(text: str) -> int:
    await asyncio.sleep(0.1)
    return len(text.split())


async def main() -> None:
    async with app:
        jobs = await app.jobs.dispatch_many(count_words.bind("word " * n) for n in range(10))
        print([await job.result(timeout=60) for job in jobs])


if __name__ == "__main__":
    asyncio.run(main())
