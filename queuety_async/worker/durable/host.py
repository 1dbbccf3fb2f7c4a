"""What the bodies on one worker share: the database's time, their loads, and the way to commit a report."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

from queuety_async.durable.driver import Driver
from queuety_async.durable.engine.report import BodyReport
from queuety_async.durable.requests import ChildRequest, RunWait
from queuety_async.durable.storage import BodyRequest, LoadedBody, load_bodies
from queuety_async.errors import DatabaseUnavailable, InvalidTransition, NotFound
from queuety_async.store.batcher import Batcher
from queuety_async.store.connections import DedicatedConnection
from queuety_async.store.database import Session
from queuety_async.store.listener import POLL
from queuety_async.worker.durable.recorder import Recorder
from queuety_async.worker.running.services import Services
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Run
from queuety_async.workflows.handle import WorkflowHandle
from queuety_async.workflows.storage.dispatch import Bundle, store_definitions

STORE_DEFINITIONS_EVERY = 60.0

Commit = Callable[[Run, BodyReport], asyncio.Future[Move | None]]
"""Has the worker's next exchange move the run. The answer is `None` if there was no move to make."""


class Host:
    def __init__(
        self,
        services: Services,
        commit: Commit,
        exchange: DedicatedConnection,
        is_draining: Callable[[], bool],
    ) -> None:
        self.services = services
        self.commit = commit
        self.recorder = Recorder(services.session.dedicated, exchange)
        self.is_draining = is_draining
        self.loop = asyncio.get_running_loop()
        self._offset = 0.0
        self._stored_until: WeakKeyDictionary[Bundle, float] = WeakKeyDictionary()

    def now(self) -> float:
        """The database's time, in seconds since 1970."""
        return time.monotonic() + self._offset

    def saw_time(self, database_time: float, received_at: float) -> None:
        """A reading is always a little old, so the highest is the best, unless the clock was set back."""
        offset = database_time - received_at
        if not self._offset - 1 < offset < self._offset:
            self._offset = offset

    async def load(self, request: BodyRequest) -> LoadedBody | None:
        """It outlasts an outage. The job that asks is stopped if that costs the worker its lease."""
        while True:
            with suppress(DatabaseUnavailable):
                asked_at = self.now()
                loaded = await self.services.session.part(_loader).submit(request)
                if loaded is None:
                    return None
                # Any other time may come from a step of the clock, which only an exchange can tell.
                if asked_at - 1 < loaded.news.now < self.now() + 1:
                    self.saw_time(loaded.news.now, time.monotonic())
                    return loaded
            await asyncio.sleep(POLL / 4)

    async def prepare_children(self, driver: Driver, report: BodyReport) -> None:
        """Store the definitions of the report's children. After a retry, go on with those that exist."""
        if not report.calls or not report.has_children:
            return
        earlier, bundles = driver.body.record.children, set()
        for place, (call, request) in enumerate(report.calls):
            if isinstance(request, ChildRequest):
                bundles.add(request.bundle)
                if call in earlier and await self._can_go_on(earlier[call]):
                    report.calls[place] = (call, RunWait(earlier[call], is_child=True))
        now = self.now()
        if unstored := [bundle for bundle in bundles if self._stored_until.get(bundle, 0) < now]:
            await store_definitions(self.services.session, unstored)
            for bundle in unstored:
                self._stored_until[bundle] = now + STORE_DEFINITIONS_EVERY
                self.services.definitions.add(bundle.definitions)

    async def _can_go_on(self, child_id: int) -> bool:
        child = WorkflowHandle(self.services.registry, child_id)
        try:
            with suppress(InvalidTransition):
                await child.retry()
            return (await child.status()).status not in ("failed", "cancelled", "compensating")
        except NotFound:
            return False


def _loader(session: Session) -> Batcher[BodyRequest, LoadedBody | None]:
    return Batcher(session, lambda requests: load_bodies(session.dedicated, requests))
