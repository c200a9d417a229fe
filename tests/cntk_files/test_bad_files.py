"""Damaged, hostile and unsupported files."""

import sys

import numpy as np
import pytest

import graphkit as C
from graphkit.cntk_files import is_cntk_file
from graphkit.cntk_files.messages import Dictionary

from .samples import block, field, node, recorded_file, records, written

NEGATE, PLUS, REDUCE, COMBINE, STACK, LATTICE = 0, 19, 39, 44, 49, 90


def test_telling_files_apart():
    assert is_cntk_file(recorded_file("lstm")[:8])
    assert not any(map(is_cntk_file, [b"", b"PK\x03\x04\x14\0\0\0", b"\x08\x04\x12\x04CNTK"]))


def test_the_learners_of_a_checkpoint_are_no_model():
    with pytest.raises(ValueError, match=r"file without '\.ckp'"):
        C.load_model(recorded_file("learners"))


def test_everything_unsupported_is_in_one_message():
    data = written(
        node("a", LATTICE, "x"),
        node("b", LATTICE, "a_Output_0"),
        node("c", REDUCE, "inner", reductionOpName="Any"),
        block("d", "c", {"inner": "b_Output_0"}),
        node("e", 500, "d_Output_0"),
    )
    listed = r"LatticeSequenceWithSoftmax \(2 times\); op 500; the reduction 'Any'\.$"
    with pytest.raises(ValueError, match=listed):
        C.load_model(data)


def test_a_user_function_is_named_and_not_imported():
    data = recorded_file("user_function").replace(b"__main__", b"tabnanny")
    with pytest.raises(ValueError, match=r"the user function 'tabnanny\.Doubling'"):
        C.load_model(data)
    assert "tabnanny" not in sys.modules


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("a", PLUS, "x", "a_Output_0")], "cycle that passes through no delay"),
        ([node("a", NEGATE, "b_Output_0"), node("b", PLUS, "x", "a_Output_0")], "no delay"),
        ([node("a", COMBINE, "p"), block("b", "a", {"p": "b_Output_0"})], "no delay"),
        ([block("a", "a", {"p": "x"})], "inside a block and outside"),
        ([node("a", NEGATE, "y")], "variable 'y', which is not in it"),
        ([node("a", NEGATE, "x"), node("b", NEGATE, "a_Output_1")], "output 'a_Output_1'"),
        ([node("a", NEGATE, "x"), node("a", NEGATE, "x")], "same uid"),
        ([node("a", PLUS, "x")], "damaged"),
        ([node("a", STACK, "x", "x", numLayers=10**12)], "more than 100 layers"),
    ],
)
def test_impossible_graphs(nodes, message):
    with pytest.raises(ValueError, match=message):
        C.load_model(written(*nodes))


def test_a_long_chain_needs_no_recursion():
    chain = [node(f"n{k + 1}", NEGATE, f"n{k}_Output_0") for k in range(3000)]
    model = C.load_model(written(node("n0", NEGATE, "x"), *chain))
    with C.debugging.use_backend("reference"):
        assert model.eval(np.float32([1, 2])).tolist() == [-1, -2]


def nested(depth):
    blocks = [block(f"b{k + 1}", f"b{k}", {f"p{k}": f"p{k + 1}"}) for k in range(depth - 1)]
    last = depth - 1
    return written(node("b0", NEGATE, "p0"), *blocks, block("top", f"b{last}", {f"p{last}": "x"}))


def test_nesting_has_a_limit():
    assert C.load_model(nested(50)).shape == (2,)
    with pytest.raises(ValueError, match="more than 50 deep"):
        C.load_model(nested(51))


@pytest.mark.parametrize("lengths", [[2**40, 2**20], [-2, -3], [2, 2]])
def test_a_tensor_must_have_the_bytes_of_its_shape(lengths):
    message = Dictionary.FromString(recorded_file("float64"))
    (weights,) = [x for x in records(message, "inputs") if field(x, "kind").size == 2]
    field(weights, "value").array.shape.lengths[:] = lengths
    with pytest.raises(ValueError, match="has 48 bytes"):
        C.load_model(b"\x08\x02" + message.SerializeToString())


def test_truncated_files():
    data = recorded_file("running_sum")
    for length in range(3, len(data), 7):
        with pytest.raises(ValueError, match="damaged or incomplete"):
            C.load_model(data[:length])


def test_changed_bytes_raise_nothing_but_value_errors(rng):
    data, refused = recorded_file("backward_fold"), 0
    for position in rng.integers(3, len(data), 150):
        damaged = bytearray(data)
        damaged[position] = rng.integers(256)
        try:
            C.load_model(damaged)
        except ValueError:
            refused += 1
    assert refused > 75  # the format has no checksum, so a changed name or weight passes
