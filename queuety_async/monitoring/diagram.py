"""A definition as boxes and arrows, and as Mermaid text."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Self

import msgspec

from queuety_async.machines.state import MachineState
from queuety_async.monitoring.durations import period
from queuety_async.workflows import steps
from queuety_async.workflows.engine.definition import Definition
from queuety_async.workflows.engine.state import END
from queuety_async.workflows.engine.step import Step


class Box(msgspec.Struct, frozen=True):
    name: str
    caption: str
    is_end: bool = False


class Arrow(msgspec.Struct, frozen=True):
    """`source` and `target` are positions among the boxes."""

    source: int
    target: int
    label: str = ""


class Diagram(msgspec.Struct, frozen=True):
    """A box for each step or state, and one more for a workflow's end.

    A jump by `_next_step` is chosen as the step runs, so it has no arrow.
    """

    boxes: list[Box]
    arrows: list[Arrow]

    @classmethod
    def of(cls, definition: Definition) -> Self:
        boxes = [
            Box(step.name, _caption(step), isinstance(step, MachineState) and step.terminal is not None)
            for step in definition.steps
        ]
        arrows = [
            Arrow(source, definition.positions[target], label)
            for source, step in enumerate(definition.steps)
            for target, label in _jumps(step)
        ]
        if not definition.is_machine:
            boxes.append(Box("end", "", is_end=True))
            arrows[:0] = [
                Arrow(source, target)
                for source, target in pairwise(range(len(boxes)))
                if not isinstance(definition.steps[source], steps.End)
            ]
        return cls(boxes, arrows)


def mermaid(definition: Definition) -> str:
    """A Mermaid flowchart of a workflow or a machine."""
    diagram = Diagram.of(definition)
    lines = ["flowchart TD"]
    for position, box in enumerate(diagram.boxes):
        label = "<br>".join(_escaped(text) for text in (box.name, box.caption) if text)
        lines.append(f'n{position}(["{label}"])' if box.is_end else f'n{position}["{label}"]')
    for arrow in diagram.arrows:
        label = f'|"{_escaped(arrow.label)}"|' if arrow.label else ""
        lines.append(f"n{arrow.source} -->{label} n{arrow.target}")
    return "\n    ".join(lines) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"[^\w ,.()/-]", lambda found: f"#{ord(found[0])};", text)


def _jumps(step: Step) -> Iterator[tuple[str, str]]:
    match step:
        case MachineState():
            for edge in step.edges:
                yield edge.target, f"{edge.event} if {edge.guard}" if edge.guard else edge.event
            if step.on_error:
                yield step.on_error, "error"
            if step.after:
                yield step.after[1], f"after {period(step.after[0])}"
        case steps.RepeatUntil():
            yield step.target, "repeat"
        case steps.WaitForSignals(on_timeout=str(target)):
            yield target, "timeout"
        case steps.End():
            yield END, ""


def _caption(step: Step) -> str:
    match step:
        case MachineState():
            return step.terminal or (f"runs {step.action.handler}" if step.action else "")
        case steps.Task():
            return "" if step.work.handler == step.name else f"runs {step.work.handler}"
        case steps.ForEach():
            return f"for each of {step.items_key} ({step.mode})"
        case steps.Parallel():
            return f"in parallel, {', '.join(part.handler for part in step.parts)}"
        case steps.Delay():
            return f"waits {period(step.seconds)}"
        case steps.RepeatUntil():
            return f"until {step.condition.handler if step.condition else step.state_key}"
        case steps.WaitForSignals():
            return f"waits for signal {(' and ' if step.mode == 'all' else ' or ').join(step.signals)}"
        case steps.RunWorkflow():
            return "runs a child workflow"
        case steps.StartWorkflows():
            return f"starts a run for each of {step.items_key}"
        case steps.WaitForWorkflows():
            return f"waits for runs ({step.mode})"
    return ""
