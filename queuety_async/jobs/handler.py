"""User code that a worker can run, and the registry of it."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from queuety_async.context import Context
from queuety_async.declarations.declarations import Declarations, Kind
from queuety_async.declarations.limits import declare_limit
from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.options import DEFAULTS, Options, WorkOptions, checked_options
from queuety_async.jobs.signature import Signature
from queuety_async.jobs.versions import publish_versions
from queuety_async.limits.scopes import LimitChange, Rate, rate_change
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.database import Database, Session
from queuety_async.values import codec
from queuety_async.values.text import checked_name
from queuety_async.values.units import whole

Middleware: TypeAlias = Callable[[Context, Callable[[], Awaitable[object]]], Awaitable[object]]

PUBLISH = """
INSERT INTO queuety.handlers AS h
SELECT * FROM jsonb_populate_recordset(NULL::queuety.handlers, $1::text::jsonb) ORDER BY name
ON CONFLICT (name) DO UPDATE SET options = excluded.options, is_templated = excluded.is_templated,
    defaults = excluded.defaults, is_step = excluded.is_step
WHERE h IS DISTINCT FROM excluded
"""

MOST_NOTED_NAMES = 10_000


async def _write_handlers(_: Session, connection: SchemaConnection, rows: dict[str, Any]) -> None:
    await connection.fetch(PUBLISH, codec.dump(list(rows.values())))


HANDLER = Kind("handler", _write_handlers)


class HandlerOptions(WorkOptions, total=False):
    name: str
    in_process: bool
    memory_mb: int
    rate_limit: Rate


class Handler:
    is_step = False
    loads_arguments = False
    """Whether its arguments take I/O, and so come from `job_arguments`."""

    def __init__(self, registry: "Registry", function: Callable[..., Any], given: HandlerOptions) -> None:
        if not callable(function):
            raise InvalidDefinition(
                f"A handler must be a function, not {function!r}. Pass options by keyword."
            )
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        options: dict[str, Any] = dict(given)
        self.name = checked_name(options.pop("name", getattr(function, "__name__", None)), "a handler's name")
        owner = f"the handler {self.name!r}"
        self.in_process = options.pop("in_process", False)
        memory_mb = options.pop("memory_mb", None)
        self.memory_bytes = (
            None if memory_mb is None else whole(memory_mb, f"memory_mb of {owner}", maximum=2**24) << 20
        )
        self.rate_limit: LimitChange = rate_change("handler", self.name, options.pop("rate_limit", None))
        self.declared: Options = checked_options(options, owner, takes=HandlerOptions)
        self.check_rate_units(self.declared.rate_units)
        self.declared.check_limit_has_group(f"The handler {self.name!r}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidDefinition(
                f"The handler {self.name!r} is a generator. Stream with current().emit() instead."
            )
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
            type(function).__call__
        )
        if self.in_process is not False:
            self._check_in_process()
        self.signature = Signature(function, self.name)
        self.registry = registry
        self.buried_hook: Handler | None = None

    def _check_in_process(self) -> None:
        if self.in_process is not True:
            raise InvalidDefinition(f"in_process of the handler {self.name!r} must be True or False.")
        needs = f"The handler {self.name!r} has in_process=True, so it must be"
        if self.is_async:
            raise InvalidDefinition(f"{needs} a plain def.")
        if not inspect.isfunction(self.function) or "<" in self.function.__qualname__:
            raise InvalidDefinition(f"{needs} defined at the top of a module, where a child can import it.")

    def check_rate_units(self, rate_units: object) -> None:
        if rate_units is not None and self.rate_limit["declared_rates"]:
            raise InvalidDefinition(
                f"The rate_limit of {self.name!r} counts starts, so it can't be combined with rate_units. "
                "To count units, give a group a rate and name it in uses."
            )

    async def job_arguments(self, payload: str) -> dict[str, Any]:
        return self.signature.decode_arguments(payload)

    def row(self) -> dict[str, Any]:
        """Its row of `queuety.handlers`, for those who dispatch by name."""
        return {
            "name": self.name,
            "options": self.declared.over(DEFAULTS),
            "is_templated": self.declared.is_templated,
            "defaults": self.signature.encode_defaults(self.declared.defaults_needed),
            "is_step": self.is_step,
        }

    def __repr__(self) -> str:
        return f"<{'step' if self.is_step else 'job'} {self.name!r}>"


class Registry:
    """An app's database, and all the user code that it knows."""

    def __init__(self, db: Database, declarations: Declarations) -> None:
        self.db = db
        self.declarations = declarations
        self._published: tuple[Session, int] | None = None
        self.handlers: dict[str, Handler] = {}
        self.guards: dict[str, Callable[[str, str, str], bool]] = {}
        """Each takes the state, the event's name and its payload, the two values as JSON."""
        self.step_names: dict[str, set[str]] = {}
        """By a workflow's name, the steps of every definition of it that this process has built."""
        self.middleware: list[Middleware] = []
        self.replays_as_it_goes = False
        """Whether each body of a durable function runs twice, to find one that is not repeatable."""
        self.tracer: Callable[[], str | None] | None = None
        """Gives the text that work dispatched now will find in `current().trace`."""

    def note_step(self, workflow: str, step: str) -> None:
        """An app may make up names without end, so only the first ones are kept."""
        if workflow in self.step_names or len(self.step_names) < MOST_NOTED_NAMES:
            steps = self.step_names.setdefault(workflow, set())
            if len(steps) < MOST_NOTED_NAMES:
                steps.add(step)

    def add(self, handler: Handler) -> None:
        if handler.name in self.handlers:
            raise InvalidDefinition(f"Two handlers are named {handler.name!r}. Give one of them name=.")
        self.handlers[handler.name] = handler
        self.declarations.add(HANDLER, handler.name, handler.row)
        if handler.rate_limit["declared_rates"]:
            declare_limit(self.declarations, handler.rate_limit)

    async def publish(self, session: Session) -> None:
        """Store the handlers, and all else that the app declares, that this session has not stored yet."""
        await self.declarations.publish(session)
        await self.publish_new_versions(session)

    async def publish_new_versions(self, session: Session) -> None:
        """Each dispatch calls this, since a handler can be added to an app that is open."""
        if self._published != (session, len(self.handlers)):
            await self.publish_versions(session)

    async def publish_versions(self, session: Session) -> None:
        signatures = {name: handler.signature for name, handler in self.handlers.items()}
        await publish_versions(session, signatures)
        self._published = (session, len(signatures))
