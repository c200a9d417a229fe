"""This process's memory, as Linux counts it."""

from pathlib import Path


def _megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def resident_mb() -> float:
    """What it holds now."""
    return _megabytes("VmRSS:")


def peak_mb() -> float:
    """The most that it has held. `getrusage` would count the parent's peak too."""
    return _megabytes("VmHWM:")
