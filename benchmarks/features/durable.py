"""Long records, and many durable functions that wait."""

import asyncio
from collections.abc import AsyncIterator

from benchmarks.features.rig import Row, case, memory_mb, rig, share, timed
from benchmarks.harness.output import figure
from queuety_async import current

WAITING = 100_000
JOBS = 50_000


async def seconds_to_replay(dsn: str, results: int) -> float:
    """From the start of a worker that has never seen the run, until the run has ended."""
    async with rig(dsn) as r:

        @r.app.durable
        async def long() -> None:
            for number in range(results):
                await current().step("step", number.bit_length)
            await current().wait_for_signal("end")

        run = await long.dispatch()
        await r.flush()
        await run.signal("end")
        seconds = await timed(r.flush())
        await run.result(timeout=0)
        return seconds


@case
async def replay(dsn: str) -> AsyncIterator[Row]:
    usual, longer = await seconds_to_replay(dsn, 10_000), await seconds_to_replay(dsn, 30_000)
    yield Row("Replay a record of 10,000 results", f"{usual:.2f} s", "0.5 s", usual < 0.5)
    yield Row("One of 30,000", f"{longer / usual:.1f} times as long", "3 times", longer < usual * 3.5)


@case
async def waiting_functions(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:

        @r.app.durable
        async def waits(key: int) -> None:
            async with asyncio.timeout(86_400):
                await current().wait_for_signal("never")

        usual = await r.drain(map(r.empty.bind, range(JOBS)))
        async with r.app.worker():
            readings = []
            for _ in range(2):
                runs = await r.app.workflows.dispatch_many(map(waits.bind, range(WAITING // 2)))
                while (await runs[-1].status()).status != "waiting_for_signal":  # noqa: ASYNC110
                    await asyncio.sleep(0.2)
                del runs
                await asyncio.sleep(7)  # by when the bodies have left memory
                readings.append(memory_mb())
        grown = readings[1] - readings[0]
        yield Row(
            "A worker's growth from 50,000 to 100,000 waiting functions",
            f"{figure(grown)} MB",
            "0",
            grown < 10,
        )
        yield share("Drain beside them", await r.drain(map(r.empty.bind, range(JOBS))), usual, 0.9)
