"""Internal: names that a module of CNTK has only because it imports them.

Scripts import them from there all the same, or get them from `import *`.
"""

import importlib
import sys
from typing import Any

from graphkit.compat import internal, native

_LAYER_PARTS = (
    "BlockFunction Constant Function InferredDimension Parameter alias combine default_override_or "
    "get_default_override glorot_uniform np placeholder sigmoid slice softplus tanh times "
)
_POOLING = "PoolingType_Average PoolingType_Max "
_SANITIZERS = "get_data_type sanitize_axis sanitize_input sanitize_shape "
_NAMES = {
    "": _POOLING + _SANITIZERS + "C np numbers os sanitize_batch sys warnings",
    ".core": "DeviceKind cntk_py cpu np use_default_device",
    ".debugging": "CloneMethod UserFunction cntk_py output_variable sys user_function",
    ".eval": "MinibatchData evaluator use_default_device",
    ".io": "Record TraceLevel Value cntk_py get_trace_level np use_default_device",
    ".layers": _POOLING + "C",
    ".layers.blocks": _LAYER_PARTS,
    ".layers.higher_order_layers": "identity",
    ".layers.layers": _POOLING
    + "BlockFunction C Record batch_normalization convolution convolution_transpose dropout "
    "pooling reduce_mean reshape sequence splice sqrt times unpooling",
    ".layers.models": "C Dense Function Label PastValueWindow Stabilizer default_options",
    ".layers.sequence": _LAYER_PARTS
    + "ForwardDeclaration GRU LSTM RNNStep RNNUnit Record Stabilizer identity "
    "reconcile_dynamic_axes sequence splice",
    ".layers.typing": "Axis Record Variable np",
    ".learners": "NDArrayView asarray cntk_py np typemap",
    ".logging": "Variable cntk_py os sys time",
    ".losses": "Axis C CloneMethod Constant Function Parameter Variable np parameter softmax times",
    ".ops": _POOLING + _SANITIZERS + "Axis cntk_py default_override_or np use_default_device",
    ".ops.functions": "DeviceDescriptor Record Value Variable cntk_py cpu",
    ".ops.sequence": "Axis np",
    ".train": "MinibatchData cntk_py distributed sys use_default_device",
    ".train.training_session": "CheckpointConfig CrossValidationConfig DataUnit TestConfig "
    "minibatch_size_schedule sys",
    ".variables": "DeviceDescriptor NDArrayView default_override_or np",
}


def add_all() -> None:
    """Give each module its names."""
    graphkit = sys.modules["graphkit"]
    known: dict[str, Any] = {"C": graphkit}
    for name in ("numbers", "os", "sys", "time", "warnings"):
        known[name] = importlib.import_module(name)
    for source in (internal, native, graphkit.logging, graphkit.layers, graphkit):
        known |= vars(source)
    for path, text in _NAMES.items():
        module, names = sys.modules[f"graphkit{path}"], text.split()
        for name in names:
            vars(module).setdefault(name, known[name])
        if hasattr(module, "__all__"):
            vars(module)["__all__"] = list(dict.fromkeys([*module.__all__, *names]))
