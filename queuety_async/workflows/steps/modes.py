"""When enough of many branches or runs have ended."""

from typing import Literal, TypeAlias

from queuety_async.errors import InvalidDefinition
from queuety_async.workflows.engine.run import Tally

Mode: TypeAlias = Literal["all", "first_success", "quorum", "settled"]


def needed(mode: Mode, quorum: int | None, total: int) -> int:
    """How many must succeed; for `settled`, how many must end."""
    if mode == "quorum":
        return quorum or 1
    return 1 if mode == "first_success" else total


def check_can_be_met(step: str, mode: Mode, quorum: int | None, most: int | None) -> None:
    if most is not None and (count := needed(mode, quorum, most)) > most:
        raise InvalidDefinition(
            f"The step {step!r} needs {count} to succeed, but can have at most {most}. "
            "Lower its quorum, or give it more."
        )


def is_met(mode: Mode, quorum: int | None, tally: Tally) -> bool:
    return tally.succeeded + (tally.failed if mode == "settled" else 0) >= needed(mode, quorum, tally.total)


def is_hopeless(mode: Mode, quorum: int | None, tally: Tally) -> bool:
    return mode != "settled" and tally.total - tally.failed < needed(mode, quorum, tally.total)


def shortfall(mode: Mode, quorum: int | None, tally: Tally) -> str:
    return f"needs {needed(mode, quorum, tally.total)} of {tally.total} to succeed, and {tally.failed} failed"
