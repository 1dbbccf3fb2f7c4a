"""`queuety db`."""

import shlex
import sys

from queuety_async.cli.connected import Json
from queuety_async.cli.display.output import Report
from queuety_async.cli.typers import group
from queuety_async.localdb import LocalPostgres, development

cli = group()


@cli.command()
def start(as_json: Json = False) -> None:
    """Start it, if it is not running, and print its DSN. QUEUETY_DB_DIR moves its data."""
    server = development()
    server.start()
    _report(server, server.dsn).show(as_json=as_json)
    if not as_json and sys.stdout.isatty():
        print(f"\nTo use it: export QUEUETY_DSN={shlex.quote(server.dsn)}", file=sys.stderr)


@cli.command()
def stop(as_json: Json = False) -> None:
    """Stop it, and keep its data."""
    server = development()
    said = f"Stopped. The data stays in {server.directory}." if server.is_running else "It is not running."
    server.stop()
    _report(server, said).show(as_json=as_json)


def _report(server: LocalPostgres, said: str) -> Report:
    return Report({"dsn": server.dsn, "directory": str(server.directory), "running": server.is_running}, said)
