"""One process's permits: those that wait, those that are held, and those whose end is not stored yet."""

import asyncio
import math
from typing import Any

import msgspec

from queuety_async.jobs.options import PERMIT_HANDLER
from queuety_async.permits.messages import NewPermits, PermitEnding, PermitReply, PermitRequest, PermitVerdict
from queuety_async.permits.ticket import Ticket
from queuety_async.store.database import Session
from queuety_async.store.listener import POLL
from queuety_async.values import codec
from queuety_async.worker.alarm import Alarm
from queuety_async.worker.claiming.claim_planner import ClaimPlanner
from queuety_async.worker.claiming.messages import WorkerRoom
from queuety_async.worker.claiming.sharing import Sharing
from queuety_async.worker.lease import Lease
from queuety_async.worker.registration import Registration
from queuety_async.worker.running.attempt import HeldJobs
from queuety_async.worker.settling.settler import ADVANCE_OLDEST_CLAIM_EVERY
from queuety_async.writes.batch import ChargeEnding, ChargeReply

MOST_AT_ONCE = 1000
CHECK_SERVER_EVERY = 5.0
"""Even an idle holder asks, since a failover can bring back permits that it has ended."""

_read_charge = msgspec.json.Decoder(ChargeReply).decode


class _Endings:
    """Permits that have ended, which are stored together."""

    def __init__(self) -> None:
        self.permits: list[tuple[Ticket, PermitEnding]] = []
        self.stored = asyncio.Event()


class PermitLine:
    """The one part of a permit holder's round trips."""

    activity = "Claiming permits"
    reply_column = "permits"

    def __init__(
        self, session: Session, queue: str, registration: Registration, lease: Lease, alarm: Alarm
    ) -> None:
        self.held: set[Ticket] = set()
        self._session = session
        self._registration = registration
        self._lease = lease
        self._alarm = alarm
        self._sharing = Sharing(session)
        self.planner = ClaimPlanner([queue], self._sharing, alarm)
        self._queue = queue
        self._new: list[Ticket] = []
        self._waiting: dict[int, Ticket] = {}
        self._abandoned: list[Ticket] = []
        self._endings: list[_Endings] = []
        """The oldest goes in the next request. Only the newest takes more, and not once it has been sent."""
        self._untried: list[Ticket] = []
        """Those in the database that no whole claim has seen yet."""
        self._next_write: asyncio.Future[None] | None = None
        self._sent_write: asyncio.Future[None] | None = None
        self._sent_new: list[Ticket] = []
        self._sent_endings: _Endings | None = None
        self._starts_afresh = False
        self._server: int | None = None
        self._reap_at = self._check_server_at = 0.0
        self._ended_since_advance = 0

    async def wait_until_stored(self) -> None:
        """Until the end of each permit that has ended is stored."""
        if self._next_write is not None:
            await asyncio.wait([self._next_write])
        while unstored := [each for each in (*self._endings, self._sent_endings) if each is not None]:
            await unstored[0].stored.wait()

    def add(self, ticket: Ticket) -> None:
        self._new.append(ticket)
        self._alarm.ring()

    def abandon(self, ticket: Ticket) -> None:
        """Its caller has given up. Whatever it has been given meanwhile goes back."""
        ticket.forget_block()
        ticket.answer.cancel()
        self._abandoned.append(ticket)
        self._expect_write()

    def end(self, ticket: Ticket, units: list[int] | None, charge: ChargeEnding | None) -> asyncio.Event:
        """Returns what is set once the end is stored."""
        assert ticket.id is not None
        self.held.discard(ticket)
        ticket.forget_block()
        self._ended_since_advance += 1
        if not self._endings or len(self._endings[-1].permits) >= MOST_AT_ONCE:
            self._endings.append(_Endings())
        self._endings[-1].permits.append((ticket, PermitEnding(ticket.id, ticket.admitted_at, units, charge)))
        self._expect_write()
        return self._endings[-1].stored

    def held_permits(self) -> HeldJobs:
        """The admitted permits that this process knows of, and whose end is not stored."""
        ended = (ticket for endings in self._endings for ticket, _ in endings.permits)
        tickets = [*self.held, *self._abandoned, *ended]
        admitted = [
            (each.id, each.claim) for each in tickets if each.id is not None and each.claim is not None
        ]
        return HeldJobs([id for id, _ in admitted], [claim for _, claim in admitted])

    def start_afresh(self) -> None:
        """After a lost connection, permits may have been admitted unseen, so all that wait are asked anew."""
        self._starts_afresh = self._registration.reconnected_at is not None
        self._server = None
        self._new[:0], self._waiting = self._waiting.values(), {}

    def fail_new(self, error: Exception) -> None:
        """The database is down. A permit that has been waiting goes on waiting, as a job would."""
        for ticket in self._new:
            if ticket.id is None:
                ticket.fail(error)
        self._stop_expecting_writes()

    def close(self, error: Exception) -> None:
        for ticket in (*self._new, *self._sent_new, *self._waiting.values()):
            ticket.fail(error)
        for endings in filter(None, (*self._endings, self._sent_endings)):
            endings.stored.set()
        self._stop_expecting_writes()

    def due_at(self, now: float) -> float:
        if self._new or self._endings or self._abandoned or self._starts_afresh:
            return 0.0
        claim_at = self.planner.due_at if self._waiting and self._lease.holds(now) else math.inf
        return min(claim_at, self._check_server_at)

    async def prepare(self, now: float) -> PermitRequest | None:
        self._end_abandoned()
        oldest_claim = self._oldest_claim_if_due()
        self._sent_endings = self._endings.pop(0) if self._endings else None
        if not self._endings:
            self._sent_write, self._next_write = self._next_write, None
        self._sent_new = [ticket for ticket in self._new[:MOST_AT_ONCE] if not ticket.answer.done()]
        del self._new[:MOST_AT_ONCE]
        ended = self._sent_endings.permits if self._sent_endings else []
        waiting = len(self._waiting) + len(self._sent_new)
        if not (ended or waiting or self._starts_afresh or now >= self._check_server_at):
            self._write_tried()
            return None
        room = WorkerRoom(min(waiting, MOST_AT_ONCE), None, None, None, False, False)
        claims = waiting and self._lease.holds(now)
        if claims and any(ticket.claim is None for each in self._endings for ticket, _ in each.permits):
            # A permit that was given up while it waited is still in the database, and a claim would admit it.
            claims = False
            self.planner.hurry()
        reaps = bool(self._waiting) and now >= self._reap_at
        if reaps:
            self._reap_at = now + POLL * 0.9
        asked = [ticket.request for ticket in self._sent_new]
        reconnected_at = self._registration.reconnected_at
        return PermitRequest(
            queue=self._queue,
            server=self._server,
            endings=codec.dump([ending for _, ending in ended]) if ended else None,
            new_permits=NewPermits.of(asked, self._queue) if asked else None,
            oldest_claim=oldest_claim,
            starts_afresh=self._starts_afresh,
            groups_to_lock=self._groups_to_lock(ended),
            seconds_since_reconnection=None if reconnected_at is None else now - reconnected_at,
            reaps_dead_workers=reaps,
            to_claim=self.planner.request(room, [PERMIT_HANDLER], now) if claims else None,
        )

    def receive(self, reply: Any, now: float) -> None:
        answer = PermitReply(*reply)
        self._server, self._check_server_at = answer.server, now + CHECK_SERVER_EVERY
        new, self._sent_new, self._starts_afresh = self._sent_new, [], False
        self._write_tried()
        self._endings_stored(answer.deferred_charges or [])
        for ticket, id in zip(new, answer.new_ids or (), strict=True):
            ticket.id, self._waiting[id] = id, ticket
        for id in answer.overlapping_ids or ():
            if (on_overlap := self._waiting[id].on_overlap) is not None:
                on_overlap()
        claim = self.planner.receive(answer.claimed, answer.claimed_permits or [], now)
        units_keys = {job.id: job.units_key for job in claim.jobs} if claim else {}
        for verdict in (PermitVerdict(*row) for row in answer.verdicts or ()):
            ticket = self._waiting.pop(verdict.id)
            charge = None if verdict.charge is None else _read_charge(verdict.charge)
            if claim is not None and (charge is None or charge.verdict == "stored"):
                ticket.claim, ticket.admitted_at = claim.token, answer.admitted_at
                ticket.units_key, ticket.charge_id = units_keys[verdict.id], charge.id if charge else None
                self.held.add(ticket)
            else:
                self._sharing.free(units_keys.get(verdict.id), with_refund=True)
                self.planner.hurry()
            if not ticket.answer.done():
                ticket.answer.set_result(charge)
        self._untried += new
        if claim is not None and not claim.has_more:
            self._tell_those_left_waiting()
        if not self._lease.holds(now):
            self.lose_held()

    def undo(self, own_error: Exception | None) -> None:
        self.planner.undo()
        self._write_tried()
        if self._sent_endings is not None:
            self._endings.insert(0, self._sent_endings)
        new, self._sent_new, self._sent_endings = self._sent_new, [], None
        self._new[:0] = new
        if own_error is not None:
            for ticket in new:
                ticket.fail(own_error)

    def lose_held(self) -> None:
        """The lease has ended, so others may be given what these permits hold."""
        for ticket in self.held:
            if ticket.on_lease_lost is not None:
                ticket.on_lease_lost()

    def _end_abandoned(self) -> None:
        abandoned, self._abandoned = self._abandoned, []
        for ticket in abandoned:
            if ticket.claim is not None:
                charge = (
                    None if ticket.charge_id is None else ChargeEnding(ticket.charge_id, is_withdrawn=True)
                )
                self.end(ticket, [0] * len(ticket.request.units), charge)
            elif ticket.id is not None and self._waiting.pop(ticket.id, None) is not None:
                self.end(ticket, None, None)

    def _oldest_claim_if_due(self) -> int | None:
        """As for a worker: the sums of budgets then skip the index entries of permits that have ended."""
        if self._ended_since_advance < ADVANCE_OLDEST_CLAIM_EVERY:
            return None
        self._ended_since_advance = 0
        return min(self.held_permits().claims, default=None)

    def _groups_to_lock(self, ended: list[tuple[Ticket, PermitEnding]]) -> list[str] | None:
        corrected = [ticket for ticket, ending in ended if ending.units is not None]
        if not corrected:
            return None
        tickets = (*corrected, *self._sent_new, *self._waiting.values())
        return list({group for ticket in tickets for group in ticket.request.groups})

    def _endings_stored(self, deferred_charges: list[int]) -> None:
        endings, self._sent_endings = self._sent_endings, None
        if endings is None:
            return
        for ticket, ending in endings.permits:
            self._sharing.free(ticket.units_key, with_refund=ending.units is not None)
        # A charge whose meter somebody holds is settled with a later request. Its permit has ended already.
        endings.permits = [
            (ticket, ending)
            for ticket, ending in endings.permits
            if ending.charge is not None and ending.charge.id in deferred_charges
        ]
        if endings.permits:
            self._endings.append(endings)
        else:
            endings.stored.set()

    def _tell_those_left_waiting(self) -> None:
        untried, self._untried = self._untried, []
        for ticket in untried:
            if ticket.id is not None and ticket.id in self._waiting and ticket.on_waiting is not None:
                ticket.on_waiting(ticket.id)

    def _expect_write(self) -> None:
        """Leaving a permit doesn't wait for the commit, but the process's next queries do."""
        self._next_write = self._next_write or self._session.expect_write()
        self._alarm.ring()

    def _write_tried(self) -> None:
        write, self._sent_write = self._sent_write, None
        if write is not None:
            write.set_result(None)

    def _stop_expecting_writes(self) -> None:
        self._write_tried()
        self._sent_write, self._next_write = self._next_write, None
        self._write_tried()
