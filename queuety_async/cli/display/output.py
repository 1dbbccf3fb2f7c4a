"""Show what a command found: as tables for people, or as JSON. Every value passes through `cell`."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import anyio
import msgspec
from rich.console import Console, ConsoleOptions, JustifyMethod, RenderableType, RenderResult
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from queuety_async.cli.mistakes import printable
from queuety_async.monitoring.durations import duration as duration
from queuety_async.monitoring.durations import period as period
from queuety_async.operations.result import ActionResult
from queuety_async.operations.result import counted as counted

LONGEST_VALUE = 2000
LONGEST_CELL = 100
NARROWEST_PROSE = 24
UNWRAPPED = 100_000
BAR_WIDTH = 20
STATUS_STYLES = {
    status: style
    for style, statuses in {
        "green": "completed working ok",
        "cyan": "processing running held",
        "yellow": "paused waiting waiting_for_signal waiting_for_workflows waiting_event "
        "compensating draining warning",
        "red": "buried failed problem lost",
        "dim": "cancelled stopped",
    }.items()
    for status in statuses.split()
}


class Report:
    """`data` is for `--json`, and `parts` are for people. A part that is a string is shown as it is."""

    def __init__(self, data: object, *parts: RenderableType, exit_code: int = 0) -> None:
        self.data = data
        self.parts = [Text(printable(part)) if isinstance(part, str) else part for part in parts]
        self.exit_code = exit_code

    def show(self, *, as_json: bool) -> None:
        if as_json or not self.parts:
            print(json.dumps(msgspec.to_builtins(self.data), indent=2))
            return
        screen = console()
        for part in self.parts:
            write(screen, part)


def reported(result: ActionResult[Any]) -> Report:
    return Report(result.subject, result.text, *([result.warning] if result.warning else []))


def write(screen: Console, part: RenderableType, style: str = "") -> None:
    """Print without the spaces that pad a table's lines. A plain text is left for the terminal to wrap."""
    with screen.capture() as captured:
        screen.print(part, style=style, soft_wrap=isinstance(part, Text))
    print("\n".join(line.rstrip(" ") for line in captured.get().splitlines()), flush=True)


def console(*, stderr: bool = False) -> Console:
    """Reads no markup. In a pipe it wraps nothing, so that a row is a line."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else UNWRAPPED
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def cell(value: object, longest: int = LONGEST_VALUE) -> Text:
    if isinstance(value, Text):
        return value
    text = _words(value)
    return Text(printable(text if len(text) <= longest else text[: longest - 1] + "…"))


def _words(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case datetime():
            return (
                "for ever" if value.year == datetime.max.year else f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
            )
        case timedelta():
            return duration(value.total_seconds())
        case dict() | list():
            return json.dumps(value, ensure_ascii=False)
    return str(value)


def lines(text: str) -> Text:
    """A text whose line breaks are kept."""
    return Text("\n".join(printable(line) for line in text.rstrip("\n").split("\n")))


def status(value: str) -> Text:
    return Text(printable(value), style=STATUS_STYLES.get(value, ""))


def bar(used: float, allowed: float, style: str = "cyan", width: int = BAR_WIDTH) -> Text:
    filled = width if used >= allowed else max(used > 0, int(width * used / allowed))
    return Text.assemble(("█" * filled, style), ("░" * (width - filled), "dim"))


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "None.", spare: Sequence[str] = ()
) -> RenderableType:
    """Leaves out a column that has nothing in it and, in a narrow terminal, the `spare` ones in order."""
    rows = list(rows)
    if not rows:
        return Text(empty)
    columns = zip(headers, zip(*rows, strict=True), strict=True)
    return _Columns([(name, values) for name, values in columns if any(v is not None for v in values)], spare)


class _Columns:
    def __init__(self, columns: Sequence[tuple[str, Sequence[object]]], spare: Sequence[str]) -> None:
        self._columns = columns
        self._numbers = {
            name for name, values in columns if all(value is None or type(value) is int for value in values)
        }
        self._spare = spare

    @cached_property
    def _cells(self) -> dict[str, list[Text]]:
        """Made only when the table is shown, which it is not with `--json`."""
        return {name: [cell(value, LONGEST_CELL) for value in values] for name, values in self._columns}

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        widths = {
            name: max(len(name), *(each.cell_len for each in cells)) for name, cells in self._cells.items()
        }
        *_, last = widths
        widths[last] = min(widths[last], NARROWEST_PROSE)

        def fits() -> bool:
            return sum(widths.values()) + 2 * (len(widths) - 1) <= options.max_width

        for name in self._spare:
            if not fits():
                widths.pop(name, None)
        shown = Table(box=None, pad_edge=False, header_style="bold")
        for name in widths:
            justify: JustifyMethod = "right" if name in self._numbers else "left"
            shown.add_column(name, justify=justify, overflow="fold", no_wrap=name != last and fits())
        for row in zip(*(self._cells[name] for name in widths), strict=True):
            shown.add_row(*row)
        yield shown


def fields(values: Mapping[str, Any]) -> Table:
    """One thing's names and values, but for those that are `None`."""
    shown = Table.grid(padding=(0, 2))
    shown.add_column(style="bold", no_wrap=True)
    shown.add_column(overflow="fold")
    for name, value in values.items():
        if value is not None:
            shown.add_row(cell(name), cell(value))
    return shown


def page(rows: Sequence[Any], limit: int, shown: RenderableType) -> Report:
    """One page of a list, newest first."""
    more = [Text(f"For older ones, add --before {rows[-1].id}.", style="dim")] if len(rows) == limit else []
    return Report(rows, shown, *more)


@contextmanager
def progress(verb: str) -> Iterator[Callable[[int], None]]:
    """On a terminal, a running count of long work."""
    screen = console(stderr=True)
    if not screen.is_terminal:
        yield lambda _: None
        return
    columns = SpinnerColumn(), TextColumn(verb + " {task.completed:,.0f}"), TimeElapsedColumn()
    with Progress(*columns, console=screen, transient=True) as shown:
        task = shown.add_task("", total=None)
        yield lambda count: shown.update(task, completed=count)


async def agrees(question: str, *, default: bool) -> bool:
    """Ask on the terminal, while the event loop goes on. The end of input is a no."""
    while True:
        print(printable(question), "[Y/n]" if default else "[y/N]", end=" ", file=sys.stderr, flush=True)
        await anyio.wait_readable(sys.stdin.fileno())
        if not (line := sys.stdin.readline()):
            print(file=sys.stderr)
            return False
        if (
            answer := {"": default, "y": True, "yes": True, "n": False, "no": False}.get(line.strip().lower())
        ) is not None:
            return answer
