"""`retry --all` and `cancel --all`, for jobs, runs and machines alike."""

from typing import Any

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.display.output import Report, progress
from queuety_async.operations.many import DONE, Many, Section, Verb


async def act_on_many(
    app: Queuety, section: Section, verb: Verb, filters: Any, *, yes: bool = True, descendants: bool = False
) -> Report:
    many = Many(app, section, verb, filters)
    if not yes:
        ending = f" ({await many.count()} now){', and all below them' if descendants else ''}"
        await inputs.confirm(
            verb, "unfinished jobs" if section == "jobs" else f"{many.noun}s", filters, ending
        )
    with progress(DONE[verb]) as count_to:
        result = await many.apply(descendants=descendants, on_progress=count_to)
    return Report({DONE[verb].lower(): result.subject}, *filter(None, (result.text, result.warning)))
