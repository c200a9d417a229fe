"""Internal: putting a model and its file of weights in the place of an older pair.

Two files cannot be replaced in one instant. So the new model first moves in with its weights under
a spare name, and only then are the old weights overwritten. At every moment, the model on disk
names weights that are its own.
"""

import glob
import secrets
import shutil
from pathlib import Path

import onnx

from graphkit.files import is_stream, put, replacing

_SPARE_DIGITS = 16


def weights_of(model: Path) -> Path:
    """The file for the weights that a model does not hold itself."""
    return model.with_name(f"{model.name}.data")


def move_in(draft: Path, target: Path) -> None:
    """Replace `target` by a draft, and its weights by the draft's if that has any."""
    if is_stream(target):
        if weights_of(draft).exists():
            raise ValueError(f"{target} is not a regular file, so no weights can lie beside it.")
        return put(draft, target)
    target = target.resolve()
    weights, stale = weights_of(target), []
    if weights_of(draft).exists():
        with replacing(weights, like=target) as path:
            shutil.move(weights_of(draft), path)
            if weights.exists():
                _move_in_with_spare_weights(draft, path, target)
    elif weights.is_file() and target.is_file() and weights.name.encode() in target.read_bytes():
        stale.append(weights)
    put(draft, target)
    # A save that was killed may have left spares too.
    stale += target.parent.glob(f"{glob.escape(weights.name)}.{'[0-9a-f]' * _SPARE_DIGITS}")
    for path in stale:
        path.unlink(missing_ok=True)


def _move_in_with_spare_weights(draft: Path, new_weights: Path, target: Path) -> None:
    spare = Path(f"{weights_of(target)}.{secrets.token_hex(_SPARE_DIGITS // 2)}")
    model = onnx.load_model(draft, format="protobuf", load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = spare.name
    with replacing(target) as interim:
        interim.write_bytes(model.SerializeToString())
        with replacing(spare, like=weights_of(target)) as path:
            shutil.copyfile(new_weights, path)  # onnx refuses weights with a second hard link
