"""Which app and which database a command is aimed at."""

import dataclasses
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from queuety_async.app import Queuety
from queuety_async.cli.mistakes import Mistake
from queuety_async.store.address import checked_schema
from queuety_async.values.text import described

T = TypeVar("T")

DEFAULT_SCHEMA = "queuety"
APP_HELP = "The app, such as myapp:app or myapp.tasks:app."

AppArgument = Annotated[
    str | None,
    typer.Argument(metavar="[MODULE:app]", envvar="QUEUETY_APP", help=APP_HELP, show_default=False),
]
AppOption = Annotated[
    str | None, typer.Option("--app", metavar="MODULE:app", envvar="QUEUETY_APP", help=APP_HELP)
]
Dsn = Annotated[
    str | None, typer.Option("--dsn", metavar="URL", help="The database. Else the app's, else QUEUETY_DSN.")
]
Schema = Annotated[
    str | None,
    typer.Option("--schema", metavar="NAME", help="The schema. Else the app's, else QUEUETY_SCHEMA."),
]


def find_app(path: str | None, dsn: str | None, schema: str | None) -> Queuety:
    """The app at `path`, or one with no handlers. A flag wins over the app, and the app over a variable."""
    app = Queuety() if path is None else imported(path, "app", Queuety)
    settings = app.db.settings
    if dsn is not None:
        if not dsn.strip():  # as from an unset shell variable: another database would be a surprise
            raise Mistake("--dsn is empty. Give it a URL, or leave it out.")
        settings = dataclasses.replace(settings, dsn=dsn, pool=None, listen_dsn=None)
    if schema is None and settings.schema == DEFAULT_SCHEMA:
        schema = os.environ.get("QUEUETY_SCHEMA", "").strip() or None
    if schema is not None:
        settings = dataclasses.replace(settings, schema=checked_schema(schema.strip()))
    app.db.settings = settings
    return app


def imported(path: str, default_name: str | None, kind: type[T]) -> T:
    """The object at `module:name`. The module may be in the current directory, or be given as its file."""
    module_name, _, name = path.strip().partition(":")
    module_name = module_name.removeprefix("./").removesuffix(".py").replace("/", ".")
    name = name or default_name or ""
    if not all(part.replace("-", "_").isidentifier() for part in (*module_name.split("."), *name.split("."))):
        example = f"myapp.tasks:{default_name or kind.__name__.lower()}"
        raise Mistake(f"{path!r} is not of the form MODULE:NAME, such as {example}.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found: object = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise Mistake(_import_failure(module_name, error)) from error
    for part in name.split("."):
        if not hasattr(found, part):
            others = [key for key, value in getattr(found, "__dict__", {}).items() if isinstance(value, kind)]
            hint = f" Did you mean {module_name}:{others[0]}?" if others else ""
            raise Mistake(f"The module {module_name!r} has no {name!r}.{hint}")
        found = getattr(found, part)
    if not isinstance(found, kind):
        raise Mistake(f"{module_name}:{name} is a {type(found).__name__}, not a {kind.__name__}.")
    return found


def _import_failure(module_name: str, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        return f"There is no module {module_name!r} in {os.getcwd()} or among the installed packages."
    package = Path(__file__).parent.parent
    places = [
        f" at {frame.filename}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(package) and "importlib" not in frame.filename
    ]
    return f"Importing {module_name!r} failed{places[-1] if places else ''}: {described(error)}"
