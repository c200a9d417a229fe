"""The files that CNTK saved, and a way to write files that it never would."""

from pathlib import Path

import numpy as np

from graphkit.cntk_files.messages import Dictionary

FOLDER = Path(__file__).parent
with np.load(FOLDER / "recorded.npz") as _archive:
    RECORDED = dict(_archive)


def recorded_file(name):
    return RECORDED[f"{name}/file"].tobytes()


def batch(arrays, key):
    """One array, or for sequences a list of the three."""
    return arrays[key] if key in arrays else [arrays[f"{key}.{k}"] for k in range(3)]


def assert_same(found, expected):
    assert isinstance(found, list) == isinstance(expected, list)
    pairs = zip(found, expected, strict=True) if isinstance(found, list) else [(found, expected)]
    for got, wanted in pairs:
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-6, strict=True)


def field(dictionary, key):
    return next(entry.value for entry in dictionary.entries if entry.key == key)


def records(message, key):
    return [item.dictionary for item in field(message, key).vector.values]


def _fill(value, content):
    match content:
        case bool():
            value.tag, value.flag = 1, content
        case int():
            value.tag, value.size = 3, content
        case str():
            value.tag, value.text = 6, content.encode()
        case tuple():
            value.tag = 7
            value.shape.lengths.extend(content[::-1])
        case list():
            value.tag = 9
            for item in content:
                _fill(value.vector.values.add(), item)
        case dict():
            value.tag = 10
            _fill_dictionary(value.dictionary, content)


def _fill_dictionary(message, content):
    for key, item in content.items():
        _fill(message.entries.add(key=key).value, item)


def node(uid, op, *inputs, **attributes):
    return {"uid": uid, "op": op, "inputs": list(inputs), "attributes": attributes}


def block(uid, root, arguments):
    return node(uid, 57) | {
        "block_function_op_name": "Wrapper",
        "block_function_composite": {"root": root},
        "block_function_composite_arguments_map_keys": list(arguments),
        "block_function_composite_arguments_map_values": list(arguments.values()),
    }


def written(*nodes):
    """A file of these nodes, of which the last is the root, and an input "x" of two numbers."""
    x = {"uid": "x", "kind": 0, "data_type": 1, "shape": (2,), "dynamic_axis": []}
    x |= {"needs_gradient": False, "is_sparse": False}
    content = {"type": "CompositeFunction", "version": 3, "root": nodes[-1]["uid"], "inputs": [x]}
    message = Dictionary()
    _fill_dictionary(message, content | {"primitive_functions": list(nodes)})
    return b"\x08\x02" + message.SerializeToString()
