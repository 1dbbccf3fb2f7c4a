"""What running jobs ask of the database, on connections that their own transactions can't use up."""

import asyncio
from typing import Any

from queuety_async.jobs.handler import Registry
from queuety_async.store.address import Pool
from queuety_async.store.batcher import Batcher
from queuety_async.store.database import Borrowed, Session
from queuety_async.workflows.branch_state import SharedState
from queuety_async.workflows.engine.run import Needs, Run
from queuety_async.workflows.steps import ForEach
from queuety_async.workflows.storage.planner import Definitions, MoveRequest, plan

EMIT = "SELECT queuety.emit_chunks($1, $2, $3)"


class FanOut:
    """A run with branches on this worker: its state, and its latest known revision."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.branches = 0
        self.run: Run | None = None
        self.text: str | None = None
        self.state: SharedState | None = None
        self.trace: str | None = None
        self.loading = asyncio.Lock()


class Services:
    def __init__(self, registry: Registry, session: Session, pool: Pool, lease_seconds: float) -> None:
        self.registry = registry
        self.session = session
        self.definitions = session.part(Definitions)
        self.lease_seconds = lease_seconds
        self.fan_outs: dict[int, FanOut] = {}
        self._pool = pool

    def borrow(self) -> Borrowed:
        return Borrowed(self.session.address, self._pool)

    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        async with self.borrow() as link:
            return await link.fetch(sql, *args)

    async def emit(self, job_id: int, claim: int, data: str) -> bool:
        return await self.session.part(_emitter).submit((job_id, claim, data), len(data))

    def join_fan_out(self, run_id: int, epoch: int) -> FanOut:
        fan_out = self.fan_outs.get(run_id)
        if fan_out is None or fan_out.epoch != epoch:
            fan_out = self.fan_outs[run_id] = FanOut(epoch)
        fan_out.branches += 1
        return fan_out

    def leave_fan_out(self, run_id: int, fan_out: FanOut) -> None:
        fan_out.branches -= 1
        if not fan_out.branches and self.fan_outs.get(run_id) is fan_out:
            del self.fan_outs[run_id]

    async def load_fan_out(self, run_id: int, fan_out: FanOut) -> bool:
        """False if the run has left the step that the branches belong to."""
        async with fan_out.loading:
            if fan_out.state is None:
                errand = await self.session.part(_loader).submit(
                    MoveRequest(run_id, [], needs=Needs(state=True))
                )
                move = errand.decided()
                if move.progress.epoch != fan_out.epoch:
                    return False
                run, step = move.run, move.step
                assert run.state is not None
                fan_out.text, fan_out.trace = run.state, run.facts.trace
                fan_out.run = Run(run.id, run.revision, run.definition, run.progress, run.state, run.trees)
                fan_out.state = SharedState(run.state, step.items_key if isinstance(step, ForEach) else None)
        return True


def _emitter(session: Session) -> Batcher[tuple[int, int, str], bool]:
    async def send(chunks: list[tuple[int, int, str]]) -> list[bool]:
        [(refused,)] = await session.dedicated.fetch(EMIT, *map(list, zip(*chunks, strict=True)))
        return [job_id not in refused for job_id, _, _ in chunks]

    return Batcher(session, send)


def _loader(session: Session) -> Batcher[MoveRequest, MoveRequest]:
    async def send(errands: list[MoveRequest]) -> list[MoveRequest]:
        await plan(session.dedicated, session.part(Definitions), {}, errands)
        return errands

    return Batcher(session, send)
