"""One try to get a permit, from its request to its end."""

import asyncio
import math
from collections.abc import Callable
from datetime import datetime

from queuety_async.permits.messages import NewPermit
from queuety_async.writes.batch import ChargeReply


class Ticket:
    """It is answered once the permit is admitted, or its charge has turned out not to fit."""

    id: int | None = None
    claim: int | None = None
    """Set once it is admitted."""
    admitted_at: datetime | None = None
    units_key: str | None = None
    charge_id: int | None = None
    on_waiting: Callable[[int], None] | None = None
    """Gets its id, when a claim has left it waiting for the first time."""
    on_overlap: Callable[[], None] | None = None
    on_lease_lost: Callable[[], None] | None = None

    def __init__(self, request: NewPermit) -> None:
        self.request = request
        self.deadline: Callable[[], float] = lambda: math.inf
        """When the handler that holds it times out."""
        self.answer: asyncio.Future[ChargeReply | None] = asyncio.get_running_loop().create_future()

    def forget_block(self) -> None:
        """The block is told nothing more. That also spares the garbage collector a cycle."""
        self.on_waiting = self.on_lease_lost = None

    def fail(self, error: Exception) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)
