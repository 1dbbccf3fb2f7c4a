"""Enter and leave the block of `app.permit`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager, nullcontext
from contextvars import copy_context
from functools import partial
from types import TracebackType

import anyio
import msgspec

from queuety_async.context import Context, running
from queuety_async.durable.replay.mistakes import USE_A_STEP, refusal
from queuety_async.errors import DatabaseUnavailable, InvalidTransition
from queuety_async.jobs.options import PRIORITIES, one_of
from queuety_async.limits.ceilings import Ceilings, Need
from queuety_async.permits.holder import holder_for
from queuety_async.permits.messages import NewPermit
from queuety_async.permits.permit import Permit, checked_amounts
from queuety_async.permits.ticket import Ticket
from queuety_async.spend.charges import Charges
from queuety_async.spend.open_charge import OpenCharge
from queuety_async.spend.owner import current_owner
from queuety_async.store.database import Database, Session
from queuety_async.values.tags import checked_labels
from queuety_async.values.units import Duration, seconds, whole
from queuety_async.worker.running.context import JobContext
from queuety_async.writes.batch import ChargeEnding, ChargeReply, ChargeRequest

log = logging.getLogger("queuety")

MOST_COMPARED = 10_000


class Terms(msgspec.Struct, frozen=True):
    """The checked arguments of `app.permit`."""

    uses: dict[str, int]
    spend: int | None
    labels: dict[str, str] | None
    timeout: float | None
    priority: int


def checked_terms(
    uses: Mapping[str, int] | None,
    spend: int | None,
    labels: Mapping[str, str] | None,
    timeout: Duration | None,
    priority: str,
) -> Terms:
    return Terms(
        {} if uses is None else checked_amounts(uses, "a permit's uses"),
        None if spend is None else whole(spend, "a permit's spend", minimum=0),
        checked_labels(labels),
        None if timeout is None else seconds(timeout, "a permit's timeout", allow_zero=True),
        PRIORITIES.index(one_of(priority, "a permit's priority", PRIORITIES)),
    )


@asynccontextmanager
async def pretend_permit(context: Context, terms: Terms) -> AsyncIterator[Permit]:
    """Under `testing.context()` there is no database. Nothing waits, and the spend is the context's."""
    charge = None if terms.spend is None else await context.charge(terms.spend, labels=terms.labels)
    permit = Permit(terms.uses)
    try:
        yield permit
    finally:
        if (spend := permit._end()[0]) is not None:
            await (charge or await context.charge(0, labels=terms.labels)).settle(spend)


class PermitBlock:
    def __init__(self, db: Database, terms: Terms, lease_seconds: float) -> None:
        self._db = db
        self._terms = terms
        self._lease_seconds = lease_seconds
        self._task: asyncio.Task[object] | None = None
        self._charge: OpenCharge | None = None
        self._while_waiting: ExitStack | None = None
        self._is_lost = False

    async def __aenter__(self) -> Permit:
        if self._task is not None:
            raise InvalidTransition("This permit has been used. Call app.permit() again for each call.")
        if (context := running.get()) is not None and context._is_body:
            raise refusal("take a permit in its body, since a replay would take it again", USE_A_STEP)
        session, terms = self._db.session, self._terms
        self._task = asyncio.current_task()
        self._job = job = context if isinstance(context, JobContext) and context.session is session else None
        self._holder = holder_for(session, self._lease_seconds if job is None else job.lease_seconds)
        self._charges = session.part(Charges) if job is None else job.charges
        owner = current_owner(self._db)
        self._account, self._tags = (None, None) if owner is None else (owner.account, owner.tags)
        with nullcontext() if job is None else job.timeout_paused():
            try:
                async with asyncio.timeout(terms.timeout) if terms.timeout else nullcontext():
                    await self._take(session)
            except TimeoutError:
                groups = ", ".join(terms.uses) or "its spend"
                raise TimeoutError(
                    f"The permit for {groups} was not admitted in {terms.timeout:g} seconds."
                ) from None
            except asyncio.CancelledError as cancellation:
                self._raise_if_only_lost(cancellation)
                raise
        if job is not None and self._ticket.id is not None:
            job.hold_permit(self._ticket.id)
        self._permit = Permit(terms.uses, self._charge)
        return self._permit

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        spend, units, labels = self._permit._end()
        ending = None
        if self._charge is not None:
            self._charge.note_ended_by_permit()
            ending = ChargeEnding(self._charge.id, spend, labels)
        stored = self._holder.line.end(self._ticket, units, ending)
        if self._job is not None and self._ticket.id is not None:
            self._job.release_permit(self._ticket.id, stored)
        if self._charge is None and spend is not None:
            # Nothing was charged ahead, but what was spent must still reach the ledger.
            with anyio.CancelScope(shield=True):
                await self._charges.record_spent(self._charge_request(spend), labels)
        self._raise_if_only_lost(error)

    async def _take(self, session: Session) -> None:
        terms = self._terms
        if any(units > 1 for units in terms.uses.values()):
            groups = tuple((group, units, units) for group, units in terms.uses.items())
            await session.part(Ceilings).check([Need("this permit", "", groups, 0, 0)])
        if terms.spend is None:
            await self._ask(None)
        else:
            self._charge = await self._charges.make(self._charge_request(terms.spend), self._ask_with_charge)

    def _charge_request(self, amount: int) -> ChargeRequest:
        if self._job is not None:
            return self._job.charge_request(amount, self._terms.labels)
        return ChargeRequest(amount, account=self._account, tags=self._tags, labels=self._terms.labels)

    async def _ask_with_charge(self, request: ChargeRequest) -> ChargeReply:
        """A charge that must wait for open ones holds no units meanwhile, and then takes a new ticket."""
        reply = await self._ask(request)
        assert reply is not None
        if self._terms.timeout == 0 and reply.verdict in ("waits", "busy"):
            raise TimeoutError
        return reply

    async def _ask(self, charge: ChargeRequest | None) -> ChargeReply | None:
        terms, job = self._terms, self._job
        request = NewPermit(
            list(terms.uses), list(terms.uses.values()), terms.priority, self._account, self._tags, charge
        )
        self._ticket = ticket = Ticket(request)
        ticket.on_lease_lost, variables = self._lose, copy_context()
        ticket.on_waiting = lambda id: variables.run(self._begin_waiting, id)
        if job is not None:
            ticket.deadline = job.deadline
            self._compare_groups_once(job, ticket)
        self._holder.ask(ticket)
        try:
            return await ticket.answer
        except BaseException:
            self._holder.line.abandon(ticket)
            raise
        finally:
            self._end_waiting()

    def _begin_waiting(self, permit_id: int) -> None:
        if self._terms.timeout == 0:
            self._ticket.fail(TimeoutError())
        elif self._job is not None:
            self._end_waiting()  # After an outage, it waits under a new id.
            self._while_waiting = ExitStack()
            self._while_waiting.enter_context(
                self._job._waiting_for(self._job.session, "permit", permit_id, self._ticket.fail)
            )

    def _end_waiting(self) -> None:
        if self._while_waiting is not None:
            self._while_waiting.close()

    def _compare_groups_once(self, job: JobContext, ticket: Ticket) -> None:
        compared = job.session.part(_compared)
        key = (job.name, *ticket.request.groups)
        if (
            ticket.request.groups
            and key not in compared
            and (job.name,) not in compared
            and len(compared) < MOST_COMPARED
        ):
            compared.add(key)
            ticket.request.compare_with_job = job.job_id
            ticket.on_overlap = partial(_warn_of_overlap, job.name, compared)

    def _lose(self) -> None:
        if not self._is_lost and self._task is not None:
            self._is_lost = self._task.cancel()

    def _raise_if_only_lost(self, error: BaseException | None) -> None:
        """Like a timeout, the loss of the lease cancels the block, and leaves it as an ordinary error."""
        task = asyncio.current_task()
        if not self._is_lost or task is not self._task or task is None:
            return
        if task.uncancel() == 0 and isinstance(error, asyncio.CancelledError):
            raise DatabaseUnavailable(
                "The lease on this permit could not be renewed, so its block was cancelled."
            ) from error


def _compared(_: Session) -> set[tuple[str, ...]]:
    """Each handler with the groups of a permit that it has taken. A handler alone has had its warning."""
    return set()


def _warn_of_overlap(handler: str, compared: set[tuple[str, ...]]) -> None:
    if (handler,) not in compared:
        compared.add((handler,))
        log.warning(
            "The handler %r takes a permit of a group that its job uses too, so it holds units of that group "
            "twice. Name the group on the job or on its permits, not on both.",
            handler,
        )
