"""The file formats of models, and the methods of `Function` that use them."""

import enum
from collections.abc import Callable
from typing import Any, NoReturn

from graphkit.device import require_device
from graphkit.files import FileName, user_path
from graphkit.graph import upward


class ModelFormat(enum.Enum):
    """The format of a model's file."""

    #: Under CNTK's name for its format, this is graphkit's own.
    CNTKv2 = 0
    ONNX = 1

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ValueError(f"format is C.ModelFormat.ONNX or C.ModelFormat.CNTKv2, not {value!r}.")


#: The callbacks that rebuild user functions, by `op_name`.
DESERIALIZERS: dict[str, Callable[..., Any]] = {}


class Saving:
    """A base of `Function`. The work is done by `graphkit.formats` and `graphkit.onnx`."""

    _with_dense_results: Callable[..., Any]

    def save(
        self,
        filename: FileName,
        format: ModelFormat | None = None,
        use_external_files_to_store_parameters: bool = False,
        *,
        opset: int | None = None,
        verify: Any = False,
    ) -> None:
        """Write the graph and its values. If that fails, an earlier file stays as it was.

        Without a `format`, a name that ends in `.onnx` means ONNX, and any other graphkit's own.

        The other arguments are for ONNX; graphkit's format is one file of any size. `opset` is 21
        by default. `verify=True` runs the file in onnxruntime on random data, and raises ValueError
        if the results differ. `verify` may also be the data to use.

        >>> model = C.layers.Dense(2)(C.input_variable(3))
        >>> model.save("scores.model")
        >>> model.save("scores.onnx")
        """
        if format is None:
            is_onnx = user_path(filename).suffix.lower() == ".onnx"
            format = ModelFormat.ONNX if is_onnx else ModelFormat.CNTKv2
        if ModelFormat(format) is ModelFormat.ONNX:
            external = use_external_files_to_store_parameters
            dense = self._with_dense_results()  # as onnxruntime's are
            upward.save_onnx(dense, filename, external, opset=opset, verify=verify)
        elif opset is None and verify is False:
            upward.save(self, filename)
        else:
            raise ValueError("opset and verify need a name in .onnx, or format=C.ModelFormat.ONNX.")

    @staticmethod
    def load(
        model: FileName | bytes, device: Any = None, format: ModelFormat = ModelFormat.CNTKv2
    ) -> Any:
        """A new graph from a saved model: the name of its file, or its bytes.

        The content tells whether it is graphkit's, CNTK's or ONNX. `ModelFormat.ONNX` insists.
        """
        require_device(device)
        return (upward.load_onnx if ModelFormat(format) is ModelFormat.ONNX else upward.load)(model)

    def restore(self, filename: FileName) -> None:
        """Take the parameters, constants and random state of a saved model that is built alike.

        >>> model = C.layers.Dense(2, init_bias=1)(C.input_variable(3))
        >>> model.save("best.model")
        >>> model.b.value = [7, 7]
        >>> model.restore("best.model")
        >>> model.b.value
        array([1., 1.], dtype=float32)
        """
        upward.restore(self, filename)

    @staticmethod
    def register_udf_deserialize_callback(op_name: str, callback: Callable[..., Any]) -> None:
        """Have `load` rebuild user functions of that `op_name` by `callback(inputs, name, state)`.

        It takes the place of their class's `deserialize`, and of any earlier callback.
        """
        if not callable(callback):
            raise TypeError(f"the callback must be a function, not {type(callback).__name__}.")
        DESERIALIZERS[op_name] = callback
