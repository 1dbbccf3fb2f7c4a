"""Find the command that was typed, and import only that one."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from queuety_async.cli.mistakes import exit_code

# Each is a module of `commands`, with a Typer named `cli`.
COMMANDS = {
    "demo": "See a durable function outlive its worker. Needs no set-up.",
    "work": "Run an app's jobs, in one process or in a pool.",
    "migrate": "Install or upgrade the schema.",
    "db": "Run a local PostgreSQL for development.",
    "top": "Watch queues, budgets and workers, live.",
    "doctor": "Check the database, and find work that can't run.",
    "dashboard": "Serve the dashboard.",
    "job": "Find, explain, dispatch, retry and cancel jobs.",
    "workflow": "Inspect and steer workflow runs.",
    "machine": "Inspect state machines, and send them events.",
    "queue": "See queues, and set their budgets, rates and pauses.",
    "group": "See groups, and set their budgets, rates and pauses.",
    "permit": "See the permits that are held or waited for.",
    "account": "See accounts, and set their allowances and credit.",
    "spend": "Sum the ledger, by account, day, month, label or tag.",
    "erase": "Remove all that is stored of an account, or of tagged work.",
    "schedule": "List, set, pause and remove schedules.",
    "worker": "List the live workers.",
    "handler": "List and remove stored handlers.",
}


def load(name: str) -> Any:
    """The command or group called `name`."""
    gc.disable()  # Imports make many objects and no garbage, so collecting meanwhile only slows the start.
    try:
        module = importlib.import_module(f"queuety_async.cli.commands.{name}")
    finally:
        gc.enable()
    command = typer.main.get_command(module.cli)
    command.name, command.help = name, command.help or COMMANDS[name]
    return command


class LazyGroup(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands = {name: TyperCommand(name, short_help=about) for name, about in COMMANDS.items()}

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, load(name) if name else None, rest


cli = typer.Typer(
    cls=LazyGroup, rich_markup_mode=None, context_settings={"help_option_names": ["--help", "-h"]}
)


@cli.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Jobs, workflows and state machines on PostgreSQL, with hard budgets."""
    if version:
        from importlib import metadata

        typer.echo(f"queuety {metadata.version('queuety-async')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit code."""
    _set_up_streams()
    command = typer.main.get_command(cli)
    return exit_code(lambda: command.main(arguments, prog_name="queuety", standalone_mode=False))


def _set_up_streams() -> None:
    """A closed stream reads as empty and takes anything, and no encoding is a reason to fail."""
    for name, mode in {"stdin": "r", "stdout": "w", "stderr": "w"}.items():
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
