"""One process of a pool: `queuety work` starts it, with its orders as JSON and the DSN in its environment."""

import json
import os
import sys

from queuety_async.cli.logs import set_up_logging
from queuety_async.cli.mistakes import exit_code
from queuety_async.cli.target import find_app
from queuety_async.worker.pool import run_worker_process


def work() -> int:
    orders = json.loads(sys.argv[1])
    dsn = os.environ["QUEUETY_DSN"] if orders["overrides_dsn"] else None
    app = find_app(orders["app"], dsn, orders["schema"])
    set_up_logging(orders["log_level"])
    return run_worker_process(app, orders["options"], in_pool=True)


if __name__ == "__main__":
    sys.exit(exit_code(work))
