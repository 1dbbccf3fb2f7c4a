"""Send whatever is ready in one statement, again and again."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import asyncpg
import msgspec

from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.batcher import BATCH_BYTES
from queuety_async.store.connections import DedicatedConnection, is_outage
from queuety_async.store.database import Session
from queuety_async.values import codec
from queuety_async.writes.batch import Batch, BatchReply

log = logging.getLogger("queuety")

T = TypeVar("T")

WRITE_BATCH = "SELECT queuety.write_batch($1)"
BATCH_WRITES = 1000
RETRY_DELAY = 0.25
CLOSE_TIMEOUT = 2
CLOSED = "The app was closed; what was being written may or may not be stored."

_read_reply = msgspec.json.Decoder(BatchReply).decode


class Write(ABC):
    """One thing to store. If its batch is refused, it is put in another."""

    @abstractmethod
    def add_to(self, batch: Batch) -> int:
        """Put its part in the batch, and return roughly how many bytes that is."""

    @abstractmethod
    def succeed(self, reply: BatchReply) -> None: ...

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """The error is final: the writer won't send this again."""

    def keep_after(self, error: Exception) -> bool:
        """Whether to send it again after an error that may pass. After a lost connection it may be stored."""
        return False


class Note(Write):
    """A write that nobody awaits, and whose loss does no harm."""

    def __init__(self, add: Callable[[Batch], None]) -> None:
        self._add = add

    def add_to(self, batch: Batch) -> int:
        self._add(batch)
        return 0

    def succeed(self, reply: BatchReply) -> None:
        pass

    def fail(self, error: Exception) -> None:
        pass


class Request(Write, Generic[T]):
    """A write that one caller awaits, and that is dropped if the caller is cancelled before it is sent."""

    def __init__(self) -> None:
        self.answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._position: int | None = None

    @abstractmethod
    def append_to(self, batch: Batch) -> tuple[int, int]:
        """Returns its position in its list of the batch, and its size."""

    @abstractmethod
    def read(self, reply: BatchReply, position: int) -> T: ...

    def add_to(self, batch: Batch) -> int:
        self._position, size = (None, 0) if self.answer.cancelled() else self.append_to(batch)
        return size

    def succeed(self, reply: BatchReply) -> None:
        if self._position is not None:
            answer = self.read(reply, self._position)
            if not self.answer.cancelled():
                self.answer.set_result(answer)

    def fail(self, error: Exception) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)


class Writer:
    """The first write goes at once, and those that arrive meanwhile go together.

    It has a connection of its own, so that neither handlers' transactions nor dispatches hold up a charge.
    """

    def __init__(self, session: Session) -> None:
        self._connection = DedicatedConnection(session.address)
        self._ready: deque[Write] = deque()
        self._sending: list[Write] = []
        self._postponed: list[Write] = []
        self._retry: asyncio.TimerHandle | None = None
        self._arrived = asyncio.Event()
        self._idle = asyncio.Event()
        self._is_closed = False
        self.on_woken: Callable[[list[int]], None] | None = None
        """Hears of the meters at which waiting charges should try again."""
        session.spawn(self._run)
        session.exits.push_async_callback(self._close)

    async def connect(self) -> None:
        """Connect now, before handlers' transactions can use up the server's limit."""
        await self._connection.open()

    def submit(self, write: Write) -> None:
        if self._is_closed:
            write.fail(DatabaseUnavailable(CLOSED))
            return
        self._ready.append(write)
        self._idle.clear()
        self._arrived.set()

    def postpone(self, write: Write) -> None:
        """Submit it in a moment."""
        self._postponed.append(write)
        if self._retry is None:
            self._retry = asyncio.get_running_loop().call_later(RETRY_DELAY, self._resubmit)

    def _resubmit(self) -> None:
        # They go first, so that a settle comes before the charges that need the room that it frees.
        self._ready.extendleft(reversed(self._postponed))
        self._postponed, self._retry = [], None
        self._arrived.set()

    async def _run(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self._ready:
                batch, size = Batch(), 0
                while self._ready and size < BATCH_BYTES and len(self._sending) < BATCH_WRITES:
                    self._sending.append(self._ready.popleft())
                    size += self._sending[-1].add_to(batch)
                await self._send(self._sending, batch)
                self._sending = []
            if not self._postponed:
                self._idle.set()

    async def _send(self, writes: list[Write], batch: Batch) -> None:
        try:
            [(document,)] = await self._connection.fetch(WRITE_BATCH, codec.dump(batch))
            reply = _read_reply(document)
        except Exception as error:
            await self._recover(writes, error)
            return
        if self._is_closed:
            return
        if reply.woken and self.on_woken is not None:
            self.on_woken(reply.woken)
        for write in writes:
            write.succeed(reply)

    async def _recover(self, writes: list[Write], error: Exception) -> None:
        if self._is_closed:
            return
        if is_outage(error) or len(writes) == 1:
            is_its_own_fault = isinstance(
                error, asyncpg.DataError | asyncpg.IntegrityConstraintViolationError
            )
            for write in writes:
                if isinstance(error, asyncpg.DeadlockDetectedError) or (
                    not is_its_own_fault and write.keep_after(error)
                ):
                    self.postpone(write)
                else:
                    write.fail(error)
            return
        # The database refused the batch, and stored none of it. Halving it finds the write that is to blame.
        for half in (writes[: len(writes) // 2], writes[len(writes) // 2 :]):
            batch = Batch()
            for write in half:
                write.add_to(batch)
            await self._send(half, batch)

    async def _close(self) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT):
                    while self._ready or self._sending or self._postponed:
                        self._idle.clear()
                        await self._idle.wait()
        finally:
            self._is_closed = True
            if self._retry is not None:
                self._retry.cancel()
            left = [*self._sending, *self._postponed, *self._ready]
            self._ready.clear()
            for write in left:
                write.fail(DatabaseUnavailable(CLOSED))
            if left:
                self._connection.cut()
        await self._connection.close()
