"""Check what the workflow builder's methods are given."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, get_args

import msgspec

from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.options import WorkOptions, one_of, refuse_unknown
from queuety_async.values.text import brief, checked_name
from queuety_async.values.units import Duration, whole
from queuety_async.workflows.engine.definition import Definition
from queuety_async.workflows.engine.state import END
from queuety_async.workflows.engine.step import Step
from queuety_async.workflows.steps.modes import Mode


class Naming(TypedDict, total=False):
    """What every step takes: its name, and state keys to drop once it completes."""

    name: str
    forget: Sequence[str]


class StepOptions(Naming, WorkOptions, total=False):
    """What a step that runs a handler takes. These win over the handler's own options."""


class WaitOptions(Naming, total=False):
    match_payload: Mapping[str, Any]
    correlation_key: str
    timeout: Duration
    on_timeout: str


def step_name(given: object, stem: str, definition: Definition) -> str:
    """The name that was given, or else `stem`, numbered if a step has it already."""
    taken = {END, *(step.name for step in definition.steps)}
    if given is None:
        candidates = (stem[:255] if n == 1 else f"{stem[:240]}_{n}" for n in range(1, len(taken) + 2))
        return next(candidate for candidate in candidates if candidate not in taken)
    if (name := checked_name(given, "a step's name")) in taken:
        raise InvalidDefinition(
            f"{definition.name!r} already has a step named {name!r}. Choose another name=."
        )
    return name


def but_defaults(kind: type[Step], fields: dict[str, Any]) -> dict[str, Any]:
    """msgspec omits only a value that *is* its default, and the hash must not depend on an identity."""
    return {name: value for name, value in fields.items() if value != _defaults(kind)[name]}


@functools.cache
def _defaults(kind: type[Step]) -> dict[str, Any]:
    return {field.name: field.default for field in msgspec.structs.fields(kind)}


def only(options: Mapping[str, Any], allowed: type = Naming) -> Mapping[str, Any]:
    refuse_unknown(options, "This step", allowed)
    return options


def checked_key(key: object, what: str) -> str:
    if (name := checked_name(key, what)).startswith("_"):
        raise InvalidDefinition(f"{what} can't be {name!r}: keys that start with '_' are reserved.")
    return name


def optional_key(key: object, what: str = "result_key") -> str | None:
    return None if key is None else checked_key(key, what)


def forgotten(keys: object) -> tuple[str, ...]:
    """Sorted, so that a set of them gives every process the same hash."""
    given = keys if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    return tuple(sorted({checked_key(key, "a key to forget") for key in given}))


def checked_runs(runs: object) -> str | tuple[int, ...]:
    if isinstance(runs, str):
        return checked_key(runs, "the key of the runs")
    if not isinstance(runs, Iterable):
        raise InvalidDefinition(
            f"wait_for_workflows takes a key of the state or a list of ids, not {runs!r}."
        )
    return tuple(dict.fromkeys(whole(id, "a run's id") for id in runs))


def checked_mode(mode: Mode, quorum: int | None, step: str) -> dict[str, Any]:
    mode = one_of(mode, f"the mode of {step!r}", get_args(Mode))
    if (mode == "quorum") != (quorum is not None):
        raise InvalidDefinition(f"The step {step!r} must have both mode='quorum' and quorum=, or neither.")
    return {"mode": mode, "quorum": None if quorum is None else whole(quorum, f"the quorum of {step!r}")}


def checked_signals(signals: object) -> list[str]:
    given = signals if isinstance(signals, list | tuple) else ()
    names = [checked_name(signal, "a signal's name") for signal in given]
    if not names or len(set(names)) < len(names):
        raise InvalidDefinition(f"wait_for_signals takes a list of different names, not {brief(signals)}.")
    return names
