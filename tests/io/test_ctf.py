import subprocess
import sys
from decimal import Decimal, localcontext

import numpy as np
import pytest

import graphkit as C
from graphkit.io import StreamDef, StreamDefs
from tests.io.helpers import XY, X, contents, ctf_source, drain, flat, numbered, write
from tests.systems.marks import HOME

CLEAN = "4 |x 0.5 2 |y 2:1\n4 |x 3 0\n1 |x -5 6 |y 0:2 1:3\n"
EXPECTED = {"x": [[0.5, 2, 3, 0], [-5, 6]], "y": [[0, 0, 1], [2, 3, 0]]}
SPELLINGS = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line break": CLEAN.rstrip(),
    "blank lines": "\n \t\n" + CLEAN.replace("\n", "\n\n"),
    "comment lines": "|# título\n" + CLEAN.replace("\n", "\n9 |# a |# b\n"),
    "comments between fields": CLEAN.replace("|x", "|# note: 1 |x"),
    "tabs": CLEAN.replace(" ", "\t"),
    "no space before bars": CLEAN.replace(" |", "|"),
    "indented": CLEAN.replace("4 |", "  04 |"),
    "other fields": CLEAN.replace("|x", "|xx 9 9 9 |x"),
    "numbers": CLEAN.replace("0.5 2", ".5 +2.").replace("-5 6", "-.05E+2 600e-2"),
    "largest id": CLEAN.replace("4 |", f"00{2**64 - 1} |"),
    "id left out": CLEAN.replace("4 |x 3", "|x 3"),
    "indices repeat": CLEAN.replace("0:2 1:3", "1:1 0:2 1:2"),
}


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_read_alike(tmp_path, monkeypatch, text, chunk_bytes):
    monkeypatch.setattr(C.io.deserializer, "CHUNK_BYTES", chunk_bytes)
    assert contents(ctf_source(tmp_path, text, XY, max_sweeps=1).next_minibatch(9)) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("|x 1 2 3 |y 0:1", ", stream 'x': expected no more than 2 values, found '3'"),
        ("|x 1 |y 0:1", ", stream 'x': expected 2 values, zeros included, found 1."),
        ("|y 0:1 |x\t\t2", ", stream 'x': expected 2 values, zeros included, found 1."),
        ("|x|y 0:1", ", stream 'x': expected 2 values, zeros included, found 0."),
        (f"{2**64} |x 1 2 |y", ": expected a sequence id below 2**64"),
        (f"{10**30} |x 1 2 |y", ": expected a sequence id below 2**64"),
        ("|x 1 2 |y 3:1", ", stream 'y': expected an index below 3, found '3:1'"),
        ("|x 1 2 |y 18446744073709551616:1", ", stream 'y': expected an index below 3"),
        ("|x 1 2 |y 0 1 0", ", stream 'y': expected index:number"),
        ("|x 1 2 |y 0:", ", stream 'y': expected index:number"),
        ("|x 1 1e39 |y 0:1", ", stream 'x': expected a number that float32 can hold"),
        ("|x 1 2 |x 1 2 |y", ": expected each field only once on a line, found 'x'"),
        ("|x 1 2", ", stream 'y': expected a field '|y'"),
        ("x,y", ": expected a field such as"),
        ("12", ": expected a field such as"),
        *[
            (f"|x {word} |y", f", stream 'x': expected a number, found '{word}'")
            for word in ["1,5", "nan", "1e", ".", "-", "1.2.3", "0:1"]
        ],
    ],
)
def test_bad_row_is_named(tmp_path, small_chunks, row, message):
    source = ctf_source(tmp_path, "|x 1 2 |y 0:1\r\n\r\n" * 5 + row, XY)
    with pytest.raises(ValueError) as error:
        source.next_minibatch(9)
    assert str(error.value).startswith(f"{tmp_path / 'data.ctf'}, line 11{message}")
    assert source.current_position["samples"] == 0


def test_sequence_with_more_lines_than_steps(tmp_path):
    with pytest.raises(ValueError, match=r"line 2: expected one of the streams"):
        ctf_source(tmp_path, "0 |x 1 1 |y\n1 |x 1 1\n1 |y 0:1\n", XY).next_minibatch(1)


@pytest.mark.parametrize("text", ["", "\n|# nothing\n"])
def test_file_without_data(tmp_path, text):
    with pytest.raises(ValueError, match=r"is empty|no sequences"):
        ctf_source(tmp_path, text).next_minibatch(1)


def test_ids_count_only_if_the_first_line_has_one(tmp_path):
    source = ctf_source(tmp_path, "|x 1\n7 |x 2\n7 |x 3\n")
    assert contents(source.next_minibatch(3)) == {"x": [[1], [2], [3]]}


def test_chunks_never_split_a_sequence(tmp_path, small_chunks, rng):
    lengths = rng.integers(1, 10, 60).tolist()
    minibatches = drain(ctf_source(tmp_path, numbered(lengths), max_sweeps=1), 25)
    assert [len(sequence) for data in minibatches for sequence in flat(data)] == lengths


@pytest.mark.parametrize("is_sparse", [False, True])
def test_numbers_are_correctly_rounded(tmp_path, rng, is_sparse):
    below = rng.integers(0, 0x7F000000, 500, np.uint32).view(np.float32)
    below[:3] = 0, 2**24, 2**24 + 2
    cases = [("16777217", 2**24), ("16777219", 2**24 + 4), ("1e-999", 0), ("0e999", 0)]
    with localcontext(prec=200):
        for low, high in zip(below, np.nextafter(below, np.float32(np.inf)), strict=True):
            half = (Decimal(float(low)) + Decimal(float(high))) / 2
            even = high if low.view(np.uint32) % 2 else low
            nudge = half / 10**30
            cases += [(low, low), (half, even), (f"{half - nudge:f}", low), (-half - nudge, -high)]
    text = "".join(f"|x {'0:' * is_sparse}{word!s}\n" for word, _ in cases)
    source = ctf_source(tmp_path, text, StreamDefs(x=StreamDef("x", 1, is_sparse)))
    assert contents(source.next_minibatch(len(cases)))["x"] == [[value] for _, value in cases]


IDS = StreamDefs(x=StreamDef("x", 2, dtype=np.int64))


def test_integer_fields_are_exact(tmp_path):
    source = ctf_source(tmp_path, f"|x 16777217 -3\n|x +{2**63 - 1} 16777219.00\n", IDS)
    assert contents(source.next_minibatch(2)) == {"x": [[2**24 + 1, -3], [2**63 - 1, 2**24 + 3]]}


@pytest.mark.parametrize("field", ["1 2.5", "1 1e3", "1 -", f"1 {2**63}", "1", "1 2 3"])
def test_bad_integer_field(tmp_path, field):
    with pytest.raises(ValueError, match=r"line 2, stream 'x': expected (a whole number|.*2 val)"):
        ctf_source(tmp_path, f"|x 1 2\n|x {field}", IDS).next_minibatch(2)


def test_home_folder_and_stream_configuration(tmp_path, monkeypatch):
    monkeypatch.setenv(HOME, str(tmp_path))
    write(tmp_path, "|größe 1 2\n")
    streams = [C.io.StreamConfiguration("size", 2, stream_alias="größe")]
    source = C.io.MinibatchSource(C.io.CTFDeserializer("~/data.ctf", streams))
    assert contents(source.next_minibatch(1)) == {"size": [[1, 2]]}


def test_options_of_other_formats_are_refused(tmp_path):
    with pytest.raises(ValueError, match="HTK"):
        StreamDef("x", 1, context=(1, 1))
    with pytest.raises(ValueError, match="for a dense stream"):
        StreamDef("x", 1, is_sparse=True, dtype=np.int64)
    with pytest.raises(ValueError, match="only CTF fields"):
        C.io.CBFDeserializer("data.cbf", IDS)
    coloured = X.x.updated_with(transforms=[C.io.transforms.color()])
    with pytest.raises(ValueError, match="only images"):
        ctf_source(tmp_path, "|x 1", StreamDefs(x=coloured))


def test_written_text_reads_back(tmp_path):
    x = np.array([[0.1, 1e-9], [3, 4]], np.float32)
    text = C.io.sequence_to_cntk_text_format(3, {"y": [{2: 0.5, 0: 1}], "x": x})
    assert text == "3\t|x 0.1 1e-09 |y 0:1 2:0.5\n3\t|x 3.0 4.0"
    found = contents(ctf_source(tmp_path, text, XY).next_minibatch(2))
    assert found == {"x": [x.ravel().tolist()], "y": [[1, 0, 0.5]]}


def test_importing_loads_no_heavy_library():
    code = "import sys, graphkit.io; print({'numba', 'scipy', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
