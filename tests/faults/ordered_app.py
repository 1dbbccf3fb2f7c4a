"""The app that the worker processes of test_order_under_kills.py run."""

import asyncio
import os

from queuety_async import Queuety, current
from tests.support.ledger import note

app = Queuety(schema=os.environ.get("QUEUETY_SCHEMA", "queuety"))


@app.job(ordered_by="key:{key}", max_attempts=50, backoff=[0, 0.02])
async def apply(key: int, number: int) -> None:
    note("started", key=key, number=number)
    await asyncio.sleep((key + number) % 5 / 200)
    if (key + number) % 7 == 0 and current().attempt == 1:
        note("failed", key=key, number=number)
        raise ValueError("once")
    note("ended", key=key, number=number)
