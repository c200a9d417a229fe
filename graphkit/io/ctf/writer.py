"""Writing CNTK's text format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkit.io.user_data import plain
from graphkit.ir import is_number


def sequence_to_cntk_text_format(seq_idx: int, alias_tensor_map: Mapping[str, Any]) -> str:
    """The lines of one sequence, without a final line break.

    `alias_tensor_map` gives each field's steps: arrays if dense, `{index: value}` dicts if sparse.
    """
    fields = [(name, plain(steps, name)) for name, steps in sorted(alias_tensor_map.items())]
    lines = []
    for step in range(max((len(steps) for _, steps in fields), default=0)):
        parts = [f"|{name} {_values(steps[step])}" for name, steps in fields if step < len(steps)]
        lines.append(f"{seq_idx}\t{' '.join(parts)}")
    return "\n".join(lines)


def _values(step: Any) -> str:
    if isinstance(step, Mapping):
        return " ".join(f"{index}:{_values(value)}" for index, value in sorted(step.items()))
    values = np.ravel(step)
    if not is_number(values.dtype):
        raise ValueError(f"a step must be numbers or an {{index: value}} dict, not {step!r}.")
    return " ".join(map(str, values.astype(int) if values.dtype == bool else values))
