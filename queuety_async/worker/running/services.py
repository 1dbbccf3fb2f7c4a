"""What running jobs ask of the database, on connections that their own transactions can't use up."""

from typing import Any, Protocol

from queuety_async.context import Context
from queuety_async.jobs.handler import Registry
from queuety_async.store.address import Pool
from queuety_async.store.database import Borrowed, Session
from queuety_async.worker.running.attempt import Attempt
from queuety_async.worker.running.fan_outs import LocalFanOuts
from queuety_async.worker.waiting.waits import Waits
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.storage.planner import Definitions


class BodyKeeper(Protocol):
    """What other parts ask of `worker.durable.bodies`, which itself uses them."""

    async def handle(self, attempt: Attempt, context: Context) -> None: ...
    async def call_ended(self, attempt: Attempt) -> None: ...
    def moved(self, run_id: int, move: Move) -> None: ...


class Services:
    bodies: BodyKeeper

    def __init__(self, registry: Registry, session: Session, pool: Pool, lease_seconds: float) -> None:
        self.registry = registry
        self.session = session
        self.definitions = session.part(Definitions)
        self.lease_seconds = lease_seconds
        self.fan_outs = LocalFanOuts(session)
        self.waits = Waits(self.fetch)
        self._pool = pool

    def borrow(self) -> Borrowed:
        return Borrowed(self.session.address, self._pool)

    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        async with self.borrow() as connection:
            return await connection.fetch(sql, *args)
