"""Tell whether this process's code fits a stored run, so that a worker can leave it to another if not."""

from queuety_async.errors import NeedsOtherCode
from queuety_async.jobs.handler import Registry
from queuety_async.values import codec
from queuety_async.values.text import brief
from queuety_async.workflows.engine.definition import Definition, check_limits_are_known
from queuety_async.workflows.engine.run import Run, read_progress
from queuety_async.workflows.engine.state import split


def check_run(registry: Registry, definition: Definition, run: Run) -> None:
    """Called before a job of the run starts, so that its handler doesn't run in vain."""
    progress = read_progress(run.progress)
    if progress.limits:
        check_limits_are_known(progress.limits)
    if definition.is_machine and progress.phase == "active":
        for guard in definition.steps[progress.position].guards_after_action(definition):
            if guard not in registry.guards:
                raise unknown_guard(guard)


def unknown_guard(name: str) -> NeedsOtherCode:
    return NeedsOtherCode(f"The guard {name!r} is not known to this worker. Start one whose app has it.")


def check_jump(registry: Registry, definition: Definition, output: str) -> None:
    """A jump to a step that the run lacks is a typo, unless this process's own workflow has that step.

    Then the handler is newer than the run. The run waits for a worker whose handler fits it.
    """
    if '"_next_step"' in output and output[0] == "{":
        target = codec.decode(split(output).get("_next_step", b"null"))
        own_steps = registry.step_names.get(definition.name, ())
        if isinstance(target, str) and target not in definition.positions and target in own_steps:
            raise NeedsOtherCode(
                f"This worker's code jumps to the step {brief(target)}, "
                f"but the run follows a definition of {definition.name!r} that has no such step."
            )
