"""Load a run once for all the branches of its fan-out that a worker runs."""

import asyncio

from queuety_async.store.batcher import Batcher
from queuety_async.store.database import Session
from queuety_async.workflows.branch_state import SharedState
from queuety_async.workflows.engine.run import Needs, Run
from queuety_async.workflows.storage.planner import Definitions, MoveRequest, plan


class LocalFanOut:
    """What the branches of one run that are on this worker share."""

    def __init__(self, run_id: int, epoch: int) -> None:
        self.run_id = run_id
        self.epoch = epoch
        self.branches = 0
        self.run: Run | None = None
        """The latest revision that this worker knows of, from which it decides the run's next move."""
        self.text: str | None = None
        self.state: SharedState | None = None
        self.trace: str | None = None
        self.account: str | None = None
        self.tags: dict[str, str] | None = None
        self.loading = asyncio.Lock()


class LocalFanOuts:
    def __init__(self, session: Session) -> None:
        self.by_run: dict[int, LocalFanOut] = {}
        self._session = session

    def join(self, run_id: int, epoch: int) -> LocalFanOut:
        fan_out = self.by_run.get(run_id)
        if fan_out is None or fan_out.epoch != epoch:
            fan_out = self.by_run[run_id] = LocalFanOut(run_id, epoch)
        fan_out.branches += 1
        return fan_out

    def leave(self, fan_out: LocalFanOut) -> None:
        fan_out.branches -= 1
        if not fan_out.branches and self.by_run.get(fan_out.run_id) is fan_out:
            del self.by_run[fan_out.run_id]

    async def load(self, fan_out: LocalFanOut) -> bool:
        """False if the run has left the step that the branches belong to."""
        async with fan_out.loading:
            if fan_out.state is None:
                request = await self._session.part(_loader).submit(
                    MoveRequest(fan_out.run_id, [], needs=Needs(state=True))
                )
                move = request.decided()
                if move.progress.epoch != fan_out.epoch:
                    return False
                run = move.run
                assert run.state is not None
                fan_out.text, fan_out.trace = run.state, run.facts.trace
                fan_out.account, fan_out.tags = run.facts.account, run.facts.tags
                fan_out.run = Run(run.id, run.revision, run.definition, run.progress, run.state, run.trees)
                fan_out.state = SharedState(run.state)
        return True


def _loader(session: Session) -> Batcher[MoveRequest, MoveRequest]:
    async def send(requests: list[MoveRequest]) -> list[MoveRequest]:
        await plan(session.dedicated, session.part(Definitions), {}, requests)
        return requests

    return Batcher(session, send)
