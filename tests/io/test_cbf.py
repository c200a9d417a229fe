import struct

import numpy as np
import pytest
from scipy.sparse import csr_matrix

import graphkit as C
from graphkit.io import StreamDef, StreamDefs
from tests.io.helpers import contents

MAGIC = b"nib_ktnc"
CHUNKS = [
    {"x": [[[1, 2], [3, 4]], [[5, 6]]], "y": [[[0, 5, 0]], [[1, 0, 2], [0, 0, 0]]]},
    {"x": [[[7, 8]]], "y": [[[0, 0, 9]]]},
]
X_VALUES, Y_VALUES = [[1, 2, 3, 4], [5, 6], [7, 8]], [[0, 5, 0], [1, 0, 2, 0, 0, 0], [0, 0, 9]]


def cbf_bytes(dtype="<f4"):
    data, table = MAGIC + struct.pack("<I", 1), b""
    for chunk in CHUNKS:
        lengths = [max(map(len, pair)) for pair in zip(*chunk.values(), strict=True)]
        table += struct.pack("<qII", len(data), len(lengths), sum(lengths))
        data += np.array(lengths, "<u4").tobytes()
        for steps in chunk["x"]:
            data += struct.pack("<I", len(steps)) + np.array(steps, dtype).tobytes()
        for steps in chunk["y"]:
            rows = csr_matrix(np.array(steps, dtype))
            data += struct.pack("<II", len(steps), rows.nnz) + rows.data.tobytes()
            data += np.append(rows.indices, np.diff(rows.indptr)).astype("<i4").tobytes()
    header = MAGIC + struct.pack("<II", len(CHUNKS), 2)
    for is_sparse, name, dim in [(0, b"x", 2), (1, b"y", 3)]:
        header += struct.pack("<BI1sBI", is_sparse, 1, name, dtype == "<f8", dim)
    return data + header + table + struct.pack("<q", len(data))


def read(folder, data, streams=None):
    (folder / "data.cbf").write_bytes(data)
    deserializer = C.io.CBFDeserializer(folder / "data.cbf", streams)
    return contents(
        C.io.MinibatchSource(deserializer, max_sweeps=1, randomize=False).next_minibatch(9)
    )


@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
def test_reads_every_stream(tmp_path, dtype):
    assert read(tmp_path, cbf_bytes(dtype)) == {"x": X_VALUES, "y": Y_VALUES}


def test_streams_rename(tmp_path):
    found = read(tmp_path, cbf_bytes(), StreamDefs(features=StreamDef("x", 2)))
    assert found == {"features": X_VALUES, "y": Y_VALUES}
    for wrong in [StreamDef("z", 2), StreamDef("x", 5)]:
        with pytest.raises(ValueError, match=r"has \[x\(\[2\]\), y\(\[3\]\)\]"):
            read(tmp_path, cbf_bytes(), StreamDefs(features=wrong))


def test_header_that_hides_a_stream_is_refused(tmp_path):
    data = cbf_bytes().replace(MAGIC + struct.pack("<II", 2, 2), MAGIC + struct.pack("<II", 2, 1))
    with pytest.raises(ValueError, match="more data than the header says"):
        read(tmp_path, data.replace(struct.pack("<BI1sBI", 1, 1, b"y", 0, 3), b""))


def test_file_cut_short_is_refused(tmp_path):
    data = cbf_bytes()
    for length in range(len(data)):
        with pytest.raises(ValueError, match="not a whole CBF file"):
            read(tmp_path, data[:length])


@pytest.mark.parametrize(
    "at", [20, 52, 56, 64, 68], ids=["steps", "sparse_steps", "count", "index", "size"]
)
def test_damaged_chunk_is_refused(tmp_path, at):
    data = bytearray(cbf_bytes())
    data[at : at + 4] = b"\xff" * 4
    with pytest.raises(ValueError, match=r"chunk 0: stream '.' is damaged"):
        read(tmp_path, data)
