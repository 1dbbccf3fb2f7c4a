"""Get a run once for all the branches of its fan-out that a worker runs."""

import asyncio
from collections.abc import Iterable

from queuety_async.store.batcher import Batcher
from queuety_async.store.database import Session
from queuety_async.workflows.branch_state import SharedState
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Needs, Run, read_progress
from queuety_async.workflows.storage.planner import Definitions, MoveRequest, plan

KEEP_FOR = 0.02
"""After its last branch here has been settled, since that same exchange often claims the next ones."""


class LocalFanOut:
    """What the branches of one run that are on this worker share."""

    run: Run | None = None
    """The latest revision that this worker knows of, from which it decides the run's next move."""
    text: str | None = None
    state: SharedState | None = None
    trace: str | None = None
    account: str | None = None
    tags: dict[str, str] | None = None
    loading: asyncio.Future[MoveRequest] | None = None

    def __init__(self, run_id: int, epoch: int) -> None:
        self.run_id = run_id
        self.epoch = epoch
        self.branches = 0

    def take(self, run: Run, trace: str | None, account: str | None, tags: dict[str, str] | None) -> None:
        """A run is of no use without its state, or once it has left the step that the branches belong to."""
        if self.state is None and run.state is not None and read_progress(run.progress).epoch == self.epoch:
            self.run = Run(run.id, run.revision, run.definition, run.progress, run.state, run.trees)
            self.text, self.state = run.state, SharedState(run.state)
            self.trace, self.account, self.tags = trace, account, tags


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

    def leave(self, fan_outs: Iterable[LocalFanOut]) -> None:
        """One of them for each branch that has been settled."""
        unused = []
        for fan_out in fan_outs:
            fan_out.branches -= 1
            if not fan_out.branches and self.by_run.get(fan_out.run_id) is fan_out:
                unused.append(fan_out.run_id)
        if unused:
            asyncio.get_running_loop().call_later(KEEP_FOR, self._drop_unused, unused)

    def moved(self, run_id: int, move: Move) -> None:
        """This worker has committed a move of that run."""
        if (fan_out := self.by_run.get(run_id)) is None:
            return
        if move.progress.epoch == fan_out.epoch and move.progress.jobs:
            fan_out.run = move.snapshot()
        else:
            del self.by_run[run_id]

    async def load(self, fan_out: LocalFanOut) -> bool:
        """For branches whose claim did not bring their run. False if the run has left their step."""
        if fan_out.loading is None or fan_out.loading.done():
            request = MoveRequest(fan_out.run_id, [], needs=Needs(state=True))
            fan_out.loading = self._session.part(_loader).submit(request)
        run = (await asyncio.shield(fan_out.loading)).decided().run
        fan_out.loading = None
        fan_out.take(run, run.facts.trace, run.facts.account, run.facts.tags)
        return fan_out.state is not None

    def _drop_unused(self, run_ids: list[int]) -> None:
        for run_id in run_ids:
            if (fan_out := self.by_run.get(run_id)) is not None and not fan_out.branches:
                del self.by_run[run_id]


def _loader(session: Session) -> Batcher[MoveRequest, MoveRequest]:
    async def send(requests: list[MoveRequest]) -> list[MoveRequest]:
        await plan(session.dedicated, session.part(Definitions), {}, requests)
        return requests

    return Batcher(session, send)
