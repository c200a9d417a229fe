"""Writes recorded.npz: small models as real CNTK saves them, with data and CNTK's results.

Run it with CNTK 2.7, and so with Python 3.6.
"""

import json
import re
import tempfile
from pathlib import Path

import cntk as C
import numpy as np
from scipy.sparse import csr_matrix

L, S = C.layers, C.sequence
rng = np.random.RandomState(0)
BATCH = C.Axis.default_batch_axis()


def x(*shape, **options):
    return C.input_variable(shape, **options)


def seq(*shape, **options):
    return S.input_variable(shape, **options)


def weights(*shape, dtype=np.float32):
    return C.parameter(init=rng.randn(*shape).astype(dtype))


def fixed(*shape):
    return C.constant(rng.rand(*shape).astype(np.float32) + 0.1)


def twice(build, operand):
    return build(operand, operand)


def saved(function):
    with tempfile.TemporaryDirectory() as folder:
        function.save(folder + "/model")
        return Path(folder, "model").read_bytes()


def loaded(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").write_bytes(data)
        return C.load_model(folder + "/model")


def edited(function, **fields):
    """A file with what only converted models have: other last bytes for these fields."""
    data = saved(function)
    for key, ending in fields.items():
        (found,) = re.finditer(b"\n%c%s\x12(.)" % (len(key), key.encode()), data, re.S)
        end = found.end() + ord(found.group(1))
        data = data[: end - len(ending)] + bytes(ending) + data[end:]
    return data


def two_outputs():
    dense = L.Dense(3, name="shared")
    pair = C.BlockFunction("Pair", "pair")(lambda a, b: (dense(a) + b, a * b))
    first = x(3, name="näme 中")
    result = pair(dense(first), x(3, name="second"))
    return C.combine([result[1], result[0], C.relu(first, name="relu")], name="all")


def attending_decoder():
    attention, cell = L.AttentionModel(3), L.LSTM(3)
    encoded = L.Recurrence(L.GRU(3))(seq(2, sequence_axis=C.Axis("source")))
    h, c = C.placeholder(), C.placeholder()
    earlier = S.past_value(h)
    state = cell(earlier, S.past_value(c), C.splice(seq(4), attention(encoded, earlier)))
    state = C.combine(state.outputs).replace_placeholders({h: state[0], c: state[1]})
    return C.combine([state[0]])


def checkpoint():
    image, label = x(2, 4, 4, name="image"), x(3, name="label")
    layers = [L.Convolution2D(3, 2), L.BatchNormalization(map_rank=1), L.Dense(3, name="scores")]
    scores = L.Sequential(layers)(image)
    criterion = C.cross_entropy_with_softmax(scores, label), C.classification_error(scores, label)
    trainer = C.Trainer(scores, criterion, [C.sgd(scores.parameters, 0.1)])
    trainer.train_minibatch({image: data_for(image), label: np.eye(3, dtype=np.float32)})
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_checkpoint(folder + "/model")
        ARRAYS["learners/file"] = np.frombuffer(Path(folder, "model.ckp").read_bytes(), "u1")
        return Path(folder, "model").read_bytes()


UNARY = "abs acos asin asinh atan atanh cos cosh elu exp log negate reciprocal relu sigmoid sin"
UNARY += " sinh softmax sqrt stop_gradient straight_through_impl tan tanh hardmax ones_like"
BINARY = "plus minus element_times element_divide pow log_add_exp equal not_equal less less_equal"
BINARY += " greater greater_equal element_max cosine_distance squared_error binary_cross_entropy"
REDUCTIONS = "sum mean max min prod log_sum_exp l2"
SLICES = [(1, 0), (0, -1), (1, -1), (0, 2), (1, 3), (1, 2), (-2, 0), (-3, -1), (0, 1), (-1, 0)]


def each(names, *operands, prefix=""):
    return C.combine([getattr(C, prefix + name)(*operands) for name in names.split()])


MODELS = {
    "unary": lambda: each(UNARY, x(2, 3)),
    "binary": lambda: each(BINARY, x(3), x(3)),
    "reductions": lambda: each(REDUCTIONS, x(2, 3, 4), [0, 2], False, prefix="reduce_"),
    "reduce_batch": lambda: C.reduce_mean(x(2, 3, 4), [0, BATCH]),
    "reduce_all": lambda: C.reduce_mean(seq(2, 3), C.Axis.all_axes()),
    "argmax": lambda: C.argmax(x(2, 3)) + C.argmin(x(2, 3), 0),
    "clip_select": lambda: C.element_select(C.round(x(5)), C.clip(x(5), 0.3, 0.6), x(5)),
    "softmax_axis": lambda: C.softmax(x(2, 3, 4) * weights(4), axis=1),
    "slices": lambda: C.slice(x(3, 4, 5), [0, 2], [1, 0], [3, -1], [1, 2])[:, 1:],
    "reshapes": lambda: C.expand_dims(C.reshape(x(2, 3, 4), (-1, 2), 1, 3), -1),
    "squeeze": lambda: C.squeeze(x(1, 3, 1), 0) + C.squeeze(x(1, 2)),
    "transposes": lambda: C.swapaxes(C.transpose(x(2, 3, 4), (1, 2, 0)), 0, 1),
    "splices": lambda: C.splice(C.splice(x(2, 3), x(3), axis=0), x(3, 3), axis=-3),
    "pads": lambda: C.pad(C.pad(x(2, 3), [(1, 0), (2, 1)], 1), [(0, 1), (2, 0)], 0, 2.5),
    "one_hot": lambda: C.one_hot(C.floor(x(2, 3) * 4), 4, axis=1),
    "gather": lambda: C.gather(weights(4, 3), C.floor(x(2) * 4)),
    "gather_axis": lambda: C.gather(x(4, 3, 2, dynamic_axes=[]), x(2, dynamic_axes=[]) * 3, 1),
    "top_k": lambda: C.top_k(x(4, 5), 2, axis=0),
    "eye_like": lambda: C.eye_like(x(3), False),
    "batch_axis": lambda: C.to_batch(C.unpack_batch(x(3)) * 2),
    "float64": lambda: C.times(x(3, dtype=np.float64), weights(3, 2, dtype=np.float64)),
    "cast": lambda: C.cast(x(3), np.float64),
    "products": lambda: C.times_transpose(C.times(x(2, 3), weights(2, 3, 4)), weights(5, 4)),
    "sparse": lambda: L.Embedding(3)(seq(6, is_sparse=True)),
    "free_lengths": lambda: L.MaxPooling((2, 2), 2)(L.Convolution2D(3, 4)(x(2, -3, -3))),
    "convolution": lambda: C.convolution(
        weights(4, 2, 3, 2), x(4, 7, 6), (2, 1), auto_padding=[False, True, False], groups=2
    ),
    "no_channels": lambda: L.Convolution2D(3, 4, pad=True, reduction_rank=0)(x(7, 6)),
    "transposed": lambda: L.ConvolutionTranspose2D(3, 2, strides=2, pad=True, output_shape=(8, 7))(
        x(3, 4, 4)
    ),
    "average": lambda: C.pooling(x(2, 5, 6), 1, (3, 2), (2, 1), [False, True, False], False, True),
    "ceil_pooling": lambda: C.pooling(x(2, 5, 6), 0, (2, 2), (2, 2), ceil_out_dim=True),
    "global_pooling": lambda: L.GlobalAveragePooling()(x(2, 3, 4)),
    "unpooling": lambda: twice(
        lambda a, b: C.unpooling(C.pooling(a, 0, (2, 3), (2, 3)), b, 0, (2, 3), (2, 3)), x(2, 4, 6)
    ),
    "roipooling": lambda: C.roipooling(
        x(2, 6, 6), C.floor(x(2, 4)) + np.float32([0, 1, 4, 5]), 0, (2, 3), 1
    ),
    "crop": lambda: C.crop_manual(x(2, 6, 7), x(2, 3, 3), 1, 2),
    "crop_automatic": lambda: twice(
        lambda a, b: C.crop_automatic(a, L.Convolution2D(3, 2)(b)), x(2, 5, 6)
    ),
    "response_normalization": lambda: C.local_response_normalization(x(5, 3, 3), 1, 1, 0.1, 0.75),
    "batch_normalization": lambda: C.batch_normalization(
        x(2, 3), *[fixed(2, 3) for _ in range(4)], False, epsilon=0.1, running_count=C.constant(3)
    ),
    "top_2_error": lambda: C.classification_error(x(4), C.hardmax(x(4)), topN=2),
    "negative_samples": lambda: C.cosine_distance_with_negative_samples(x(4), x(4), 1, 2),
    "ndcg": lambda: C.ndcg_at_1(x(1), C.ceil(x(1) * 3), C.floor(x(1))),
    "edit_distance": lambda: C.edit_distance_error(seq(3), seq(3), 3, 1, 2, True, [1]),
    "ctc": lambda: C.forward_backward(C.labels_to_graph(C.hardmax(seq(3) * [1, 1, 0])), seq(3), 2),
    "sequence_slices": lambda: C.combine([S.slice(seq(2), *bounds) for bounds in SLICES]),
    "differences": lambda: twice(lambda a, b: S.slice(a, 1, 0) - S.slice(b, 0, -1), seq(3)),
    "whole_sequences": lambda: S.reduce_sum(S.softmax(seq(3)) * seq(3)) + S.reduce_max(seq(3)),
    "gather_scatter": lambda: twice(
        lambda a, b: S.scatter(S.gather(seq(3), a), b), 1 - S.is_first(seq(1))
    ),
    "gather_one": lambda: twice(lambda a, b: S.gather(a, S.is_last(b), (0, 1)), seq(3)),
    "unpack": lambda: S.unpack(seq(3), -1, name="padded"),
    "to_sequence": lambda: C.to_sequence(x(4, 3), C.ceil(x()) * 4),
    "to_sequence_like": lambda: twice(
        lambda a, b: C.to_sequence_like(S.unpack(a, 0, True), b), seq(3)
    ),
    "delays": lambda: S.future_value(S.past_value(seq(3), x(3)), 0.5, 2),
    "sequential_convolution": lambda: L.SequentialConvolution((2, 2), 4)(seq(2, 5)),
    "lstm": lambda: L.Recurrence(L.LSTM(3, 4, use_peepholes=True), return_full_state=True)(seq(2)),
    "backward_fold": lambda: L.Fold(L.GRU(3), go_backwards=True)(seq(2)),
    "running_sum": lambda: L.Recurrence(C.plus)(seq(2)),
    "unfold": lambda: L.UnfoldFrom(L.Dense(3), length_increase=1.5)(x(3), seq(2)),
    "attention": attending_decoder,
    "two_outputs": two_outputs,
    "checkpoint": checkpoint,
    "old_sigmoid": lambda: edited(C.tanh(x(2, 3)), op=[1]),
    "old_sum_all": lambda: edited(C.tanh(x(2, 3)), op=[18]),
    "old_log_softmax": lambda: edited(C.tanh(x(2, 3)), op=[51]),
    "old_pass": lambda: edited(C.tanh(x(2, 3)), op=[56]),
    "old_squared_error": lambda: edited(x(2, 3) + x(2, 3), op=[34]),
    "old_cross_entropy": lambda: edited(x(2, 4) + x(2, 4), op=[35]),
    "old_error": lambda: edited(x(3) + x(3), op=[36]),
    "margins_convolution": lambda: edited(
        C.convolution(weights(4, 2, 3, 3), x(2, 7, 6), (2, 2), auto_padding=[False]),
        lowerPad=[1, 2, 0],
        upperPad=[2, 0, 0],
    ),
    "margins_maximum": lambda: edited(
        C.pooling(x(4, 5), 0, (3, 3), (2, 2)), lowerPad=[1], upperPad=[1]
    ),
    "margins_average": lambda: edited(
        C.pooling(x(4, 5), 1, (3, 3), (2, 2)), lowerPad=[1], upperPad=[1]
    ),
}


class Doubling(C.ops.functions.UserFunction):
    def infer_outputs(self):
        return [C.output_variable((2,), np.float32, [BATCH])]

    def serialize(self):
        return {}


#: Files for which CNTK's CPU build has no results, or no repeatable ones.
FILES = {
    "float16": lambda: x(2, dtype=np.float16) * C.parameter(init=np.float16([1.5, -2.25])),
    "inferred": lambda: C.times(x(-1), weights(4, 2)),
    "open": lambda: C.reduce_sum(C.reshape(C.placeholder(name="gap"), (2, -1), 0, 1), 0),
    "dropout": lambda: C.dropout(x(1000, needs_gradient=True), 0.25),
    "random": lambda: C.combine(
        C.random.uniform(1000, low=2, high=3), C.random.normal_like(x(1000), 5, 2)
    ),
    "rnn_stack": lambda: C.optimized_rnnstack(
        seq(3), C.parameter((-1, -1), C.normal(1)), 4, 2, True, "gru"
    ),
    "user_function": lambda: C.user_function(Doubling([x(2)])),
}


def data_for(variable):
    shape = tuple(6 if length < 0 else length for length in variable.shape)

    def draw(*count):
        if variable.is_sparse:
            return np.eye(shape[0], dtype=variable.dtype)[rng.randint(shape[0], size=count)]
        return rng.rand(*count, *shape).astype(variable.dtype)

    if len(variable.dynamic_axes) > 1:
        return [draw(steps) for steps in (4, 3, 5)]
    return draw(3) if variable.dynamic_axes else draw()


def store(key, value):
    """A batch of sequences takes a key for each."""
    if isinstance(value, list):
        ARRAYS.update({f"{key}.{k}": item for k, item in enumerate(value)})
    else:
        ARRAYS[key] = value


def record(name, made):
    data = made if isinstance(made, bytes) else saved(made)
    model = loaded(data)
    feed = {argument: data_for(argument) for argument in model.arguments}
    for k, argument in enumerate(model.arguments):
        store(f"{name}/in.{k}", feed[argument])
        if argument.is_sparse:
            feed[argument] = [csr_matrix(rows) for rows in feed[argument]]
    results = model.eval(feed)
    for k, output in enumerate(model.outputs):
        store(f"{name}/out.{k}", results[output] if len(model.outputs) > 1 else results)
    described = {
        "arguments": [[v.uid, v.name, v.shape, v.is_sparse] for v in model.arguments],
        "parameters": [[v.uid, v.name, v.shape] for v in model.parameters],
        "outputs": [[v.name, v.shape, len(v.dynamic_axes)] for v in model.outputs],
    }
    ARRAYS[name + "/file"] = np.frombuffer(data, "u1")
    ARRAYS[name + "/description"] = np.array(json.dumps(described))


ARRAYS = {}
if __name__ == "__main__":
    for name, build in MODELS.items():
        record(name, build())
    for name, build in FILES.items():
        ARRAYS[name + "/file"] = np.frombuffer(saved(build()), "u1")
    np.savez_compressed(str(Path(__file__).with_name("recorded.npz")), **ARRAYS)
