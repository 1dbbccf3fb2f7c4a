"""Join event streams into one, and end them all when the server is told to stop."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

stopping = asyncio.Event()


def notice_stop_signals() -> None:
    """Uvicorn waits for open responses before it stops, and a stream would keep it waiting for days."""
    if threading.current_thread() is not threading.main_thread():  # as under FastAPI's TestClient
        return
    loop = asyncio.get_running_loop()
    uvicorns_handlers = {}

    def on_signal(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(stopping.set)
        if callable(handler := uvicorns_handlers[number]):
            handler(number, frame)

    for number in (signal.SIGINT, signal.SIGTERM):
        uvicorns_handlers[int(number)] = signal.signal(number, on_signal)


async def joined(*streams: AsyncIterator[T]) -> AsyncIterator[T]:
    """The items of all the streams as they come, until the streams end or the server stops."""
    stop = asyncio.ensure_future(stopping.wait())
    reading = {asyncio.ensure_future(anext(stream, None)): stream for stream in streams}
    try:
        while reading and not stop.done():
            await asyncio.wait([stop, *reading], return_when=asyncio.FIRST_COMPLETED)
            for read in [each for each in reading if each.done()]:
                stream = reading.pop(read)
                if (item := read.result()) is not None:
                    yield item
                    reading[asyncio.ensure_future(anext(stream, None))] = stream
    finally:
        for task in (stop, *reading):
            task.cancel()
