"""`queuety spend`."""

import re
from datetime import datetime, timedelta
from typing import Annotated
from zoneinfo import ZoneInfo

import typer

from queuety_async.app import Queuety
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, table
from queuety_async.cli.inputs import read_tags
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.typers import commands
from queuety_async.monitoring import Monitor
from queuety_async.spend.totals import sum_ledger
from queuety_async.values.text import brief
from queuety_async.values.time_zones import checked_zone
from queuety_async.values.units import parse_duration

cli = commands()

MOMENT = "a date such as 2027-01-31, a month such as 2027-01, or a time ago such as 7d"
Since = Annotated[str | None, typer.Option(metavar="WHEN", help=f"From this moment on: {MOMENT}.")]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="Up to this moment, and without it.")]


@connected(cli, "spend")
async def spend(
    app: Queuety,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT", help="account (the default), day, month, run, label:NAME or tag:NAME. Repeatable."
        ),
    ] = None,
    account: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this account, or a pattern such as 'tenant:*'.")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only work with this tag. Repeatable.")
    ] = None,
    since: Since = None,
    until: Until = None,
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="That of dates, days and months.")] = "UTC",
) -> Report:
    """Sum the ledger."""
    zone, now = checked_zone(timezone, "--timezone"), await Monitor(app).now()
    groupings = list(
        dict.fromkeys(_grouping(each) for given in by or ["account"] for each in given.split(","))
    )
    totals = await sum_ledger(
        app.db,
        groupings,
        account=account,
        tags=read_tags(tag),
        since=read_moment(since, "--since", zone, now),
        until=read_moment(until, "--until", zone, now),
        zone=zone,
    )
    rows = [
        (*(value or "-" for value in each.by.values()), each.spent, each.unsettled, each.charges)
        for each in totals
    ]
    headers = (
        *(each if ":" in each else each.capitalize() for each in groupings),
        "Spent",
        "Unsettled",
        "Charges",
    )
    in_all = [f"In all: {sum(each.spent for each in totals)}"] if len(totals) > 1 else []
    return Report(totals, table(headers, rows, "No charges."), *in_all)


def _grouping(text: str) -> str:
    kind, colon, name = text.strip().partition(":")
    return kind.lower() + colon + name


def read_moment(text: str | None, option: str, zone: str, now: datetime) -> datetime | None:
    if text is None:
        return None
    text = text.strip()
    if not re.match(r"[0-9]{4}([-/.][0-9]+[-/.]|-|$)", text):
        return now - timedelta(seconds=parse_duration(text, option, allow_zero=True))
    try:
        moment = datetime.fromisoformat(f"{text}-01" if len(text) == len("2027-01") else text)
    except ValueError:
        raise Mistake(f"{option} must be {MOMENT}, not {brief(text)}.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(zone))
