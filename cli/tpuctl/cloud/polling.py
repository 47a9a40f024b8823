"""Asking again until something slow is done."""

import math
import time
from collections.abc import Iterator


def polls(longest_pause: float, seconds: float = math.inf) -> Iterator[int]:
    """Counts from 0, with ever longer pauses between. The last comes once the time is up."""
    deadline, pause, number = time.monotonic() + seconds, 0.25, 0
    while True:
        yield number
        if time.monotonic() > deadline:
            return
        time.sleep(pause := min(pause * 2, longest_pause))
        number += 1
