"""Store the chunks that one attempt emits, in order, without making it wait for each."""

import asyncio
from typing import NamedTuple

from queuety_async.errors import DatabaseUnavailable
from queuety_async.writes.batch import Batch, BatchReply, Emission
from queuety_async.writes.writer import Write, Writer

MOST_UNSTORED_CHUNKS = 2000
MOST_UNSTORED_BYTES = 1024 * 1024
NUMBERS_OF_A_STEP = 2**32


class StepOfJob(NamedTuple):
    """The steps of a durable function share one claim. Each numbers its chunks in a range of its own."""

    place: int
    name: str
    attempt: int


class Emitter(Write):
    """The writer has it exactly while some chunks are not stored, so no chunk can overtake another."""

    def __init__(self, writer: Writer, job_id: int, claim: int, step: StepOfJob | None = None) -> None:
        self._writer = writer
        self._job_id = job_id
        self._claim = claim
        self._unstored: list[str] = []
        self._unstored_bytes = 0
        self._step = step
        self._stored = 0 if step is None else step.place * NUMBERS_OF_A_STEP
        self._sent = 0
        self._position = 0
        self._is_resent = False
        self._error: Exception | None = None
        self._progressed = asyncio.Event()
        self.is_refused = False
        """The claim is gone, so nothing more will be stored."""

    async def emit(self, data: str) -> None:
        """Raises the error that kept an earlier chunk from being stored, since a stream has no gaps."""
        self._raise_if_failed()
        if self.is_refused:
            return
        self._unstored.append(data)
        self._unstored_bytes += len(data)
        if len(self._unstored) == 1:
            self._writer.submit(self)
        if len(self._unstored) > MOST_UNSTORED_CHUNKS or self._unstored_bytes > MOST_UNSTORED_BYTES:
            await self.flush()
        else:
            # A handler that awaits nothing else would otherwise never let its chunks be sent.
            await asyncio.sleep(0)

    async def flush(self) -> None:
        """Wait until what was emitted so far is stored or refused, through an outage too."""
        emitted = self._stored + len(self._unstored)
        while self._unstored and self._stored < emitted:
            await self._progressed.wait()
        self._raise_if_failed()

    def add_to(self, batch: Batch) -> int:
        self._position, self._sent = len(batch.emissions), len(self._unstored)
        emission = Emission(self._job_id, self._claim, self._stored, self._unstored.copy(), self._is_resent)
        if self._step is not None:
            emission.step_name, emission.attempt = self._step.name, self._step.attempt
        batch.emissions.append(emission)
        return self._unstored_bytes

    def succeed(self, reply: BatchReply) -> None:
        self.is_refused = not reply.emitted[self._position]
        self._is_resent = False
        self._stored += self._sent
        self._forget(len(self._unstored) if self.is_refused else self._sent)
        if self._unstored:
            self._writer.submit(self)

    def keep_after(self, error: Exception) -> bool:
        self._is_resent = True
        return isinstance(error, DatabaseUnavailable)

    def fail(self, error: Exception) -> None:
        self._error = error
        self._forget(len(self._unstored))

    def _forget(self, count: int) -> None:
        del self._unstored[:count]
        self._unstored_bytes = sum(map(len, self._unstored))
        self._progressed.set()
        self._progressed.clear()

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error
