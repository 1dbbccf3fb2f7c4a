"""Typers with plain help, which needs no slow import and reads no markup."""

import typer


def commands() -> typer.Typer:
    return typer.Typer(add_completion=False, rich_markup_mode=None)


def group() -> typer.Typer:
    """Commands under one name, which lists them when none is given."""
    cli = commands()

    @cli.callback(invoke_without_command=True)
    def list_commands(context: typer.Context) -> None:
        if context.invoked_subcommand is None:
            typer.echo(context.get_help())

    return cli
