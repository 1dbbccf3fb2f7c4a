"""`queuety work --metrics`. It runs on threads, so it works in a pool's parent and while a job blocks."""

import asyncio
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress

from queuety_async.app import Queuety
from queuety_async.cli.mistakes import Mistake
from queuety_async.errors import DatabaseUnavailable, SchemaMismatch
from queuety_async.integrations.extras import extra
from queuety_async.integrations.prometheus import READ_TIMEOUT, Metrics
from queuety_async.values.text import brief

with extra("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, Metric, start_http_server

log = logging.getLogger("queuety")


class Scrape:
    """Collects the app's metrics, and the program's own from the default registry."""

    def __init__(self, app: Queuety, reader: Queuety) -> None:
        self._reader = reader
        self._registry = CollectorRegistry()
        self._metrics = Metrics(reader, self._registry)
        self._turn = threading.Lock()
        app.middleware(self._metrics.time_attempt)

    def collect(self) -> list[Metric]:
        with self._turn:
            asyncio.run(self._refresh())
        # The program may have a Metrics of its own, for its web server.
        theirs = (family for family in REGISTRY.collect() if not family.name.startswith("queuety_"))
        return [*self._registry.collect(), *theirs]

    async def _refresh(self) -> None:
        async with AsyncExitStack() as exits:
            with suppress(DatabaseUnavailable, SchemaMismatch, TimeoutError):  # it then reads as down
                await asyncio.wait_for(exits.enter_async_context(self._reader), READ_TIMEOUT)
            await self._metrics.refresh()


@contextmanager
def serving_metrics(address: str, app: Queuety, reader: Queuety) -> Iterator[None]:
    """Time the handlers of `app`, and read the database through `reader`, which each scrape opens."""
    found = re.fullmatch(r"(?:\[?(.*?)\]?:)?([0-9]{1,5})", address.strip())
    if not found or int(found[2]) > 65535:
        raise Mistake(
            f"--metrics takes a port or an address, such as 9100 or 0.0.0.0:9100, not {brief(address)}."
        )
    host, registry = found[1] or "127.0.0.1", CollectorRegistry()
    registry.register(Scrape(app, reader))
    try:
        server, _ = start_http_server(int(found[2]), host, registry)
    except (OSError, UnicodeError) as error:
        raise Mistake(f"The metrics can't be served at {brief(address)}: {error}.") from error
    log.info("Serving metrics on %s, port %d.", host, server.server_port)
    with server:
        try:
            yield
        finally:
            server.shutdown()
