"""Run the handlers that have `in_process=True` in child processes."""
