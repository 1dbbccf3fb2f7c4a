"""One request for a page, and the ways in which lists are filtered and paged."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec
from starlette.requests import Request

from queuety_async.app import Queuety
from queuety_async.dashboard.fields import Fields
from queuety_async.errors import InvalidDefinition, InvalidPayload
from queuety_async.monitoring import Monitor

T = TypeVar("T")
Values: TypeAlias = dict[str, Any]
Page: TypeAlias = Callable[["Visit"], Awaitable[Values]]

PAGE = 50
LONGEST_TRAIL = 50
FIRST_PAGE = "first"


class Listing(msgspec.Struct, Generic[T], frozen=True):
    """A page of rows. The other fields are what to add to the query to get another page.

    `same` gets these rows again, even after newer ones have come.
    """

    rows: Sequence[T] = ()
    previous: dict[str, object] | None = None
    next: dict[str, object] | None = None
    same: dict[str, object] = {}


class Visit:
    def __init__(self, app: Queuety, request: Request, now: datetime) -> None:
        self.app = app
        self.monitor = Monitor(app)
        self.request = request
        self.now = now
        self.fields = Fields({**request.query_params, **request.path_params})
        self.problem: str | None = None
        """What is wrong with the filters. The page shows it beside them, with all that was typed."""

    def typed(self, *fields: str) -> dict[str, str | None]:
        return {field: self.fields.text(field) for field in fields}

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        try:
            yield
        except (InvalidPayload, InvalidDefinition) as error:
            self.problem = str(error)

    @property
    def before(self) -> int | None:
        return self.fields.number("before", "The page")

    @property
    def is_on_later_page(self) -> bool:
        """Whether somebody has turned to older rows. A page that only holds its rows has no `trail`."""
        return "trail" in self.fields

    @property
    def skip(self) -> int:
        return self.fields.number("skip", "The page") or 0

    def newest_first(self, rows: Sequence[Any]) -> Listing[Any]:
        """A page of the `PAGE + 1` newest rows below `before`."""
        return self.paged(rows[:PAGE], rows[PAGE].id if len(rows) > PAGE else None)

    def paged(self, rows: Sequence[Any], next_id: int | None) -> Listing[Any]:
        """`next_id` is that of the next page's first row. `trail` has the `before` of each newer page."""
        trail = self.fields.exact("trail").split()[-LONGEST_TRAIL:]
        previous: dict[str, object] | None = None
        if self.before is not None:
            *earlier, newer = trail or [FIRST_PAGE]
            previous = (
                {} if newer == FIRST_PAGE else {"before": newer, "trail": " ".join(earlier) or FIRST_PAGE}
            )
        trail.append(str(self.before) if self.is_on_later_page else FIRST_PAGE)
        older = None if next_id is None else {"before": next_id + 1, "trail": " ".join(trail)}
        same: dict[str, object] = {"before": rows[0].id + 1} if rows else {}
        return Listing(rows, previous, older, same)

    def sliced(self, rows: Sequence[T], *, skipped: int = 0) -> Listing[T]:
        """The page of `rows` that `skip` asks for. `skipped` rows were left out before the first."""
        start = self.skip - skipped
        return Listing(
            rows[start : start + PAGE],
            {"skip": max(0, self.skip - PAGE) or None} if self.skip else None,
            {"skip": self.skip + PAGE} if len(rows) > start + PAGE else None,
        )
