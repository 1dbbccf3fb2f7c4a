"""The ledger as CSV that a spreadsheet opens without changing it."""

import csv
import io
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import UTC

from queuety_async.monitoring.ledger import LedgerFilter, LedgerRow
from queuety_async.values import codec

HEADINGS = (
    "id",
    "at",
    "account",
    "amount",
    "is_settled",
    "labels",
    "tags",
    "job_id",
    "workflow_id",
    "root_id",
)
# Without this mark, Excel reads the file in the system's own encoding.
BYTE_ORDER_MARK = "\ufeff"
# A spreadsheet takes these for a formula, a number, a truth value or a date.
NOT_PLAIN_TEXT = re.compile(
    r"[\W\d]|(true|false)\s*$|(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.I
)


async def ledger_csv(charges: LedgerFilter) -> AsyncIterator[str]:
    """The file, a piece at a time, with the newest charge first."""
    start = BYTE_ORDER_MARK + _lines([HEADINGS])
    async for page in charges.pages():
        yield start + _lines(map(_cells, page))
        start = ""


def _cells(charge: LedgerRow) -> Sequence[object]:
    return (
        _id(charge.id),
        charge.at.astimezone(UTC).isoformat(),
        _text(charge.account or ""),
        charge.amount,
        "yes" if charge.is_settled else "no",
        codec.dump(charge.labels) if charge.labels else "",
        codec.dump(charge.tags) if charge.tags else "",
        *map(_id, (charge.job_id, charge.workflow_id, charge.root_id)),
    )


def _id(id: int | None) -> str:
    """A spreadsheet would round a number of sixteen digits."""
    return "" if id is None else f"#{id}"


def _text(text: str) -> str:
    return f"'{text}" if NOT_PLAIN_TEXT.match(text) else text


def _lines(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue()
