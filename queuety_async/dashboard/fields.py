"""Read what people type into the dashboard's forms."""

import re

from queuety_async.errors import InvalidPayload
from queuety_async.values.text import brief
from queuety_async.values.units import whole

NUMBER = re.compile(r"#?([0-9]{1,19}|[0-9]{1,3}([, _][0-9]{3}){1,6})")
LARGEST = 2**63 - 2


def optional_number(text: str | None, what: str) -> int | None:
    """`1200`, `1,200` or `#1200`; `None` for a blank."""
    if not (text := (text or "").strip()):
        return None
    if not NUMBER.fullmatch(text):
        raise InvalidPayload(f"{what} must be a whole number, not {brief(text)}.")
    return whole(int(re.sub(r"\D", "", text)), what, minimum=0, maximum=LARGEST)


def required_number(text: str, what: str) -> int:
    if (number := optional_number(text, what)) is None:
        raise InvalidPayload(f"{what} is missing.")
    return number
