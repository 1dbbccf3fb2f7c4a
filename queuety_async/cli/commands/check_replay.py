"""`queuety workflow check-replay`."""

from collections.abc import Iterator

import typer

from queuety_async.cli.connected import Json, operator_app, run
from queuety_async.cli.display.output import Report
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.target import AppOption, Dsn, Schema, find_app
from queuety_async.durable.check import ReplayDifference, check_replay
from queuety_async.operations.result import counted


def add_check_replay(cli: typer.Typer) -> None:
    @cli.command("check-replay")
    def command(as_json: Json = False, path: AppOption = None, dsn: Dsn = None, schema: Schema = None) -> int:
        """Replay the durable functions in flight against an app's code, with no effects."""
        if path is None:
            raise Mistake("Name the new code with --app MODULE:NAME.")
        # Opening the user's own app would store its handlers, limits and schedules before the deploy.
        own, app = find_app(path, dsn, schema), operator_app(path, dsn, schema)
        app.open_resources = own.open_resources
        differences = run(app, lambda: check_replay(app.db, own.registry))
        count = sum(not each.is_warning for each in differences)
        summary = f"{counted(count, 'run')} could not go on." if count else "Every run in flight can go on."
        Report(differences, *_lines(differences), summary).show(as_json=as_json)
        return 1 if count else 0


def _lines(differences: list[ReplayDifference]) -> Iterator[str]:
    """Each finding once, and below it the runs that have it."""
    alike: dict[str, dict[str, list[str]]] = {}
    for each in differences:
        version = "no version" if each.version is None else f"version {each.version}"
        finding = f"{each.name} ({version}): {'Warning: ' if each.is_warning else ''}{each.why}"
        alike.setdefault(finding, {}).setdefault(_arguments_of(each), []).append(str(each.run_id))
    for finding, by_arguments in alike.items():
        yield finding
        for arguments, ids in by_arguments.items():
            yield f"  {'Run' if len(ids) == 1 else 'Runs'} {', '.join(ids)}{arguments}"
        yield ""


def _arguments_of(difference: ReplayDifference) -> str:
    if difference.arguments is None:
        return ""
    return f": recorded {difference.recorded_arguments or 'only as a hash'}, now {difference.arguments}"
