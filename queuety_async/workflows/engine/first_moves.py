"""Decide one first move for many runs that differ only in their state."""

from collections.abc import Mapping

from queuety_async.values import codec
from queuety_async.workflows.engine.definition import Definition
from queuety_async.workflows.engine.effects import FirstMove, StartChildren
from queuety_async.workflows.engine.events import Start
from queuety_async.workflows.engine.move import Guards, Move
from queuety_async.workflows.engine.run import Missing, Run
from queuety_async.workflows.engine.transition import transition


def shared_first_move(
    definition: Definition, progress: str, guards: Guards, largest_state: int | None = None
) -> Move | None:
    """A first move that is decided without reading the state is right for every state.

    It is given only if it does nothing but start jobs and timers.
    """
    run = Run(None, 0, definition.hash, progress, state=None, state_bytes=largest_state)
    try:
        move = transition(definition, run, [Start()], guards)
    except Missing:
        return None
    return None if move.entries or move.effects else move


def add_first_moves(move: Move, definitions: Mapping[str, Definition]) -> None:
    """Make children's first move with their parent's, which saves each a load and a commit.

    One that they can't share, or that sets a timer, is left to a worker.
    """
    if move.run.trees or move.guardrails.new_tree:
        return  # a tree may afford only some of them
    for effect in move.effects:
        if isinstance(effect, StartChildren) and effect.definition in definitions:
            largest = len(effect.inherited.encode()) + max(len(own.encode()) for own in effect.own)
            first = shared_first_move(definitions[effect.definition], effect.progress, move.guards, largest)
            if first is not None and not first.sets_timers:
                effect.progress = codec.dump(first.progress)
                effect.first_move = FirstMove(first.status, first.step_name, first.jobs)
