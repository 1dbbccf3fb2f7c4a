"""Lay out a definition's diagram: boxes in a column, and the arrows that skip or go back beside it."""

from collections.abc import Mapping

import msgspec

from queuety_async.dashboard.excerpts import StepHistory
from queuety_async.monitoring import Diagram
from queuety_async.monitoring.diagram import Arrow, Box

BOX_WIDTH = 280
BOX_HEIGHT = 56
GAP = 26
PORT = 18
"""The room for each arrow at a box's side."""
TRACK = 12
LETTER = 6.8
LONGEST_LABEL = 22


class Shape(msgspec.Struct, frozen=True):
    """`status` is the run's own for the box that it is at, and else what became of the step.

    A `remark` takes the place of the caption, for a step that did not simply succeed.
    """

    box: Box
    y: float
    height: float
    status: str
    remark: str | None
    visits: int
    is_current: bool


class Line(msgspec.Struct, frozen=True):
    path: str
    label: str
    x: float
    y: float


class Picture(msgspec.Struct, frozen=True):
    width: float
    height: float
    shapes: list[Shape]
    lines: list[Line]
    box_width: int = BOX_WIDTH
    longest_label: int = LONGEST_LABEL


def draw(
    diagram: Diagram,
    current: int | None,
    status: str,
    histories: Mapping[str, StepHistory],
    *,
    is_machine: bool,
) -> Picture:
    straight: dict[int, Arrow] = {}
    bent: list[Arrow] = []
    for arrow in diagram.arrows:
        if arrow.target == arrow.source + 1 and arrow.source not in straight:
            straight[arrow.source] = arrow
        else:
            bent.append(arrow)

    shapes: list[Shape] = []
    y = 0.0
    for position, box in enumerate(diagram.boxes):
        ports = sum(arrow.source == position for arrow in bent) + 1
        history, is_current = histories.get(box.name), position == current
        outcome, remark = _outcome(history, is_machine)
        if is_current:
            outcome, remark = status, remark if history and history.was_compensated else None
        height = max(BOX_HEIGHT, PORT * ports + 14)
        shapes.append(Shape(box, y, height, outcome, remark, history.visits if history else 0, is_current))
        y += shapes[-1].height + GAP

    lines = []
    for arrow in straight.values():
        end = shapes[arrow.target].y
        lines.append(
            Line(f"M{BOX_WIDTH / 2} {end - GAP}V{end - 2}", arrow.label, BOX_WIDTH / 2 + 9, end - 10)
        )

    # Labels stand between the boxes and the tracks, so that no track crosses one. Short arrows run inside.
    track = BOX_WIDTH + 8 + LETTER * min(LONGEST_LABEL, max((len(arrow.label) for arrow in bent), default=0))
    taken = [0] * len(shapes)
    for arrow in sorted(bent, key=lambda arrow: abs(arrow.target - arrow.source)):
        taken[arrow.source] += 1
        track += TRACK
        start = shapes[arrow.source].y + 14 + PORT * taken[arrow.source]
        end = shapes[arrow.target].y + 12
        turn = 6 if end > start else -6
        path = (
            f"M{BOX_WIDTH} {start}H{track - 6}q6 0 6 {turn}V{end - turn}q0 {turn} -6 {turn}H{BOX_WIDTH + 2}"
        )
        lines.append(Line(path, arrow.label, BOX_WIDTH + 8, start - 4))
    return Picture(track if bent else BOX_WIDTH, y - GAP, shapes, lines)


def _outcome(history: StepHistory | None, is_machine: bool) -> tuple[str, str | None]:
    if history is None:
        return "ahead", None
    if history.last_kind == "compensation":
        return "undone", "undone by its compensation"
    if history.last_kind == "compensation_failed":
        return "failed", "its compensation failed"
    # A workflow's step leaves a detail only if it timed out or if parts of it failed.
    if history.last_detail and not is_machine:
        return "troubled", history.last_detail
    return "done", None
