"""Pass a streamed reply on to its reader, and keep its permit until the reader is done."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import NamedTuple

import anyio
import httpx2

from queuety_async.integrations.llm.replies import Reply

# The reader gets the events decompressed, and written anew.
HEADERS_OF_THE_RAW_BODY = ("content-encoding", "content-length")
WAIT_FOR_READER = 5.0
"""Seconds that a permit outlasts the provider's last event. An SDK's stream that is dropped is part of a
cycle, so an idle process might never collect it, and its units would stay taken."""


def is_event_stream(response: httpx2.Response) -> bool:
    kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    return response.is_success and kind == "text/event-stream"


class OpenResponse(NamedTuple):
    response: httpx2.Response
    close_charge: Callable[[], None]
    """Call it once the provider has sent everything. Its reader may make other calls before it reads on."""


class Relay:
    """Holds the permit in a task of its own, since any task may read a body, close it, or just drop it."""

    def __init__(self, exchange: AbstractAsyncContextManager[OpenResponse], reply: Reply) -> None:
        self._loop = asyncio.get_running_loop()
        self._opened: asyncio.Future[httpx2.Response] = self._loop.create_future()
        self._events: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._is_whole = False
        self._reading = anyio.CancelScope()
        self._task = asyncio.create_task(self._run(exchange, reply))
        self._task.add_done_callback(self._on_end)

    async def response(self) -> httpx2.Response:
        try:
            await asyncio.wait([self._opened, self._task], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            self._task.cancel()
            await self.close()
            raise
        if not self._opened.done():
            return self._task.result()
        raw = self._opened.result()
        headers = [each for each in raw.headers.multi_items() if each[0] not in HEADERS_OF_THE_RAW_BODY]
        body = _Body(self)
        weakref.finalize(body, self._drop)
        return httpx2.Response(
            raw.status_code, headers=headers, stream=body, request=raw.request, extensions=raw.extensions
        )

    async def _run(
        self, exchange: AbstractAsyncContextManager[OpenResponse], reply: Reply
    ) -> httpx2.Response:
        async with exchange as (response, close_charge):
            if is_event_stream(response):
                self._opened.set_result(response)
                with self._reading:
                    async for event in httpx2.EventSource(response, max_event_size=None):
                        if reply.read_event(event.data):
                            self._events.put_nowait(_written(event))
                    close_charge()
                    self._is_whole = True
                    self._events.put_nowait(None)
                    await anyio.sleep(WAIT_FOR_READER)
        return response

    def _on_end(self, task: asyncio.Task[httpx2.Response]) -> None:
        self._events.put_nowait(None)
        if not task.cancelled():
            task.exception()  # A reader that has left needn't hear that the rest of the stream broke.

    async def events(self) -> AsyncIterator[bytes]:
        while (event := await self._events.get()) is not None:
            yield event
        if not self._is_whole:
            raise self._broken()

    def _broken(self) -> BaseException:
        error = None if self._task.cancelled() else self._task.exception()
        return error or httpx2.ReadError("The stream was closed, or its permit was lost.")

    async def close(self) -> None:
        self._reading.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self._task])

    def _drop(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._reading.cancel)


class _Body(httpx2.AsyncByteStream):
    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._relay.events()

    async def aclose(self) -> None:
        await self._relay.close()


def _written(event: httpx2.ServerSentEvent) -> bytes:
    lines = [f"data: {line}" for line in event.data.split("\n")]
    if event.id:
        lines.insert(0, f"id: {event.id}")
    if event.event != "message":
        lines.insert(0, f"event: {event.event}")
    return "\n".join([*lines, "\n"]).encode()
