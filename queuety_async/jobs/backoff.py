"""How long a job waits after a failed attempt."""

import random
from typing import Literal, TypeAlias

Backoff: TypeAlias = Literal["exponential", "linear", "fixed"] | tuple[float, ...]

LONGEST = 3600.0
STEP = 10.0


def delay_after(attempt: int, backoff: Backoff) -> float:
    if backoff == "exponential":
        return min(2.0 ** min(attempt, 12), LONGEST) * random.uniform(0.75, 1)
    if backoff == "linear":
        return min(STEP * attempt, LONGEST)
    if backoff == "fixed":
        return STEP
    return backoff[min(attempt, len(backoff)) - 1]
