"""What the database tells a worker in an exchange, beside the jobs that it claimed."""

import msgspec


class Report(msgspec.Struct):
    is_gone: bool = False

    # From commit_moves
    moved: list[int | None] = []
    woken: list[int] | None = None

    # From do_chores
    chores_at: float | None = None
    due: list[int] = []
    stopped: list[int] = []
    has_unfilled: bool = False
    schedules: list[str] = []
    due_in: float | None = None
    profiles: dict[str, tuple[float | None, int | None]] | None = None

    # From the claim
    claim: int | None = None
    now: float = 0
    again: bool = False
    blocked: bool = False
    gave_way: bool = False
    deferred: bool = False
    frees_in: float | None = None
    cursors: dict[str, str] = {}
    served: dict[str, str] | None = None
    cut: list[str] | None = None
    walked: float = 0
    lanes: int = 0
    heads: dict[str, int] | None = None


_decode = msgspec.json.Decoder(Report).decode


def read_report(parts: list[str]) -> Report:
    """The parts are JSON objects with different keys."""
    return _decode("{" + ",".join([part[1:-1] for part in parts]) + "}")
