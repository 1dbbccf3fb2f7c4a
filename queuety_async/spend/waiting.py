"""Where charges wait for open ones to end."""

import asyncio
from contextlib import suppress
from itertools import islice

from queuety_async.store.database import Session
from queuety_async.store.listener import POLL, Listener
from queuety_async.writes.writer import Writer

WOKEN_AT_FIRST = 16
SLOTS = 1024


class WaitingCharge:
    def __init__(self) -> None:
        self.meter_id: int | None = None
        self.is_woken = asyncio.Event()


class WaitingRoom:
    """A line for each meter. A settle wakes its first few charges, and each that leaves wakes two more.

    So a long line costs the database little. Every charge also tries again each second, since a holder that
    dies tells nobody.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lines: dict[int, dict[WaitingCharge, None]] = {}
        self.wake_ups = 0
        """How many there have been."""
        self._last_wake_ups = [0] * SLOTS
        """For each meter, by its id modulo the length: the count at its last wake-up."""
        self._is_listening = False
        session.part(Writer).on_woken = self._wake_all

    def join(self, charge: WaitingCharge, meter_id: int, asked_at: int) -> None:
        """`asked_at` is what `wake_ups` was before the charge was sent. A wake-up can overtake the reply."""
        if not self._is_listening:
            self._is_listening = True
            self._session.part(Listener).subscribe("spend", self._hear)
        if charge.meter_id != meter_id:
            self.leave(charge)
            charge.meter_id = meter_id
            self._lines.setdefault(meter_id, {})[charge] = None
        charge.is_woken.clear()
        if self._last_wake_ups[meter_id % SLOTS] > asked_at:
            self._wake(meter_id)

    async def wait(self, charge: WaitingCharge) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL):
                await charge.is_woken.wait()

    def leave(self, charge: WaitingCharge) -> None:
        if (meter_id := charge.meter_id) is not None:
            del self._lines[meter_id][charge]
            charge.meter_id = None
            if self._lines[meter_id]:
                sleeping = (other for other in self._lines[meter_id] if not other.is_woken.is_set())
                for other in islice(sleeping, 2):
                    other.is_woken.set()
            else:
                del self._lines[meter_id]

    def _hear(self, hint: str | None) -> None:
        if hint is None:
            self._last_wake_ups = [self.wake_ups + 1] * SLOTS
            self.wake_ups += 1
        self._wake_all(list(self._lines) if hint is None else [int(hint)])

    def _wake_all(self, meter_ids: list[int]) -> None:
        for meter_id in meter_ids:
            self.wake_ups += 1
            self._last_wake_ups[meter_id % SLOTS] = self.wake_ups
            self._wake(meter_id)

    def _wake(self, meter_id: int) -> None:
        for charge in islice(self._lines.get(meter_id, ()), WOKEN_AT_FIRST):
            charge.is_woken.set()
