"""Build the parts of a running worker, and connect them to each other."""

from queuety_async.memory.headroom import Headroom
from queuety_async.schedules.schedule import Schedules
from queuety_async.store.connections import DedicatedConnection
from queuety_async.values.retention import Retention
from queuety_async.worker.alarm import Alarm
from queuety_async.worker.claiming.claim_planner import ClaimPlanner
from queuety_async.worker.claiming.claimer import Claimer
from queuety_async.worker.claiming.sharing import Sharing
from queuety_async.worker.declarer import Declarer
from queuety_async.worker.durable.bodies import Bodies
from queuety_async.worker.durable.host import Host
from queuety_async.worker.exchange import Exchange
from queuety_async.worker.health import Health
from queuety_async.worker.known_handlers import KnownHandlers
from queuety_async.worker.lease import Lease
from queuety_async.worker.maintenance.housekeeping import Housekeeping
from queuety_async.worker.maintenance.maintainer import Maintainer
from queuety_async.worker.maintenance.status import StatusReporter
from queuety_async.worker.registration import Registration
from queuety_async.worker.running.attempt import HeldJobs
from queuety_async.worker.running.runner import Runner
from queuety_async.worker.running.services import Services
from queuety_async.worker.settings import WorkerSettings
from queuety_async.worker.settling.settler import Settler
from queuety_async.worker.watchdog import Watchdog


class Parts:
    def __init__(
        self, services: Services, schedules: Schedules, settings: WorkerSettings, retention: Retention
    ) -> None:
        session = services.session
        self.connection = connection = DedicatedConnection(session.address)
        self.alarm = alarm = Alarm()
        self.health = health = Health()
        headroom = Headroom(
            settings.concurrency,
            settings.max_memory_mb and settings.max_memory_mb << 20,
            settings.memory_headroom_mb << 20,
            settings.system_memory_headroom_mb << 20 if settings.system_memory_awareness else None,
        )
        handlers = KnownHandlers(services.registry, headroom)
        sharing = Sharing(session)
        self.settler = settler = Settler(services, connection, alarm, self._held_jobs, sharing.freed)
        self.runner = runner = Runner(services, headroom, settler.add)
        self.lease = lease = Lease(session, settings.lease, health, runner.last_deadline)
        self.registration = registration = Registration(
            connection, lease, settings, self._held_jobs, lambda: runner.stop("release")
        )
        self.status = status = StatusReporter(headroom, handlers)
        host = Host(services, settler.add_report, connection, lambda: status.is_draining)
        self.bodies = services.bodies = Bodies(host, settings.concurrency)
        self.planner = planner = ClaimPlanner(settings.queues, sharing, alarm)
        self.waits = waits = services.waits
        self.claimer = claimer = Claimer(settings, status, lease, headroom, runner, settler, planner, waits)
        waits.on_lend = claimer.note_lent_slot
        declarer = Declarer(services, registration)
        self.housekeeping = Housekeeping(
            services, schedules, declarer, retention, health, lambda: maintainer.hurry()
        )
        self.maintainer = maintainer = Maintainer(
            registration,
            status,
            runner,
            settler,
            self.housekeeping,
            alarm,
            health,
            self._held_jobs,
            self.bodies,
            planner.pacing,
        )
        self.exchange = Exchange(
            connection,
            registration,
            handlers,
            declarer,
            settler,
            maintainer,
            claimer,
            alarm,
            health,
            settings.lease,
        )
        self.watchdog = Watchdog(
            runner, lease, headroom, health, self.bodies, planner.hurry, self._lease_changed
        )

    def hear(self, hint: str | None) -> None:
        """Act on a hint of `queuety.notify_workers`. With `None`, hints may have been missed."""
        if hint is None:
            self.planner.hear_of_jobs(0)
            self.maintainer.hurry()
            return
        kind, detail, sender = hint.split()
        if kind == "t":
            self.maintainer.hurry(float(detail))
        elif int(sender) == self.registration.worker_id:
            if kind == "j":
                self.planner.hear_of_own_jobs(int(detail))
                if self.waits.lenders:
                    self.claimer.note_lent_slot()
        elif kind == "j":
            self.planner.hear_of_jobs(int(detail))
        else:
            self.planner.hear_of_freed_units(detail.split(","))

    def _held_jobs(self) -> HeldJobs:
        held = [*self.runner.held_jobs(), *self.settler.held_jobs()]
        return HeldJobs([job_id for job_id, _ in held], [claim for _, claim in held])

    def _lease_changed(self, holds: bool) -> None:
        if not holds:
            # The exchange may be waiting for an answer that will never come.
            self.connection.cut()
        self.maintainer.hurry()
