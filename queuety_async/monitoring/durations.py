"""Lengths of time as people read them."""

TIME_UNITS = ("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)


def duration(seconds: float) -> str:
    """A measured time, rounded."""
    for unit, size in TIME_UNITS:
        if seconds >= size:
            return f"{round(seconds / size, 1):g}{unit}"
    return f"{max(seconds, 0) * 1000:.0f}ms"


def period(seconds: float | None) -> str:
    """A time that someone has set, exactly."""
    for unit, size in TIME_UNITS:
        if seconds and seconds % size == 0:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds}s"
