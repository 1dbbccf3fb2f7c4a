"""Let concurrent callers share a statement."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Generic, TypeVar

from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.connections import is_outage
from queuety_async.store.database import Session
from queuety_async.store.supervisor import is_cancellation

Item = TypeVar("Item")
Answer = TypeVar("Answer")

BATCH_BYTES = 4 * 1024 * 1024
BATCH_ITEMS = 5000
CLOSED = "The app was closed; what was being written may or may not be stored."


class Batcher(Generic[Item, Answer]):
    """The first item is sent at once, and those that arrive meanwhile are sent together.

    Neither a caller's cancellation nor an item that the database refuses affects the other callers.
    """

    def __init__(self, session: Session, send: Callable[[list[Item]], Awaitable[Sequence[Answer]]]) -> None:
        self._send = send
        self._waiting: deque[tuple[Item, int, asyncio.Future[Answer]]] = deque()
        self._sending: list[asyncio.Future[Answer]] = []
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._has_one_caller = self._is_closed = False
        session.spawn(self._run)
        session.on_close(self._close)

    async def send(self, item: Item, size: int) -> Answer:
        """Like `submit`, but a lone caller sends its item itself, which saves two passes of the loop."""
        if not self._has_one_caller:
            return await self.submit(item, size)
        self._has_one_caller = False
        try:
            return (await self._send([item]))[0]
        finally:
            self._has_one_caller = not (self._arrived.is_set() or self._sending or self._is_closed)

    def submit(self, item: Item, size: int = 0) -> asyncio.Future[Answer]:
        answer: asyncio.Future[Answer] = self._loop.create_future()
        if self._is_closed:
            answer.set_exception(DatabaseUnavailable(CLOSED))
            return answer
        self._waiting.append((item, size, answer))
        self._has_one_caller = False
        self._arrived.set()
        return answer

    async def _run(self) -> None:
        while True:
            await self._arrived.wait()
            items, self._sending = self._take_batch()
            try:
                if items:
                    await self._answer(items, self._sending)
            except BaseException as error:
                if not is_cancellation(error):
                    crash = RuntimeError(f"A shared statement failed unexpectedly: {error!r}")
                    _fail(self._sending, crash)
                raise
            self._sending = []
            self._has_one_caller = len(items) == 1 and not self._waiting
            if self._waiting:
                # Callers that come straight back join those who wait. Two groups that took turns would
                # each wait for the other's commit.
                await asyncio.sleep(0)

    def _take_batch(self) -> tuple[list[Item], list[asyncio.Future[Answer]]]:
        items: list[Item] = []
        answers, size = [], 0
        while self._waiting and size < BATCH_BYTES and len(items) < BATCH_ITEMS:
            item, item_size, answer = self._waiting.popleft()
            if not answer.done():
                items.append(item)
                answers.append(answer)
                size += item_size
        if not self._waiting:
            self._arrived.clear()
        return items, answers

    async def _answer(self, items: list[Item], answers: list[asyncio.Future[Answer]]) -> None:
        try:
            results = await self._send(items)
        except Exception as error:
            # After a lost connection the batch may have committed, so it is never sent again.
            if len(items) == 1 or is_outage(error):
                _fail(answers, error)
                return
            half = len(items) // 2
            await self._answer(items[:half], answers[:half])
            await self._answer(items[half:], answers[half:])
            return
        for answer, result in zip(answers, results, strict=True):
            if not answer.done():
                answer.set_result(result)

    def _close(self) -> None:
        self._is_closed, self._has_one_caller = True, False
        _fail([*self._sending, *(answer for *_, answer in self._waiting)], DatabaseUnavailable(CLOSED))


def _fail(answers: Iterable[asyncio.Future[Answer]], error: Exception) -> None:
    for answer in answers:
        if not answer.done():
            answer.set_exception(error)
