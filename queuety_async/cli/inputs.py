"""The arguments that several commands share, and how what is typed there is read."""

import json
import os
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from queuety_async.cli.display.output import agrees
from queuety_async.cli.mistakes import Mistake
from queuety_async.store.paging import LARGEST_PAGE
from queuety_async.values.codec import LARGEST_VALUE
from queuety_async.values.text import brief
from queuety_async.values.units import parse_duration

LARGEST_ID = 2**63 - 1


def id_option(flag: str, about: str) -> Any:
    return typer.Option(flag, metavar="ID", min=1, max=LARGEST_ID, help=about)


Id = Annotated[int, typer.Argument(metavar="ID")]
Payload = Annotated[
    str | None,
    typer.Argument(
        metavar="[JSON]", help="The payload: JSON, @FILE, or - for standard input.", show_default=False
    ),
]
Key = Annotated[
    str | None, typer.Option("--idempotency-key", metavar="KEY", help="A repeat with it counts once.")
]
Before = Annotated[int | None, id_option("--before", "Only those with a lower id, as for the next page.")]
Limit = Annotated[
    int, typer.Option("--limit", "-n", metavar="N", min=1, max=LARGEST_PAGE, help="The most to show.")
]
Named = Annotated[str | None, typer.Option("--name", metavar="NAME", help="Only those with this name.")]
OlderThan = Annotated[
    str, typer.Option(metavar="TIME", help="Only those that ended this long ago, such as 7d.")
]
Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="NAME=VALUE", help="Only those with it.")]
OfAccount = Annotated[
    str | None, typer.Option("--account", metavar="NAME", help="Only those of this account.")
]
Search = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Only those with this in a name, in either case.")
]
OptionalId = Annotated[int | None, typer.Argument(metavar="[ID]", show_default=False)]
All = Annotated[bool, typer.Option("--all", help="All that match the filters, in place of one.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")]


def read_payload(given: str | None) -> Any:
    if given is None:
        return None
    if given in ("-", "@-"):
        source, data = "Standard input", sys.stdin.buffer.read(LARGEST_VALUE + 1)
    elif given.startswith("@"):
        source = f"The file {given[1:]!r}"
        try:
            with Path(given[1:]).expanduser().open("rb") as file:
                data = file.read(LARGEST_VALUE + 1)
        except OSError as error:
            raise Mistake(f"{source} can't be read: {error.strerror}.") from error
    else:
        source, data = "The payload", os.fsencode(given)
    if len(data) > LARGEST_VALUE:
        raise Mistake(f"{source} has more than the limit of 64 MiB of JSON.")
    try:
        return json.loads(data, object_pairs_hook=_object)
    except RecursionError:
        raise Mistake(f"{source} is nested too deeply.") from None
    except UnicodeDecodeError as error:
        raise Mistake(f"{source} is not UTF-8, at byte {error.start}. Save it as UTF-8.") from error
    except ValueError as error:
        hint = f" To read that file, write @{given}." if os.path.isfile(given) else ""
        raise Mistake(f"{source} is not valid JSON: {error}.{hint}") from error


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(members)
    if len(found) < len(members):
        [(key, _)] = Counter(key for key, _ in members).most_common(1)
        raise Mistake(f"The payload has the key {brief(key)} twice. Give it once.")
    return found


def read_tags(given: list[str] | None) -> dict[str, str]:
    tags: dict[str, str] = {}
    for tag in given or ():
        name, sign, value = tag.partition("=")
        if not sign:
            raise Mistake(f"--tag must be NAME=VALUE, not {brief(tag)}.")
        if tags.setdefault(name, value) != value:
            raise Mistake(f"--tag gives {brief(name)} two values, and a run has only one.")
    return tags


def check_one_or_all(id: int | None, is_all: bool, filters: Mapping[str, object]) -> None:
    if (id is None) != is_all or (id is not None and any(filters.values())):
        raise Mistake("Give either an id, or --all with any of the filters of the list command.")


async def confirm(verb: str, what: str, filters: Mapping[str, object], ending: str = "") -> None:
    """Ask before acting on all that match."""
    conditions = [
        f"{name} {str(value) if isinstance(value, str) else value!r}"
        for name, value in filters.items()
        if value
    ]
    what = f"all {what}" + (f" with {' and '.join(conditions)}" if conditions else "") + ending
    if not sys.stdin.isatty():
        raise Mistake(f"This would {verb} {what}. Add --yes to go ahead.")
    if not await agrees(f"{verb.capitalize()} {what}?", default=False):
        raise typer.Abort


async def confirm_deletion(noun: str, older_than: str, yes: bool, filters: Mapping[str, object]) -> float:
    """Ask before a bulk delete, and return `older_than` in seconds."""
    age = parse_duration(older_than, "--older-than", allow_zero=True)
    ending = f" that ended more than {older_than.strip()} ago" if age else ""
    if not yes:
        what = f"{filters['status'] or 'completed'} {noun}s"
        await confirm("delete", what, {**filters, "status": None}, ending)
    return age
