"""A charge that is in the ledger, until its last amount is stored."""

import asyncio
import logging
import time
from collections.abc import Awaitable

import asyncpg

from queuety_async.errors import DatabaseUnavailable, InvalidPayload
from queuety_async.values.text import described
from queuety_async.writes.batch import Batch, BatchReply, ChargeEnding
from queuety_async.writes.writer import Write, Writer

log = logging.getLogger("queuety")


def explained(error: Exception, amount: int | None) -> Exception:
    if isinstance(error, asyncpg.NumericValueOutOfRangeError):
        return InvalidPayload(
            f"An amount of {amount} would take the total spend past the limit of {2**63 - 1}."
        )
    return error


class OpenCharge(Write):
    """`settle`, `close` and `withdraw` return at once. The last of them is stored, whenever it can be."""

    def __init__(self, writer: Writer, id: int, has_meters: bool) -> None:
        self.id = id
        self.made_at = time.monotonic()
        self.is_open = True
        self._writer = writer
        self._has_meters = has_meters
        self._unstored: ChargeEnding | None = None
        self._sent: ChargeEnding | None = None
        self._error: Exception | None = None
        self._is_cut_off = False
        self._changed: asyncio.Event | None = None

    @property
    def is_stored(self) -> bool:
        return self._unstored is None

    def settle(self, amount: int, labels: dict[str, str] | None = None) -> None:
        """Replace its amount, and add `labels` to its own."""
        if self._unstored is not None and self._unstored.labels:
            labels = self._unstored.labels | (labels or {})
        self._end(ChargeEnding(self.id, amount, labels))

    def close(self) -> None:
        """Let its amount stand, so that no other charge waits for it. It can still be settled."""
        if self.is_open and self._has_meters:
            self._end(ChargeEnding(self.id))
        self.is_open = False

    def note_ended_by_permit(self) -> None:
        """A permit stores the end of its charge together with its own."""
        self.is_open = False

    def withdraw(self) -> None:
        """Take it out of the ledger, since what it was for never began."""
        self._end(ChargeEnding(self.id, is_withdrawn=True))

    async def settle_and_wait(self, amount: int, labels: dict[str, str] | None) -> None:
        """Wait until the amount is stored, or until the database is found to be down."""
        self.settle(amount, labels)
        while self._unstored is not None and not self._is_cut_off:
            await self._next_change()
        if self._error is not None:
            raise self._error

    async def wait_until_stored(self) -> None:
        while self._unstored is not None:
            await self._next_change()

    def _next_change(self) -> Awaitable[object]:
        self._changed = self._changed or asyncio.Event()
        return self._changed.wait()

    def _end(self, ending: ChargeEnding) -> None:
        was_stored, self._unstored = self.is_stored, ending
        self.is_open, self._error = False, None
        if was_stored:
            self._writer.submit(self)

    def add_to(self, batch: Batch) -> int:
        assert self._unstored is not None
        self._sent = self._unstored
        batch.endings.append(self._unstored)
        return 0

    def succeed(self, reply: BatchReply) -> None:
        self._is_cut_off = False
        if self.id in reply.deferred:
            self._writer.postpone(self)
        elif self._unstored is not self._sent:
            self._writer.submit(self)
        else:
            self._unstored = None
            self._tell()

    def keep_after(self, error: Exception) -> bool:
        # The money is spent, so the amount must be counted. Storing it twice changes nothing.
        if not self._is_cut_off and not isinstance(error, DatabaseUnavailable):
            log.warning("The charge %d can't be settled yet: %r", self.id, described(error))
        self._is_cut_off = True
        self._tell()
        return True

    def fail(self, error: Exception) -> None:
        if (ending := self._unstored) is not None and ending.amount is not None:
            self._error = explained(error, ending.amount)
            log.error(
                "The charge %d was not settled at %d: %r", self.id, ending.amount, described(self._error)
            )
        self._unstored = None
        self._tell()

    def _tell(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None
