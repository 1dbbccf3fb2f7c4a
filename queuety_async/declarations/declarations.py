"""Store what an app declares, without undoing what the live workers of another version declare."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from queuety_async.declarations.decide import Tightest, Value, decide
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.database import Session

ByKind: TypeAlias = dict[str, dict[str, Value]]

# Decisions are made one at a time.
LOCK_DECLARATIONS = "SELECT pg_advisory_xact_lock(hashtext('queuety.declarations'), 0)"
DECLARE_FOR_WORKER = """
INSERT INTO queuety.worker_declarations VALUES ($1, true, encode(sha256(convert_to($2, 'UTF8')), 'hex'), $2)
ON CONFLICT (worker_id) DO UPDATE SET digest = excluded.digest, declared = excluded.declared
"""
READ_LIVE = "SELECT queuety.count_declaring_workers($1)"
READ = "SELECT kind, name, last_opened, stored FROM queuety.declarations"
WRITE = """
INSERT INTO queuety.declarations
SELECT * FROM json_populate_recordset(NULL::queuety.declarations, $1::text::json)
ON CONFLICT (kind, name) DO UPDATE SET last_opened = excluded.last_opened, stored = excluded.stored
"""


@dataclass(frozen=True)
class Kind:
    """One sort of thing that apps declare by name."""

    name: str
    """It is stored, so it must never change."""
    write: Callable[[Session, SchemaConnection, dict[str, Value]], Awaitable[None]]
    """Puts values in force. It must be cheap to write what is there already."""
    tightest: Tightest | None = None


class DeclarationRow(msgspec.Struct, frozen=True):
    """A row of `queuety.declarations`."""

    kind: str
    name: str
    last_opened: str
    stored: str


class Declarations:
    """All that one app declares. It only ever grows."""

    def __init__(self, kinds: list[Kind]) -> None:
        """Kinds are written in the order given. Put last those whose writing holds workers up."""
        self._kinds = kinds
        self._declared: list[tuple[Kind, str, Callable[[], object]]] = []

    def __len__(self) -> int:
        return len(self._declared)

    def add(self, kind: Kind, name: str, value: Callable[[], object]) -> None:
        """The value is asked for only when it is needed, since a handler's types may not exist yet."""
        self._declared.append((kind, name, value))

    async def publish(self, session: Session) -> None:
        """Offer what this session has not offered yet, as the last app to open."""
        progress = session.part(_Progress)
        if progress.published == len(self):
            return
        async with progress.lock:
            if opening := self._values(start=progress.published):
                count = len(self)
                async with session.borrow() as connection, connection.transaction():
                    await connection.fetch(LOCK_DECLARATIONS)
                    await self._decide(session, connection, opening)
                progress.published = count

    async def decide_again(self, session: Session, connection: SchemaConnection, worker_id: int) -> None:
        """Record all that a worker's app declares, and store what follows from the live workers."""
        declared = _dump(self._values())
        async with connection.transaction():
            await connection.fetch(LOCK_DECLARATIONS)
            await connection.fetch(DECLARE_FOR_WORKER, worker_id, declared)
            await self._decide(session, connection, opening={})

    def _values(self, start: int = 0) -> ByKind:
        values: ByKind = {}
        for kind, name, value in self._declared[start:]:
            # By way of JSON, so that it compares equal to the same value when that is read back.
            values.setdefault(kind.name, {})[name] = msgspec.json.decode(_dump(value()))
        return values

    async def _decide(self, session: Session, connection: SchemaConnection, opening: ByKind) -> None:
        live = [msgspec.json.decode(text) for (text,) in await connection.fetch(READ_LIVE, bool(opening))]
        records: dict[str, dict[str, DeclarationRow]] = {}
        for row in await connection.fetch(READ):
            records.setdefault(row["kind"], {})[row["name"]] = DeclarationRow(**row)
        changed: list[DeclarationRow] = []
        writes: list[tuple[Kind, dict[str, Value]]] = []
        # A kind that only a newer release knows is left to that release's workers.
        for kind in self._kinds:
            old, opened = records.get(kind.name, {}), opening.get(kind.name, {})
            new = _decide_kind(kind, old, opened, [each.get(kind.name, {}) for each in live])
            changed += [record for name, record in new.items() if record != old.get(name)]
            # Opening also brings back what an operator has removed. Otherwise only a change is written.
            values = {
                name: _load(record.stored)
                for name, record in new.items()
                if name in opened or name not in old or record.stored != old[name].stored
            }
            writes.append((kind, values))
        if changed:
            await connection.fetch(WRITE, _dump(changed))
        for kind, values in writes:
            if values:
                await kind.write(session, connection, values)


def _decide_kind(
    kind: Kind, old: dict[str, DeclarationRow], opened: dict[str, Value], live: list[dict[str, Value]]
) -> dict[str, DeclarationRow]:
    # After a restore, a live worker may declare a name of which there is no record.
    last_opened = {name: value for declared in live for name, value in declared.items()}
    last_opened |= {name: _load(record.last_opened) for name, record in old.items()} | opened
    new = {}
    for name, value in last_opened.items():
        stored = _load(old[name].stored) if name in old else None
        holds = decide((each[name] for each in live if name in each), value, stored, kind.tightest)
        new[name] = DeclarationRow(kind.name, name, _dump(value), _dump(holds))
    return new


def _dump(value: object) -> str:
    return msgspec.json.encode(value, order="deterministic").decode()


def _load(text: str) -> Value:
    return msgspec.json.decode(text)


class _Progress:
    """How many of the app's declarations a session has published."""

    def __init__(self, _: Session) -> None:
        self.published = 0
        self.lock = asyncio.Lock()
