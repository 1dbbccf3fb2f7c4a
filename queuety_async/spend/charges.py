"""Make charges, wait for room for them, and keep track of those that are open."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import msgspec

from queuety_async.errors import BudgetExceeded, InvalidTransition
from queuety_async.spend.blocked_tasks import Task, blockers
from queuety_async.spend.open_charge import OpenCharge, explained
from queuety_async.spend.waiting import WaitingCharge, WaitingRoom
from queuety_async.store.database import Session
from queuety_async.writes.batch import AwaitedResults, Batch, BatchReply, ChargeReply, ChargeRequest
from queuety_async.writes.writer import RETRY_DELAY, Note, Request, Writer

Send = Callable[[ChargeRequest], Awaitable[ChargeReply]]


def job_was_lost(job_id: int | None) -> InvalidTransition:
    return InvalidTransition(f"Job {job_id} was cancelled or taken back, so it can store nothing more.")


def run_was_deleted(run_id: int | None) -> InvalidTransition:
    return InvalidTransition(
        f"This job belongs to run {run_id}, which was deleted with its limits. Dispatch the job anew."
    )


class _Ask(Request[ChargeReply]):
    def __init__(self, writer: Writer, request: ChargeRequest) -> None:
        super().__init__()
        self._writer = writer
        self._request = request

    async def send(self) -> ChargeReply:
        self._writer.submit(self)
        try:
            return await self.answer
        except asyncio.CancelledError:
            if self.answer.done() and not self.answer.cancelled() and self.answer.exception() is None:
                self._withdraw(self.answer.result())
            raise

    def append_to(self, batch: Batch) -> tuple[int, int]:
        batch.charges.append(self._request)
        return len(batch.charges) - 1, 0

    def read(self, reply: BatchReply, position: int) -> ChargeReply:
        if self.answer.cancelled():
            self._withdraw(reply.charges[position])
        return reply.charges[position]

    def fail(self, error: Exception) -> None:
        super().fail(explained(error, self._request.amount))

    def _withdraw(self, reply: ChargeReply) -> None:
        """The caller was cancelled before it heard that the charge was stored, so it spent nothing."""
        if reply.id is not None:
            OpenCharge(self._writer, reply.id, has_meters=True).withdraw()


class _LateCharge(OpenCharge):
    """Money that was spent with no charge ahead. It is stored as a charge of 0, which is then settled.

    That passes every limit, and is sent again like any settle: a repeat can only add a row of 0.
    """

    def __init__(self, writer: Writer, request: ChargeRequest) -> None:
        super().__init__(writer, 0, has_meters=True)  # It gets its id with the first reply.
        self._request: ChargeRequest | None = msgspec.structs.replace(request, amount=0, claim=None)
        self._position = 0

    def add_to(self, batch: Batch) -> int:
        if self._request is None:
            return super().add_to(batch)
        self._position = len(batch.charges)
        batch.charges.append(self._request)
        return 0

    def succeed(self, reply: BatchReply) -> None:
        if self._request is None:
            super().succeed(reply)
        elif (made := reply.charges[self._position]).id is not None:
            assert self._unstored is not None
            self.id = self._unstored.id = made.id
            self._request = None
            self._writer.submit(self)
        elif made.verdict == "busy":
            self._writer.postpone(self)
        else:
            self.fail(_refusal(self._request, made))


class Charges:
    """The charges of tasks that may be waiting for one another: those of one attempt.

    A charge is expected to be settled by the task that made it.

    Args:
        longest_open: These tasks no longer wait for a charge of theirs that is this many seconds old.
            That ends any wait for a task that is itself blocked by the waiter, in a way that can't be seen.
        while_waiting: Gives a context manager, which is entered for as long as a charge waits.
    """

    def __init__(
        self,
        session: Session,
        longest_open: float = float("inf"),
        while_waiting: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._writer = session.part(Writer)
        self._room = session.part(WaitingRoom)
        self._longest_open = longest_open
        self._while_waiting = while_waiting
        self._made: dict[OpenCharge, Task] = {}
        """Those that are open, or whose ending is not stored yet, and some that are done with."""
        self._tidy_at = 64
        self._waiting: set[Task] = set()
        self._stalls: dict[Task, list[int]] | None = None
        self._awaiting: dict[Task, tuple[str, int]] = {}
        """The tasks that await a result, each with the kind and the id of what it awaits."""
        self._noted: dict[int, AwaitedResults] = {}
        self._will_note = False

    async def make(self, request: ChargeRequest, send: Send | None = None) -> OpenCharge:
        """Store a charge, once it fits. If the caller is cancelled first, nothing stays in the ledger.

        A permit has its own way to `send` the request, which is with its admission.
        """
        send = send or self._send
        task = asyncio.current_task()
        assert task is not None
        asked_at = self._room.wake_ups
        reply = await send(request)
        if reply.verdict in ("waits", "busy"):
            with self._while_waiting():
                reply = await self._wait(task, request, send, reply, asked_at)
        if reply.id is None:
            raise _refusal(request, reply)
        charge = OpenCharge(self._writer, reply.id, request.run_id is not None or request.account is not None)
        self._keep(charge, task)
        return charge

    async def record_spent(self, request: ChargeRequest, labels: dict[str, str] | None) -> None:
        """Store money that is spent already, even past a limit, after a cancel, or once an outage is over."""
        task = asyncio.current_task()
        assert task is not None
        charge = _LateCharge(self._writer, request)
        self._keep(charge, task)
        await charge.settle_and_wait(request.amount, labels)

    def _keep(self, charge: OpenCharge, task: Task) -> None:
        self._made[charge] = task
        if len(self._made) >= self._tidy_at:
            self._made = {
                each: maker for each, maker in self._made.items() if each.is_open or not each.is_stored
            }
            self._tidy_at = 2 * len(self._made) + 64

    @contextmanager
    def awaiting_result(self, kind: str, id: int) -> Iterator[None]:
        """A task awaits a 'job' or a 'run'. That work must not wait for the task's open charges."""
        task = asyncio.current_task()
        assert task is not None
        self._awaiting[task] = kind, id
        self._note_awaited_soon()
        try:
            yield
        finally:
            del self._awaiting[task]
            self._note_awaited_soon()

    async def close(self) -> None:
        """Close those that are open, and wait until the settles of the others are stored."""
        settled = [charge for charge in self._made if not charge.is_stored]
        for charge in self._made:
            charge.close()
        self._made.clear()
        for charge in settled:
            await charge.wait_until_stored()

    async def _send(self, request: ChargeRequest) -> ChargeReply:
        return await _Ask(self._writer, request).send()

    async def _wait(
        self, task: Task, request: ChargeRequest, send: Send, reply: ChargeReply, asked_at: int
    ) -> ChargeReply:
        place = WaitingCharge()
        self._waiting.add(task)
        try:
            while reply.verdict in ("waits", "busy"):
                if reply.meter_id is None:
                    await asyncio.sleep(RETRY_DELAY)
                else:
                    self._room.join(place, reply.meter_id, asked_at)
                    # Other tasks with a reply in this batch become waiters too, before any is judged.
                    await asyncio.sleep(0)
                    if self._stalled_by(task, reply) == request.stalls:
                        await self._room.wait(place)
                stalls = self._stalled_by(task, reply)
                self._unstall(set(request.stalls or ()).difference(stalls or ()))
                request.stalls, asked_at = stalls, self._room.wake_ups
                reply = await send(request)
            request.stalls = None  # the database has unstalled them
            return reply
        finally:
            self._unstall(set(request.stalls or ()))
            self._waiting.remove(task)
            self._room.leave(place)

    def _unstall(self, ids: set[int]) -> None:
        if ids:
            self._writer.submit(Note(lambda batch: batch.unstalled.extend(ids)))

    def _stalled_by(self, waiter: Task, reply: ChargeReply) -> list[int] | None:
        """The open charges that can't be settled while `waiter` waits."""
        if self._stalls is None:
            # Many tasks ask in one turn of the loop, and they share the answer.
            self._stalls = self._find_stalls()
            asyncio.get_running_loop().call_soon(setattr, self, "_stalls", None)
        return sorted({*self._stalls.get(waiter, ()), *(reply.awaiting or ())}) or None

    def _find_stalls(self) -> dict[Task, list[int]]:
        """Also closes the charges that nobody is going to settle."""
        held: dict[Task, list[int]] = {}
        overdue = time.monotonic() - self._longest_open
        for charge, task in self._made.items():
            if task.done() or (charge.made_at < overdue and task not in self._waiting):
                charge.close()
            elif charge.is_open:
                held.setdefault(task, []).append(charge.id)
        stalls: dict[Task, list[int]] = {}
        for task, ids in held.items():
            for waiter in blockers(task, self._waiting):
                stalls.setdefault(waiter, []).extend(ids)
        return stalls

    def _note_awaited_soon(self) -> None:
        """By then, the other tasks that begin to wait in this turn of the loop have done so."""
        if self._made and not self._will_note:
            self._will_note = True
            asyncio.get_running_loop().call_soon(self._note_awaited)

    def _note_awaited(self) -> None:
        self._will_note = False
        noted = {}
        for charge, task in self._made.items():
            if charge.is_open and (
                awaited := sorted(map(self._awaiting.__getitem__, blockers(task, self._awaiting)))
            ):
                jobs, runs = (tuple(id for kind, id in awaited if kind == each) for each in ("job", "run"))
                noted[charge.id] = AwaitedResults(charge.id, jobs, runs)
        changes = [each for id, each in noted.items() if self._noted.get(id) != each]
        changes += map(AwaitedResults, self._noted.keys() - noted.keys())
        self._noted = noted
        if changes:
            self._writer.submit(Note(lambda batch: batch.awaited.extend(changes)))


def _refusal(request: ChargeRequest, reply: ChargeReply) -> Exception:
    if reply.verdict == "superseded":
        return job_was_lost(request.job_id)
    if reply.verdict == "orphaned":
        return run_was_deleted(request.run_id)
    assert reply.budget is not None and reply.allowed is not None and reply.needed is not None
    whose = f" to the account {request.account!r}" if reply.budget == "allowance" else ""
    return BudgetExceeded(
        reply.budget, reply.allowed, reply.needed, f"for a charge of {request.amount}{whose}"
    )
