"""Make children's first move together with their parent's, which saves each a load and a commit."""

from collections.abc import Mapping

from queuety_async.values import codec
from queuety_async.workflows.engine.definition import Definition
from queuety_async.workflows.engine.effects import FirstMove, StartChildren
from queuety_async.workflows.engine.events import Start
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Missing, Run
from queuety_async.workflows.engine.transition import transition


def add_first_moves(move: Move, definitions: Mapping[str, Definition]) -> None:
    """The children of one step differ only in their state.

    So a first move that can be decided without reading the state is right for all of them. It is added
    if it does nothing but start jobs. Any other is left to a worker.
    """
    if move.run.trees or move.guardrails.new_tree:
        return  # a tree may afford only some of them
    for effect in move.effects:
        if isinstance(effect, StartChildren) and effect.definition in definitions:
            largest = len(effect.inherited.encode()) + max(len(own.encode()) for own in effect.own)
            child = Run(None, 0, effect.definition, effect.progress, state=None, state_bytes=largest)
            try:
                first = transition(definitions[effect.definition], child, [Start()], move.guards)
            except Missing:
                continue
            if not (first.entries or first.effects or first.sets_timers):
                effect.progress = codec.dump(first.progress)
                effect.first_move = FirstMove(first.status, first.step_name, first.jobs)
