"""Internal: the classes and constants of `cntk_py`. The classes are graphkit's own."""

import enum
from typing import Any

import numpy as np

from graphkit import ops
from graphkit.axis import Axis, FreeDimension, InferredDimension
from graphkit.device import DeviceDescriptor, DeviceKind
from graphkit.distributed import DistributedLearner
from graphkit.eval.evaluator import Evaluator
from graphkit.graph.data import NDArrayView, Value
from graphkit.graph.function import Function
from graphkit.graph.nodes import Constant, Parameter, Variable
from graphkit.graph.run.evaluation import BackPropState
from graphkit.io import MinibatchData, MinibatchSource, StreamConfiguration, StreamInformation
from graphkit.learners import Learner
from graphkit.logging import TraceLevel
from graphkit.train import DataUnit, Trainer, TrainingSession

__all__ = [
    "Axis",
    "BackPropState",
    "Constant",
    "DataType_Double",
    "DataType_Float",
    "DataType_Float16",
    "DataUnit_Minibatch",
    "DataUnit_Sample",
    "DataUnit_Sweep",
    "DeviceDescriptor",
    "DeviceKind_CPU",
    "DeviceKind_GPU",
    "DistributedLearner",
    "Evaluator",
    "FreeDimension",
    "Function",
    "InferredDimension",
    "Learner",
    "MinibatchData",
    "MinibatchSource",
    "NDArrayView",
    "Parameter",
    "PoolingType_Average",
    "PoolingType_Max",
    "StreamConfiguration",
    "StreamInformation",
    "TraceLevel_Error",
    "TraceLevel_Info",
    "TraceLevel_Warning",
    "Trainer",
    "TrainingSession",
    "Value",
    "Variable",
    "input_variable",
]


class DataType(enum.IntEnum):
    """CNTK's number for a dtype. It can be given wherever a dtype can."""

    float32 = 1
    float64 = 2
    float16 = 4

    @property
    def dtype(self) -> np.dtype:
        """What NumPy takes it for."""
        return np.dtype(self.name)


DataType_Float, DataType_Double = DataType.float32, DataType.float64
DataType_Float16 = DataType.float16
DataUnit_Sample, DataUnit_Minibatch = DataUnit.sample, DataUnit.minibatch
DataUnit_Sweep = DataUnit.sweep
DeviceKind_CPU, DeviceKind_GPU = DeviceKind.CPU, DeviceKind.GPU
PoolingType_Max, PoolingType_Average = ops.MAX_POOLING, ops.AVG_POOLING
TraceLevel_Error, TraceLevel_Warning = TraceLevel.Error, TraceLevel.Warning
TraceLevel_Info = TraceLevel.Info


def input_variable(shape: Any, *others: Any) -> Variable:
    """`(shape, [is_sparse], dtype, [needs_gradient], [name], [dynamic_axes])`, in that order.

    The dynamic axes end with the batch axis. By default there is a sequence axis too.
    """
    given = list(others)

    def taken(kind: Any, default: Any) -> Any:
        return given.pop(0) if given and isinstance(given[0], kind) else default

    is_sparse, code, needs_gradient = taken(bool, False), taken(int, None), taken(bool, False)
    name = taken(str, "")
    axes = taken((list, tuple), Axis.default_input_variable_dynamic_axes()[::-1])
    if given or code is None:
        raise TypeError(
            "cntk_py.input_variable takes a shape, is_sparse, a DataType, needs_gradient, a name "
            f"and dynamic axes, in that order, not {others!r}."
        )
    return Variable(shape, DataType(code), needs_gradient, is_sparse, axes[::-1], name)
