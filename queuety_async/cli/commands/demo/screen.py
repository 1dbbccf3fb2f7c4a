"""What the demo shows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from queuety_async import WorkflowStatus
from queuety_async.cli.commands.demo.digest import (
    ALLOWANCE,
    BUDGET,
    DEAREST,
    GROUP,
    WORST_REWRITE,
    Plan,
    Reading,
    unpacked,
)
from queuety_async.cli.commands.demo.files import LARGEST_FILE, MOST_BYTES, MOST_FILES
from queuety_async.cli.commands.demo.meter import Meter
from queuety_async.cli.display.output import bar, cell, console, counted, fields, table, write
from queuety_async.spend.accounts import Balance

WIDTH = 100
BAR_WIDTH = 3 * BUDGET
LONGEST_FILES = 5


class Screen:
    def __init__(self, meter: Meter, workers: tuple[str, ...]) -> None:
        self._console = console()
        self._console.width = (
            min(self._console.width, WIDTH) if self._console.is_terminal else self._console.width
        )
        self._meter = meter
        self._workers = workers
        self._headings = 0

    def say(self, *parts: RenderableType, style: str = "") -> None:
        for part in parts:
            shown = cell(part) if isinstance(part, str) else part
            write(self._console, Padding(shown, (0, 0, 0, 3), expand=False), style)

    def heading(self, title: str) -> None:
        self._headings += 1
        self._console.print(Text.assemble("\n", (f"{self._headings}. ", "bold cyan"), (title, "bold")))

    def title(self, folder: Path, database: str) -> None:
        self._console.print(
            Text.assemble(("Queuety", "bold cyan"), (" digests a folder, on a budget", "bold"))
        )
        model = "make-believe: it counts words, takes a moment, and keeps a bill of its own"
        self.say(fields({"Folder": str(folder), "Database": database, "Model": model}))

    def plan(self, plan: Plan) -> None:
        self.say(
            f"{counted(len(plan.files), 'file')}, at 1 to {DEAREST} units each by size: "
            f"{counted(plan.units, 'unit')} in all."
        )
        if plan.is_cut_short:
            self.say(
                f"The folder has more. The demo stops at {MOST_FILES:,} files or {MOST_BYTES >> 20} MB.",
                style="yellow",
            )
        self.say(
            f"Two workers make the calls. They share the group {GROUP!r}, which has {BUDGET} units.",
            "A third worker runs the function itself.",
        )

    @contextmanager
    def progress(self, total: int) -> Iterator[Callable[[], None]]:
        """Gives a function that draws the calls under way. Only a terminal shows them."""
        meter = self._meter

        def draw() -> None:
            done = meter.calls.total()
            rows: dict[str, Text] = {
                "Files": bar(done, total, "green", BAR_WIDTH) + f" {done} of {total}",
                "Units in use": bar(meter.in_use, BUDGET, "cyan", BAR_WIDTH) + f" {meter.in_use} of {BUDGET}",
            }
            for worker in self._workers:
                held = (f"{unpacked(name)} ({cost})" for name, cost in meter.running.get(worker, {}).items())
                rows[worker.capitalize()] = cell(", ".join(held), self._console.width - 18)
            live.update(Padding(Group("", fields(rows)), (0, 0, 0, 3)), refresh=True)

        if not self._console.is_terminal:
            yield lambda: None
            return
        with Live(console=self._console, auto_refresh=False, transient=True) as live:
            yield draw

    def killed(self, old_pid: int, new_pid: int, total: int) -> None:
        done = self._meter.calls.total()
        self.say(f"kill -9 {old_pid}, with {done} of {counted(total, 'file')} done.", style="red")
        self.say(f"A new worker, {new_pid}, runs the function from the top, and gets the recorded results.")

    def bill(self, files: int, ledger: int) -> None:
        meter = self._meter
        repeats = meter.calls.total() - len(meter.calls)
        self.say(
            f"{counted(files, 'file')}, {counted(meter.calls.total(), 'call')} to the model, "
            f"{counted(repeats, 'repeat')}. The model billed {meter.billed:,}, "
            f"and the ledger has {ledger:,}.",
            style="green" if not repeats and ledger == meter.billed else "red",
        )
        self.say(
            f"Peak in use, as the handlers saw it: {meter.peak} of {BUDGET} units.",
            style="green" if meter.peak <= BUDGET else "red",
        )
        self.say("A call is made again only if its own worker dies before it has a result.", style="dim")

    def report(self, plan: Plan, readings: list[Reading]) -> None:
        read = [(each.file, each.counts) for each in readings if each.counts]
        lines, words = sum(counts.lines for _, counts in read), sum(counts.words for _, counts in read)
        self.say(f"{counted(len(read), 'file')}, {counted(lines, 'line')}, {counted(words, 'word')}.")
        rows = [
            (unpacked(file.name), file.cost, counts.lines, counts.words, ", ".join(counts.topics))
            for file, counts in sorted(read, key=lambda pair: -pair[1].words)[:LONGEST_FILES]
        ]
        if rows:
            self.say("", table(("Longest files", "Units", "Lines", "Words", "Frequent words"), rows))
        skipped = {each.file.name: each.problem for each in readings if each.problem}
        skipped |= dict.fromkeys(plan.too_large, f"larger than {LARGEST_FILE >> 20} MB")
        if skipped:
            names = ((cell(unpacked(name)), why) for name, why in sorted(skipped.items()))
            self.say("", table(("Not read", "Why"), names), style="yellow")

    def loop(self, account: str) -> None:
        self.say('while draft != "perfect": draft = await rewrite(draft)', style="cyan")
        self.say(
            f"No draft is ever perfect. Each call may cost up to {WORST_REWRITE}, "
            f"and the account {account!r} may spend {ALLOWANCE:,}."
        )

    def stopped(self, run: WorkflowStatus, rewrites: int, balance: Balance) -> None:
        error = (run.error or "").partition("\n")[0]
        self.say(f"After {counted(rewrites, 'call')}, run {run.id} {run.status}: {error}", style="red")
        self.say(
            bar(balance.spent, ALLOWANCE, "green", BAR_WIDTH) + f" {balance.spent:,} of {ALLOWANCE:,} spent",
            "The next call could have passed the allowance, so it was never made.",
        )

    def dashboard(self, url: str) -> None:
        self.heading("Dashboard")
        self.say(f"Open {url} to watch and steer three tenants' work. Ctrl-C ends the demo.")

    def farewell(self) -> None:
        self._console.print()
        self._console.print(
            "Next: `queuety demo --dashboard` shows this live, and `queuety --help` has the rest.",
            style="dim",
        )
