"""Read what people type into the dashboard's forms and addresses."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from queuety_async.errors import InvalidPayload
from queuety_async.values import codec
from queuety_async.values.text import LONGEST_NAME, UNSTORABLE, brief

Choice = TypeVar("Choice", bound=str)

NUMBER = re.compile(r"#?([0-9]{1,19}|[0-9]{1,3}([, _][0-9]{3}){1,6})")
LARGEST = 2**63 - 2


class Fields:
    """The fields of a form or of a query. In each method, `what` names the field in a refusal."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given

    def __contains__(self, field: str) -> bool:
        return field in self._given

    def exact(self, field: str) -> str:
        """A field that a page has filled in, whose spaces may be part of a name."""
        return self._given.get(field, "")

    def text(self, field: str) -> str | None:
        return self.exact(field).strip() or None

    def name(self, field: str, what: str) -> str | None:
        if (text := self.text(field)) is None:
            return None
        if len(text) > LONGEST_NAME:
            raise InvalidPayload(f"{what} is too long. No name has more than {LONGEST_NAME} characters.")
        if UNSTORABLE.search(text):
            raise InvalidPayload(f"{what} has a character that no name can hold.")
        return text

    def required_name(self, field: str, what: str) -> str:
        if (name := self.name(field, what)) is None:
            raise InvalidPayload(f"{what} is missing.")
        return name

    def number(self, field: str, what: str, *, minimum: int = 0) -> int | None:
        """`1200`, `1,200` or `#1200`. A blank gives `None`."""
        if (text := self.text(field)) is None:
            return None
        if not NUMBER.fullmatch(text):
            raise InvalidPayload(f"{what} must be a whole number, not {brief(text)}.")
        number = int(re.sub(r"\D", "", text))
        if not minimum <= number <= LARGEST:
            raise InvalidPayload(f"{what} must be at least {minimum} and at most {LARGEST:,}.")
        return number

    def required_number(self, field: str, what: str, *, minimum: int = 0) -> int:
        if (number := self.number(field, what, minimum=minimum)) is None:
            raise InvalidPayload(f"{what} is missing. Type a whole number.")
        return number

    def choice(self, field: str, what: str, choices: Sequence[Choice]) -> Choice | None:
        return self.required_choice(field, what, choices) if self.text(field) else None

    def required_choice(self, field: str, what: str, choices: Sequence[Choice]) -> Choice:
        text = (self.text(field) or "").lower().replace(" ", "_")
        for choice in choices:
            if choice == text:
                return choice
        raise InvalidPayload(f"{what} must be one of: {', '.join(choices)}.")

    def pair(self, field: str, what: str, example: str) -> dict[str, str] | None:
        """`name=value`, as a tag or a label is typed."""
        if (text := self.name(field, what)) is None:
            return None
        name, sign, value = text.partition("=")
        if not (sign and name):
            raise InvalidPayload(f"{what} is given as name=value, such as {example}.")
        return {name.strip(): value.strip()}

    def moment(self, field: str, what: str) -> datetime | None:
        """A date or a time, in UTC unless it says otherwise."""
        if (text := self.text(field)) is None:
            return None
        try:
            moment = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
            return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        except (ValueError, OverflowError):
            raise InvalidPayload(f"{what} must be a date or a time, such as 2027-01-31 09:00.") from None

    def json(self, field: str, what: str) -> Any:
        try:
            return codec.decode(self.text(field) or "{}")
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidPayload(f"{what} is not valid JSON: {error}.") from error
