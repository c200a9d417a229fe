"""Image files and archives as users have them."""

import base64
import os
import pickle
import struct
import zipfile
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import graphkit as C
from graphkit.io import StreamDef, StreamDefs
from graphkit.io.images.pixels import decode
from tests.io.helpers import drain, write

NOISE = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
DEEP = np.array([[0, 255, 1000, 25855, 65535]])
STREAMS = StreamDefs(x=StreamDef("image"))


def saved(pixels, format, **options):
    Image.fromarray(pixels).save(file := BytesIO(), format, **options)
    return file.getvalue()


def zipped(data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := BytesIO(), "w", compression) as archive:
        archive.writestr("a", data)
    return file.getvalue()


def source_of(folder, names, **options):
    listed = write(folder, "".join(f".../{name}\t0\n" for name in names), "list.txt")
    deserializer = C.io.ImageDeserializer(listed, STREAMS)
    return C.io.MinibatchSource(deserializer, randomize=False, max_sweeps=1, **options)


def pixels_of(source):
    (data,) = drain(source, 9999)
    return data.asarray()[:, 0, ::-1].transpose(0, 2, 3, 1)


def oriented(orientation, format):
    exif = Image.Exif()
    exif[0x112] = orientation
    return saved(NOISE, format, exif=exif)


@pytest.mark.parametrize("format", ["jpeg", "png", "tiff"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_is_applied_once(orientation, format):
    stored = decode(saved(NOISE, format), False)
    across = stored.swapaxes(0, 1)
    upright = [stored, stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1]]
    upright += [across, across[:, ::-1], across[::-1, ::-1], across[::-1], stored]
    assert np.array_equal(decode(oriented(orientation, format), False), upright[orientation])


def test_every_container_gives_the_upright_picture(tmp_path):
    data = oriented(6, "png")
    (tmp_path / "a").write_bytes(data)
    (tmp_path / "A.ZIP").write_bytes(zipped(data))
    listed = write(tmp_path, f"0\t{base64.b64encode(data).decode()}")
    encoded = C.io.MinibatchSource(C.io.Base64ImageDeserializer(listed, STREAMS), max_sweeps=1)
    found = [*pixels_of(source_of(tmp_path, ["a", "A.ZIP@/a"])), *pixels_of(encoded)]
    assert np.array_equal(found, [np.rot90(NOISE, -1)] * 3)


@pytest.mark.parametrize(("stored", "listed"), [("\xe9", "e\u0301"), ("e\u0301", "\xe9")])
def test_accents_may_be_spelled_either_way(tmp_path, stored, listed):
    (tmp_path / stored).write_bytes(BMP)
    for archive_name, member in ("marked.zip", stored), ("mac.zip", "#" * len(stored.encode())):
        with zipfile.ZipFile(tmp_path / archive_name, "w") as archive:
            archive.writestr(f"{member}.bmp", BMP)
    unmarked = (tmp_path / "mac.zip").read_bytes()
    unmarked = unmarked.replace(f"{member}.bmp".encode(), f"{stored}.bmp".encode())
    (tmp_path / "mac.zip").write_bytes(unmarked)
    names = [listed, f"marked.zip@/{listed}.bmp", f"mac.zip@/{listed}.bmp"]
    assert np.array_equal(pixels_of(source_of(tmp_path, names)), [NOISE] * 3)


@pytest.mark.parametrize("format", ["jpeg", "png"])
def test_damaged_exif_is_ignored(format):
    found = decode(saved(NOISE, format, exif=b"Exif\0\0not a TIFF header"), False)
    assert np.array_equal(found, decode(saved(NOISE, format), False))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_jpeg_may_lack_its_end_marker_and_no_pixel(options):
    data = saved(NOISE, "jpeg", **options)
    whole, accepted = decode(data, False), []
    for lost in range(1, len(data) - data.index(b"\xff\xda")):
        try:
            found = decode(data[:-lost], False)
        except (OSError, ValueError):
            continue
        assert np.array_equal(found, whole)
        accepted.append(lost)
    assert accepted[:2] == [1, 2]


@pytest.mark.parametrize(
    "data",
    [
        saved(DEEP.astype(np.uint16), "png"),
        saved(DEEP.astype(np.uint16), "tiff"),
        saved(DEEP.astype(">u2"), "tiff"),
        b"P5 5 1 65535\n" + DEEP.astype(">u2").tobytes(),
        b"P5 5 1 4095\n" + (DEEP >> 4).astype(">u2").tobytes(),
        saved((DEEP >> 8).astype(np.float32) / 255, "tiff"),
        saved((DEEP >> 8).astype(np.int32), "tiff"),
    ],
    ids=["png", "tiff", "big-endian tiff", "pgm", "12-bit pgm", "float", "int32"],
)
def test_deep_images_keep_their_greys(data):
    """CNTK 2.7 gives these levels for 16 bits."""
    assert decode(data, True).ravel().tolist() == [0, 0, 3, 100, 255]
    assert decode(data, False)[0].T.tolist() == [[0, 0, 3, 100, 255]] * 3


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        (np.float32, 200, "0 for black to 1 for white, but this one goes from 0 to 200"),
        (np.float32, np.nan, "from nan to nan"),
        (np.int32, -5, "from -5 to 0"),
        (np.int32, 4000, "from 0 to 4000"),
        (np.uint16, 255, "all black"),
        (np.float32, 1e-3, "all black"),
    ],
)
def test_greys_that_would_be_lost_are_refused(dtype, value, message):
    with pytest.raises(ValueError, match=message):
        decode(saved(np.array([[0, value]], dtype), "tiff"), True)


def changed(data, at, new):
    return data[:at] + new + data[at + len(new) :]


BMP, PNG = saved(NOISE, "bmp"), saved(NOISE, "png")
ENTRY = zipped(BMP).rindex(b"PK\1\2")
UNREADABLE = {
    "empty": b"",
    "oversized": changed(BMP, 18, struct.pack("<ii", 14000, 13000)),
    "half a png": PNG[: len(PNG) // 2],
    "half a jpeg": saved(NOISE, "jpeg")[:-100],
    "not an archive.zip": b"PK",
    "checksum.zip": changed(zipped(BMP), 200, b"abc"),
    "deflate.zip": changed(zipped(BMP, zipfile.ZIP_DEFLATED), 31, b"\xff"),
    "lzma.zip": changed(zipped(BMP, zipfile.ZIP_LZMA), 35, b"\xff" * 9),
    "encrypted.zip": changed(zipped(BMP), ENTRY + 8, b"\1"),
    "unknown method.zip": changed(zipped(BMP), ENTRY + 10, b"\x09"),
    "no such member.zip": changed(zipped(BMP), ENTRY + 46, b"b"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_max_errors_skips_any_unreadable_image_even_the_first(tmp_path, name):
    (tmp_path / name).write_bytes(UNREADABLE[name])
    (tmp_path / "good").write_bytes(BMP)
    names = [name.replace(".zip", ".zip@/a"), "good"]
    with pytest.warns(UserWarning, match="skipped .*line 1"):
        assert np.array_equal(pixels_of(source_of(tmp_path, names, max_errors=1)), [NOISE])
    with pytest.raises(ValueError, match=r"list\.txt, line 1, stream 'x': \S"):
        pixels_of(source_of(tmp_path, names))


def test_archives_keep_no_file_open_for_forked_workers_to_share(tmp_path):
    for number in range(5):
        (tmp_path / f"{number}.zip").write_bytes(zipped(BMP))
    before = len(os.listdir("/dev/fd"))
    source = source_of(tmp_path, [f"{number}.zip@/a" for number in range(5)] * 2)
    source.next_minibatch(5)
    assert len(os.listdir("/dev/fd")) <= before
    assert np.array_equal(pixels_of(pickle.loads(pickle.dumps(source))), [NOISE] * 5)
