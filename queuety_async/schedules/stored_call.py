"""The form in which a schedule that was set at run time keeps its call."""

from functools import lru_cache
from typing import Any, TypeAlias

import msgspec

from queuety_async.jobs.dispatch import JobCall, inheriting
from queuety_async.jobs.options import Spec
from queuety_async.spend.owner import NOBODY, Owner
from queuety_async.values import codec
from queuety_async.workflows.engine.definition import read_definition
from queuety_async.workflows.storage.dispatch import Bundle, RunCall, with_origin

Call: TypeAlias = JobCall[Any] | RunCall

CALL_FORMAT = 1
"""Raise it here and in `queuety.can_fire` when a call gains a field that an older worker must not ignore."""
# These are stored in other ways, or belong to one dispatch only.
NOT_OPTIONS_OF_A_RUN = {"bundle", "payload", "key", "connection", "parent", "trace", "decode", "digest"}


class StoredJob(msgspec.Struct, tag="job"):
    spec: Spec


class StoredRun(msgspec.Struct, tag="run"):
    definition: str
    child_definitions: tuple[str, ...]
    """They are kept here whole, since retention deletes a definition that no run uses."""
    options: dict[str, Any]


def target_of(call: Call) -> str:
    return call.spec.handler if isinstance(call, JobCall) else call.bundle.definition.name


def columns_of(call: Call, owner: Owner | None) -> dict[str, Any]:
    """All of it but the payload. It takes its owner's account and tags, but outlives any run that sets it."""
    owner = msgspec.structs.replace(owner or NOBODY, parent=None)
    stored: StoredJob | StoredRun
    if isinstance(call, JobCall):
        spec = inheriting(call.spec, owner, trace=None)
        stored, account, tags = StoredJob(spec), spec.account, spec.tags and codec.decode(spec.tags)
    else:
        call = with_origin(call, owner, trace=None)
        stored, account, tags = _stored_run(call), call.account, call.tags
    return {"call": codec.dump(stored), "call_format": CALL_FORMAT, "account": account, "tags": tags}


def _stored_run(call: RunCall) -> StoredRun:
    own = call.bundle.definition
    children = tuple(each.document for each in call.bundle.definitions.values() if each.hash != own.hash)
    fields = msgspec.structs.asdict(call)
    options = {name: value for name, value in fields.items() if name not in NOT_OPTIONS_OF_A_RUN}
    return StoredRun(own.document, children, options)


_DECODER = msgspec.json.Decoder(StoredJob | StoredRun)


def read_call(text: str, payload: str) -> Call:
    stored = _DECODER.decode(text)
    if isinstance(stored, StoredJob):
        return JobCall(stored.spec, payload, codec.decode)
    return RunCall(_bundle(stored.definition, stored.child_definitions), payload, **stored.options)


@lru_cache(maxsize=64)
def _bundle(definition: str, child_definitions: tuple[str, ...]) -> Bundle:
    return Bundle(read_definition(definition), [Bundle(read_definition(each)) for each in child_definitions])
