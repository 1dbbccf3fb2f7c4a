"""`python -m queuety_async` is the `queuety` command."""

import sys

from queuety_async.cli import main

sys.exit(main())
