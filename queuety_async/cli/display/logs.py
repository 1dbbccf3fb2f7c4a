"""Logging for the commands that keep running."""

import logging
from typing import Annotated, Literal

import typer

from queuety_async.cli.mistakes import printable

LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    typer.Option(envvar="QUEUETY_LOG_LEVEL", case_sensitive=False, help="The least that is logged."),
]


class PlainText(logging.Formatter):
    """Indents all lines but a record's first, so that an error's text can't pose as another record."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(printable(line) for line in super().format(record).split("\n"))


def set_up_logging(level: str) -> None:
    """Log to standard error. Call it after importing the app, whose own set-up then stands."""
    handler = logging.StreamHandler()
    handler.setFormatter(PlainText("%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.getLogger("queuety").setLevel(level.upper())
