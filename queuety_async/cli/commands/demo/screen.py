"""What the demo shows."""

from pathlib import Path

from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from queuety_async import State, WorkflowStatus
from queuety_async.cli.commands.demo.digest import BUDGET, DEAREST, GROUP, unpacked
from queuety_async.cli.commands.demo.files import LARGEST_FILE, MOST_BYTES, MOST_FILES
from queuety_async.cli.commands.demo.meter import Meter
from queuety_async.cli.commands.runs import budget_table
from queuety_async.cli.display.output import bar, cell, console, counted, fields, table, write

WIDTH = 100
BAR_WIDTH = 3 * BUDGET


class Screen:
    def __init__(self, meter: Meter, workers: tuple[str, ...]) -> None:
        self._console = console()
        self._console.width = (
            min(self._console.width, WIDTH) if self._console.is_terminal else self._console.width
        )
        self._meter = meter
        self._workers = workers
        self._quarters_told = 0

    def say(self, *parts: RenderableType, style: str = "") -> None:
        for part in parts:
            shown = cell(part) if isinstance(part, str) else part
            write(self._console, Padding(shown, (0, 0, 0, 3), expand=False), style)

    def heading(self, number: int, title: str) -> None:
        self._console.print(Text.assemble("\n", (f"{number}. ", "bold cyan"), (title, "bold")))

    def title(self, folder: Path, database: str) -> None:
        self._console.print(
            Text.assemble(("Queuety", "bold cyan"), (" digests a folder, on a budget", "bold"))
        )
        workflow = "plan → read each file → wait for approval → publish"
        self.say(fields({"Folder": str(folder), "Database": database, "Workflow": workflow}))

    def plan(self, state: State) -> None:
        self.say(
            f"{counted(len(state['files']), 'file')}, at 1 to {DEAREST} units each by size: "
            f"{counted(state['units'], 'unit')} in all."
        )
        if state["is_cut_short"]:
            self.say(
                f"The folder has more. The demo stops at {MOST_FILES:,} files or {MOST_BYTES >> 20} MB.",
                style="yellow",
            )

    def fan_out(self) -> Live:
        self.say(f"Two workers share the group {GROUP!r}, which may have {BUDGET} units in use at once.")
        self.say("Each file is held for a moment, as a call to a model would be.", style="dim")
        return Live(console=self._console, auto_refresh=False, transient=True)

    def progress(self, live: Live, total: int) -> None:
        meter, done = self._meter, self._meter.handled.total()
        if self._console.is_terminal:
            rows: dict[str, Text] = {
                "Files": bar(done, total, "green", BAR_WIDTH) + f" {done} of {total}",
                "Units in use": bar(meter.in_use, BUDGET, "cyan", BAR_WIDTH) + f" {meter.in_use} of {BUDGET}",
            }
            for worker in self._workers:
                held = (f"{unpacked(name)} ({cost})" for name, cost in meter.running.get(worker, {}).items())
                rows[worker.capitalize()] = cell(", ".join(held), self._console.width - 18)
            live.update(Padding(Group("", fields(rows)), (0, 0, 0, 3)), refresh=True)
        elif done < total and (quarters := 4 * done // total) > self._quarters_told:
            self._quarters_told = quarters
            self.say(f"{done} of {total} files done")

    def peak(self) -> None:
        meter = self._meter
        shares = ", ".join(
            f"{worker} took {counted(meter.handled[worker], 'file')}" for worker in self._workers
        )
        self.say(f"Done: {shares}.")
        self.say(
            f"Peak in use, as the handlers saw it: {meter.peak} of {BUDGET} units.",
            style="green" if meter.peak <= BUDGET else "red",
        )

    def report(self, state: State) -> None:
        self.say(
            f"{counted(len(state['digests']), 'file')}, {counted(state['lines'], 'line')}, "
            f"{counted(state['words'], 'word')}."
        )
        rows = [
            (unpacked(each["name"]), each["cost"], each["lines"], each["words"], ", ".join(each["topics"]))
            for each in state["longest"]
        ]
        if rows:
            self.say("", table(("Longest files", "Units", "Lines", "Words", "Frequent words"), rows))
        skipped = {name: why.removeprefix("Abort: ") for name, why in state["unreadable"].items()}
        skipped |= dict.fromkeys(state["too_large"], f"larger than {LARGEST_FILE >> 20} MB")
        if skipped:
            names = ((cell(unpacked(name)), why) for name, why in sorted(skipped.items()))
            self.say("", table(("Not read", "Why"), names), style="yellow")

    def refusal(self, run: WorkflowStatus, files_read: int) -> None:
        self.say(f"Run {run.id} {run.status}: {run.error}", style="red")
        self.say(
            f"It paid for its plan, and was stopped before the spend: {counted(files_read, 'file')} read."
        )
        self.say("", budget_table(run.budget))

    def dashboard(self, url: str) -> None:
        self.heading(6, "Dashboard")
        self.say(f"Open {url} to watch more runs go through. Ctrl-C ends the demo.")

    def farewell(self) -> None:
        self._console.print()
        self._console.print(
            "Next: `queuety demo --dashboard` shows this live, and `queuety --help` has the rest.",
            style="dim",
        )
