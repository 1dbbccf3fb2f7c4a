"""The versions of each handler that apps have published.

During a deploy, a payload may fit one version and not another. So a payload that doesn't fit the code at hand
is given up only if it fits no other version either.
"""

import shlex
from collections.abc import Mapping
from typing import Any

import msgspec

from queuety_async.errors import InvalidPayload, NeedsOtherCode, RetryLater
from queuety_async.jobs.interface import Interface
from queuety_async.jobs.signature import Signature
from queuety_async.store.batcher import Batcher
from queuety_async.store.database import Session
from queuety_async.values import codec
from queuety_async.values.shapes import is_within

PUBLISH = "SELECT queuety.publish_handler_versions($1::text::jsonb)"
FORGET_UNUSED = "SELECT queuety.forget_unused_versions()"
HAS_WORKER = "SELECT queuety.has_worker_with_version($1, $2)"
READ = """
SELECT name, interface::text FROM queuety.handler_versions WHERE name = ANY ($1::text[])
ORDER BY published_at, digest
"""

_read_interface = msgspec.json.Decoder(Interface).decode


class NeedsOtherVersion(NeedsOtherCode):
    """A payload fits only another version of its handler, so every worker with this version must leave it."""


def needs_other_version(name: str, cause: str) -> NeedsOtherVersion:
    return NeedsOtherVersion(
        f"{cause.rstrip('.')}. Start a worker with the version of {name!r} that takes this. "
        f"If that version is gone for good, run `queuety handler forget-versions {shlex.quote(name)}`."
    )


async def publish_versions(session: Session, signatures: Mapping[str, Signature]) -> None:
    """Store these handlers' versions, or note that they are still in use."""
    rows = [
        {"name": name, "digest": signature.interface.digest, "interface": signature.interface}
        for name, signature in signatures.items()
    ]
    if rows:
        await session.dedicated.fetch(PUBLISH, codec.dump(rows))


async def forget_unused_versions(session: Session) -> None:
    await session.fetch(FORGET_UNUSED)


async def refuse_if_no_version_fits(session: Session, name: str, payload: str) -> None:
    """For a handler whose code is not in this process. One that 0.1.0 published has no version to go by."""
    arguments = codec.decode(payload)
    faults = [version.find_fault(arguments) for version in await session.part(_reader).submit(name)]
    if faults and all(faults):
        raise InvalidPayload(f"The payload doesn't fit the handler {name!r}: {faults[0]}.")


async def refuse_unless_it_may_fit(session: Session, name: str, own: Signature, payload: str) -> None:
    """For a handler of which this process has one version."""
    try:
        own.decode_arguments(payload)
    except InvalidPayload:
        if not await may_fit_other_version(session, name, own, payload):
            raise


async def may_fit_other_version(session: Session, name: str, own: Signature, payload: str) -> bool:
    """For a job's payload that doesn't fit `own`."""
    try:
        arguments: Any = codec.decode(payload)
    except (msgspec.DecodeError, RecursionError):
        return False
    if not isinstance(arguments, dict):
        return False
    misfits = own.find_misfits(arguments)
    return any(
        version.find_fault(arguments) is None
        and not any(_has_same_type(version, own.interface, parameter) for parameter in misfits)
        for version in await session.part(_reader).submit(name)
        if version != own.interface
    )


async def leave_if_another_reads_more(session: Session, name: str, own: Signature, payload: str) -> None:
    """For a payload that fits `own`. A field inside an argument is dropped only if no version needs it."""
    arguments = codec.decode(payload)
    if not (dropped := own.interface.dropped_fields(arguments)):
        return
    for version in await session.part(_reader).submit(name):
        # Only one that drops less counts, or two versions could each leave a job to the other.
        if version.find_fault(arguments) is not None or _outside(version.dropped_fields(arguments), dropped):
            continue
        if needed := _needed(version, arguments, dropped):
            raise _lacks_field(name, needed)


async def leave_step_if_another_reads_more(
    session: Session, job_id: int, name: str, own: Signature, arguments: Mapping[str, Any], kept: set[str]
) -> None:
    """For a step. `kept` has the paths that lose nothing by being left unread.

    An earlier version counts only while a worker has it, as when a deploy returns to it. Runs outlive
    versions, so removing a field would otherwise stop them all.
    """
    if not (dropped := own.interface.dropped_fields(arguments) - kept):
        return
    is_later = True
    for version in reversed(await session.part(_reader).submit(name)):
        if version == own.interface:
            is_later = False
        elif arguments.keys() <= version.parameters.keys():
            if not (needed := _needed(version, arguments, dropped)):
                continue
            if is_later:
                raise _lacks_field(name, needed)
            if (await session.fetch(HAS_WORKER, job_id, version.digest))[0][0]:
                raise RetryLater(1)  # A decline would last after that worker has gone.


def _needed(version: Interface, arguments: Mapping[str, Any], paths: set[str]) -> set[str]:
    """Those of these fields that the version reads, and that don't hold their default.

    A version writes a new field into every value, so all its work would wait if a default counted.
    """
    read = _outside(paths, version.dropped_fields(arguments))
    return read and read - version.fields_at_default(arguments)


def _lacks_field(name: str, paths: set[str]) -> NeedsOtherVersion:
    return needs_other_version(name, f"The worker's code has no field {min(paths)!r}")


def _outside(paths: set[str], others: set[str]) -> set[str]:
    return {path for path in paths if not any(is_within(path, other) for other in others)}


async def has_other_version(session: Session, name: str, own: Signature) -> bool:
    """For a step, whose state and item don't fit `own`."""
    return any(version != own.interface for version in await session.part(_reader).submit(name))


def _has_same_type(one: Interface, other: Interface, parameter: str) -> bool:
    return (
        parameter in one.parameters and one.parameters[parameter].digest == other.parameters[parameter].digest
    )


def _reader(session: Session) -> Batcher[str, list[Interface]]:
    async def read(names: list[str]) -> list[list[Interface]]:
        versions: dict[str, list[Interface]] = {name: [] for name in names}
        for name, interface in await session.dedicated.fetch(READ, list(versions)):
            versions[name].append(_read_interface(interface))
        return [versions[name] for name in names]

    return Batcher(session, read)
