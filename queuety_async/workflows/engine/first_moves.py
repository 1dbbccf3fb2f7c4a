"""Make children's first move together with their parent's, where it is the same for all of them."""

from collections.abc import Mapping

import msgspec

from queuety_async.jobs.options import Spec
from queuety_async.values import codec
from queuety_async.workflows.engine.definition import Definition
from queuety_async.workflows.engine.effects import StartChildren
from queuety_async.workflows.engine.events import Start
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Missing, Run
from queuety_async.workflows.engine.transition import transition


class StartedChildren(StartChildren):
    """Children that are stored as their first move leaves them, each with these jobs."""

    status: str
    step_name: str | None
    specs: list[Spec]
    jobs: list[tuple[str, int, int | None]]


def give_head_start(move: Move, definitions: Mapping[str, Definition]) -> None:
    """A first move that can be decided without the state is every child's. Any other is left to a worker."""
    if move.run.trees or move.planted:
        return  # a tree may afford only some of them
    for position, effect in enumerate(move.effects):
        if isinstance(effect, StartChildren) and effect.definition in definitions:
            largest = len(effect.inherited.encode()) + max(len(own.encode()) for own in effect.own)
            child = Run(0, 0, effect.definition, effect.progress, None, state_bytes=largest)
            try:
                first = transition(definitions[effect.definition], child, [Start()], move.guards)
            except Missing:
                continue
            if first.entries or first.effects or first.wake_in is not None or first.deadline_in is not None:
                continue
            effect.progress = codec.dump(first.progress)
            move.effects[position] = StartedChildren(
                **msgspec.structs.asdict(effect),
                status=first.status,
                step_name=first.step_name,
                specs=[spec for spec, *_ in first.jobs],
                jobs=[job[1:] for job in first.jobs],
            )
