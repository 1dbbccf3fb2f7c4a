"""Let concurrent callers share a statement."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.database import Session

Item = TypeVar("Item")
Answer = TypeVar("Answer")

BATCH_BYTES = 4 * 1024 * 1024
BATCH_ITEMS = 5000


class Batcher(Generic[Item, Answer]):
    """The first item goes at once, and those that arrive meanwhile go together.

    Neither a caller's cancellation nor an item that the database refuses touches the others.
    """

    def __init__(self, session: Session, send: Callable[[list[Item]], Awaitable[Sequence[Answer]]]) -> None:
        self._send = send
        self._waiting: deque[tuple[Item, int, asyncio.Future[Answer]]] = deque()
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._is_quiet = self._is_sending = False
        session.spawn(self._run())

    async def send(self, item: Item, size: int) -> Answer:
        """`submit`, but a caller with no company sends its own item, which saves two turns of the loop."""
        if not self._is_quiet:
            return await self.submit(item, size)
        self._is_quiet = False
        try:
            return (await self._send([item]))[0]
        finally:
            self._is_quiet = not self._arrived.is_set() and not self._is_sending

    def submit(self, item: Item, size: int = 0) -> asyncio.Future[Answer]:
        answer: asyncio.Future[Answer] = self._loop.create_future()
        self._waiting.append((item, size, answer))
        self._is_quiet = False
        self._arrived.set()
        return answer

    async def _run(self) -> None:
        answers: list[asyncio.Future[Answer]] = []
        try:
            while True:
                await self._arrived.wait()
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
                if items:
                    self._is_sending = True
                    await self._answer(items, answers)
                    self._is_sending = False
                self._is_quiet = len(items) == 1 and not self._waiting
        finally:
            closed = DatabaseUnavailable(
                "The app was closed; what was being written may or may not be stored."
            )
            _fail([*answers, *(answer for *_, answer in self._waiting)], closed)

    async def _answer(self, items: list[Item], answers: list[asyncio.Future[Answer]]) -> None:
        try:
            results = await self._send(items)
        except Exception as error:
            # After a lost connection the batch may have committed, so it is never sent again.
            if len(items) == 1 or isinstance(error, DatabaseUnavailable):
                _fail(answers, error)
                return
            half = len(items) // 2
            await self._answer(items[:half], answers[:half])
            await self._answer(items[half:], answers[half:])
            return
        for answer, result in zip(answers, results, strict=True):
            if not answer.done():
                answer.set_result(result)


def _fail(answers: list[asyncio.Future[Answer]], error: Exception) -> None:
    for answer in answers:
        if not answer.done():
            answer.set_exception(error)
