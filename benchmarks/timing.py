"""How long a call takes."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def median_seconds(call: Callable[[], Any], duration: float) -> float:
    """The median time of the calls that fit in `duration` seconds, and of at least one."""
    times: list[float] = []
    end = time.perf_counter() + duration
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
