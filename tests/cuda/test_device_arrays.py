"""Inputs and results that stay on the GPU."""

import copy
import ctypes
import gc
import pickle

import ml_dtypes
import numpy as np
import pytest
from cuda.core.utils import StridedMemoryView

import graphkit as C
from graphkit.backends.cuda import converting, devices
from graphkit.backends.cuda.libraries import driver
from graphkit.backends.cuda.runtime import hardware, transfers
from graphkit.graph.data.device_values import DeviceValue

assert_equal = np.testing.assert_array_equal


class Library:
    """Another library, with a stream of its own. It waits for nothing unless it is asked to."""

    def __init__(self, number=0):
        self.gpu, self.kept = hardware.open_gpu(number), []
        self.stream = self.call("cuStreamCreate", driver.STREAM_NON_BLOCKING)

    def call(self, *arguments):
        with self.gpu.current():
            return driver.call(*arguments)

    def _pinned(self, like):
        with self.gpu.current():
            self.kept.append(memory := self.gpu.memory.pinned(like.nbytes))
        return memory.handle, over(memory.handle, like)

    def write(self, address, array):
        source, view = self._pinned(array)
        view[...] = array
        self.call("cuMemcpyHtoDAsync", address, source, array.nbytes, self.stream)

    def start_reading(self, address, like):
        target, view = self._pinned(like)
        self.call("cuMemcpyDtoHAsync", target, address, like.nbytes, self.stream)
        return view

    def read(self, address, like):
        view = self.start_reading(address, like)
        self.wait()
        return view.copy()

    def wait(self):
        self.call("cuStreamSynchronize", self.stream)


def over(address, like):
    return np.ndarray(like.shape, like.dtype, (ctypes.c_char * like.nbytes).from_address(address))


class Foreign:
    """That library's copy of `array`, or a view of the copy."""

    def __init__(self, array, view=lambda x: x, number=0):
        self.library = Library(number)
        with self.library.gpu.current():
            self.memory = self.library.gpu.allocate(array.nbytes)
        self.library.write(self.memory.handle, array)
        self._view = lambda: view(over(self.memory.handle, array))


class ThroughInterface(Foreign):
    @property
    def __cuda_array_interface__(self):
        return self._view().__array_interface__


class ThroughDlpack(Foreign):
    def __dlpack_device__(self):
        return 2, self.library.gpu.number

    def __dlpack__(self, stream, **_):
        written = self.library.call("cuEventCreate", driver.EVENT_WITHOUT_TIME)
        self.library.call("cuEventRecord", written, self.library.stream)
        self.library.call("cuStreamWaitEvent", stream, written, 0)
        capsule = self._view().__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule


either_way = pytest.mark.parametrize("wrap", [ThroughInterface, ThroughDlpack])


@either_way
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_device_arrays_are_inputs(wrap, dtype, gpu):
    f, data = C.input_variable(3) * 2, np.arange(6, dtype=dtype).reshape(2, 3)
    for device in (gpu, gpu, gpu, C.cpu()):
        data += 1
        assert_equal(f.eval(wrap(data), device=device), 2 * data)
    with C.debugging.use_backend("reference"):
        assert_equal(f.eval(wrap(data)), 2 * data)


VIEWS = {
    "whole": lambda x: x,
    "gaps": lambda x: x[:, 1::2],
    "turned": np.transpose,
    "backwards": lambda x: x[::-1, ::-3],
}


@either_way
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_small_array_in_any_layout(wrap, view, gpu):
    data = np.arange(12, dtype="f").reshape(2, 6)
    f = C.input_variable(view(data).shape[1]) * 2
    assert_equal(f.eval(wrap(data, view), device=gpu), 2 * view(data))


@either_way
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
def test_a_large_array_never_visits_the_host(wrap, view, dtype, simulator, gpu, rng, monkeypatch):
    monkeypatch.setattr(converting, "_LEAST_BYTES", 100)
    data = rng.integers(256, size=(20, 30)).astype(dtype)
    found = (C.input_variable(view(data).shape[1]) * 2).eval(wrap(data, view), None, gpu, False)
    assert not simulator.calls["bytes down"]
    assert_equal(found.asarray(), 2 * view(data).astype("f"), strict=True)


def test_numbers_that_do_not_fit_are_refused_as_on_the_host(gpu, monkeypatch):
    monkeypatch.setattr(converting, "_LEAST_BYTES", 0)
    index = C.input_variable(1)
    with pytest.raises(ValueError, match="used as an index"):
        C.gather(C.constant(1, (9, 2)), index).eval(
            ThroughDlpack(np.array([[2**24 + 1]])), device=gpu
        )
    with pytest.raises(ValueError, match="300"):
        (C.input_variable(1, np.int8) + 1).eval(ThroughDlpack(np.array([[300]])), device=gpu)
    with pytest.raises(ValueError, match=r"shape \(1, 2\)"):
        (index + 1).eval(ThroughDlpack(np.ones((1, 2), "f")), device=gpu)


@either_way
def test_an_input_may_be_overwritten_as_soon_as_the_call_returns(wrap, gpu):
    given = wrap(data := np.ones((2, 3), "f"))
    found = (C.input_variable(3) * 2).eval(given, device=gpu, as_numpy=False)
    given.library.write(given.memory.handle, 0 * data)
    given.library.wait()
    assert_equal(found, 2 * data)


def test_an_input_through_dlpack_does_not_wait_for_the_step_before(simulator, gpu):
    f, data = C.input_variable(3) * 2, np.ones((2, 3), "f")
    assert_equal([f.eval(data, device=gpu, as_numpy=False) for _ in range(3)], [2 * data] * 3)
    given, before = [ThroughDlpack(data), ThroughDlpack(2 * data)], simulator.clock
    found = [f.eval(x, device=gpu, as_numpy=False) for x in given]
    assert simulator.clock == before
    assert_equal(found, [2 * data, 4 * data])


def test_arrays_of_another_gpu(simulator, gpu):
    f, data = C.input_variable(3) * 2, np.ones((2, 3), "f")
    there = f.eval(ThroughDlpack(data), device=C.gpu(1), as_numpy=False)
    assert there.device == C.gpu(1)
    assert_equal(f.eval(there, device=gpu), 4 * data)


@pytest.mark.parametrize("width", [3, 20_000])
def test_results_outlast_later_calls_and_are_fed_back_on_the_gpu(width, simulator, gpu):
    f, values = C.input_variable(width) + 1, [np.zeros((2, width), "f")]
    for _ in range(5):
        values.append(f.eval(values[-1], device=gpu, as_numpy=False))
    assert (values[-1].shape, values[-1].dtype, values[-1].device) == ((2, width), np.float32, gpu)
    assert not simulator.calls["bytes down"]
    assert simulator.calls["bytes up"] < values[0].nbytes + 2000
    for number, value in enumerate(values):
        assert_equal(value, np.full((2, width), number))
    assert_equal(f.eval(values[-1], device=C.cpu()), np.full((2, width), 6))


def test_the_memory_of_dropped_results_is_used_again(simulator, gpu):
    f, value = C.input_variable(3) + 1, np.zeros((2, 3), "f")
    for number in range(9):
        value = f.eval(value, device=gpu, as_numpy=False)
        if number == 2:
            simulator.calls.clear()
    assert not simulator.calls["cuMemAlloc"] and not simulator.calls["cuCtxSynchronize"]
    assert_equal(value, np.full((2, 3), 9))


def test_spare_memory_is_given_up_before_the_gpu_is_full(simulator, gpu, monkeypatch):
    f = C.input_variable(1000) + 1
    results = [f.eval(np.zeros((1, 1000), "f"), device=gpu, as_numpy=False) for _ in range(9)]
    monkeypatch.setattr(simulator, "capacity", sum(map(len, simulator.memory.values())))
    del results
    assert_equal((C.input_variable(1) * 2).eval([[4]], device=gpu), [[8]])


def address_by_interface(value):
    interface = value.__cuda_array_interface__
    assert (interface["shape"], interface["typestr"]) == (value.shape, "<f4")
    return interface["data"][0], value


def address_by_dlpack(value):
    view = StridedMemoryView.from_dlpack(value, -1)
    assert (view.shape, view.dtype, view.device_id) == (value.shape, np.float32, 0)
    assert view.is_device_accessible
    return view.ptr, view


def address_by_old_dlpack(value):
    capsule = value.__dlpack__(stream=1)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    assert (ctypes.c_int * 3).from_address(tensor + 8)[:] == [2, 0, 2]  # CUDA, GPU 0, two axes
    return ctypes.c_void_p.from_address(tensor).value, capsule


@pytest.mark.parametrize("take", [address_by_interface, address_by_dlpack, address_by_old_dlpack])
def test_another_library_takes_a_result(take, gpu):
    f, data, library = C.input_variable(3) * 2, np.ones((2, 3), "f"), Library()
    address, holder = take(f.eval(data, device=gpu, as_numpy=False))
    assert_equal(library.read(address, data), 2 * data)
    gc.collect()
    assert_equal(f.eval(5 * data, device=gpu, as_numpy=False), 10 * data)
    last = library.start_reading(address, data)
    del holder  # while the library's stream has still to read it
    for value in [f.eval(7 * data, device=gpu, as_numpy=False) for _ in range(3)]:
        assert_equal(value, 14 * data)
    library.wait()
    assert_equal(last, 2 * data)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.int64, bool])
def test_dlpack_there_and_back_in_other_dtypes(dtype, gpu, monkeypatch):
    monkeypatch.setattr(converting, "_LEAST_BYTES", 0)
    x, data = C.input_variable(3), np.float32([[1, 0, 1]])
    result = devices.cast(devices.wrapped((x + 0).eval(data, None, gpu, False)), np.dtype(dtype))
    view = StridedMemoryView.from_dlpack(DeviceValue(result), -1)
    assert view.dtype == dtype
    assert_equal((x * 2).eval(view, device=gpu), 2 * data)


def test_what_another_library_writes_into_a_result_is_seen(gpu):
    f, data, library = C.input_variable(3) * 2, np.ones((2, 3), "f"), Library()
    address, value = address_by_interface(f.eval(data, device=gpu, as_numpy=False))
    library.write(address, 3 * data)
    assert_equal(f.eval(value, device=gpu), 6 * data)
    library.write(address, 4 * data)
    assert_equal(value, 4 * data)


def test_a_result_is_a_value_like_any_other(gpu):
    x, data = C.input_variable(3), np.arange(6, dtype="f").reshape(2, 3)
    value = (x * 2).eval(data, device=gpu, as_numpy=False)
    assert isinstance(value, C.Value) and len(value) == 2 and not value.is_sparse
    twins = value.deep_clone(), copy.deepcopy(value), pickle.loads(pickle.dumps(value))
    for found in (*twins, value.as_sequences(x), value.data, C.Value.create(x, value)):
        assert_equal(found, 2 * data)
    with pytest.raises(ValueError, match="read-only"):
        value.data.copy_from(data)
    with pytest.raises(BufferError, match="asarray"):
        value.__dlpack__(dl_device=(1, 0))
    assert (x * 2).eval(data[:0], device=gpu, as_numpy=False).asarray().shape == (0, 3)
    assert C.reduce_sum(x, C.Axis.all_axes()).eval(data, None, gpu, False).asarray() == 15


def test_gradients_stay_on_the_gpu(simulator, gpu):
    x, w = C.input_variable(2), C.parameter(2, init=1)
    f, data = w * x, np.float32([[1, 2], [10, 20]])
    gradient = f.grad(data, [w], device=gpu, as_numpy=False)
    assert gradient.device == gpu
    with C.device.running_on(gpu):
        C.sgd([w], 1).update({w: gradient}, 1)
    assert not simulator.calls["bytes down"]
    assert_equal(w.value, [-10, -21])
    state, values = f.forward(data, None, f.outputs, gpu, as_numpy=False)
    (found,) = f.backward(state, values, [w], as_numpy=False).values()
    assert found.device == values[f.output].device == gpu
    assert_equal(found, (data * data).sum(0) * w.value)


def test_sequences_stay_on_the_gpu_if_they_are_equally_long(simulator, gpu, rng):
    x, data = C.sequence.input_variable(999), rng.integers(9, size=(2, 9, 999)).astype("f")
    f = x + C.sequence.past_value(x)
    value = f.eval(f.eval(ThroughDlpack(data), None, gpu, False), None, gpu, False)
    assert value.device == gpu and value.shape == data.shape
    assert_equal(value.as_sequences(), f.eval(f.eval(data)))
    simulator.calls.clear()
    (x * 2).eval(value, None, gpu, False)
    assert simulator.calls["bytes down"] + simulator.calls["bytes up"] < data.nbytes / 4
    ragged = f.eval([data[0], data[1, :2]], None, gpu, False)
    assert ragged.device == C.cpu()
    assert_equal(ragged, f.eval([data[0], data[1, :2]], as_numpy=False))


def test_arrays_larger_than_the_pinned_memory(gpu, rng, monkeypatch):
    for name, size in (("PIECE", 5000), ("MOST", 2**14), ("MAX_DIRECT", 2000)):
        monkeypatch.setattr(transfers, f"_{name}_BYTES", size)
    x, y = C.input_variable(9001), C.input_variable(9001)
    w = C.parameter(init=rng.integers(9, size=9001).astype("f"))
    f, data = x * w + y, rng.integers(9, size=(3, 2, 9001)).astype("f")
    found = [f.eval({x: a, y: ThroughDlpack(a)}, None, gpu, False) for a in data]
    assert_equal(found, data * w.value + data)
