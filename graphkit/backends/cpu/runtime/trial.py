"""Whether threads help a program of small kernels.

That depends on how far apart the cores are and on what else they run, and both change while a
program trains. Results are the same either way, so it tries the other way now and then.
"""

import math

#: In each period, it compares the quickest of a few runs one way with as many the other way.
_PERIOD, _RUNS = 128, 3


class Trial:
    """Chooses the way for each run from the times of earlier ones."""

    def __init__(self) -> None:
        self.uses_threads = True
        self._count, self._quickest = 0, [math.inf, math.inf]

    def record(self, seconds: float) -> None:
        """Note how long the latest run took."""
        count = self._count = (self._count + 1) % _PERIOD
        if 0 < count <= 2 * _RUNS:
            self._quickest[self.uses_threads] = min(self._quickest[self.uses_threads], seconds)
        if count == _RUNS:
            self.uses_threads = not self.uses_threads
        elif count == 2 * _RUNS:
            (alone, together), self._quickest = self._quickest, [math.inf, math.inf]
            self.uses_threads = together < alone
