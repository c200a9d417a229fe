import base64
import zipfile

import numpy as np
import pytest
from PIL import Image

import graphkit as C
from graphkit.io import StreamDef, StreamDefs
from graphkit.io.images.transforms import color, crop, mean, scale
from tests.io.helpers import contents, flat, write
from tests.systems.marks import HOME

ROW, COLUMN = np.mgrid[:20, :30]
# Red is the column and green is the row, so a pixel says where it came from.
GRID = np.dstack([COLUMN, ROW, np.full_like(ROW, 200)]).astype(np.uint8)
PLANES = GRID.transpose(2, 0, 1)[::-1]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(GRID).save("my grid.png")
    return tmp_path


def images(folder, text="my grid.png\t2\n", transforms=(), kind=C.io.ImageDeserializer):
    streams = StreamDefs(x=StreamDef("image", transforms=transforms), y=StreamDef("label", 3))
    return kind(write(folder, text, "list.txt"), streams)


def transformed(folder, transforms, count=1, pixels=GRID):
    Image.fromarray(np.array(pixels, np.uint8)).save("my grid.png")
    source = C.io.MinibatchSource(images(folder, transforms=transforms), randomize=False)
    return source.next_minibatch(count)[source["x"]].asarray()[:, 0]


def corners(batch):
    """Each image's first and last pixel, as (row, column, row, column) in the grid."""
    return [(*image[1:, 0, 0].tolist(), *image[1:, -1, -1].tolist()) for image in batch]


@pytest.mark.parametrize(
    "text",
    [
        "my grid.png\t2",
        "\ufeff\r\n7\t my grid.png \t2\t\r\n\r\n",
        "first\t.../my grid.png\t2\n",
        '"my grid.png"\t2.0\n',
        "~\\my grid.png\t2\n",
        "all.zip@/in/grid.png\t2\n",
    ],
)
def test_lists_give_bgr_planes_and_one_hot_labels(folder, monkeypatch, text):
    monkeypatch.setenv(HOME, str(folder))
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write("my grid.png", "in/grid.png")
    source = C.io.MinibatchSource(images(folder, text), max_sweeps=1)
    minibatch = source.next_minibatch(4)
    np.testing.assert_array_equal(minibatch[source["x"]].asarray(), PLANES[None, None])
    assert flat(minibatch[source["y"]]) == [[0, 0, 1]]


def test_base64_joined_to_text(folder):
    encoded = base64.b64encode((folder / "my grid.png").read_bytes()).decode()
    pictures = images(folder, f"5\t1\t{encoded}\n", kind=C.io.Base64ImageDeserializer)
    notes = C.io.CTFDeserializer(write(folder, "4 |z 1\n5 |z 2\n"), StreamDefs(z=StreamDef("z", 1)))
    found = contents(C.io.MinibatchSource([pictures, notes]).next_minibatch(1))
    assert found == {"x": [PLANES.ravel().tolist()], "y": [[0, 1, 0]], "z": [[2]]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("my grid.png\t3", "stream 'y': expected a label from 0 to 2, found '3'"),
        ("my grid.png\t0_1", "stream 'y': expected a label"),
        ("my grid.png,1", "with tabs between them"),
        ("absent.png\t1", "stream 'x': .*No such file"),
        ("list.txt\t1", "stream 'x': expected an image"),
        ("small.png\t1", "end with transforms.scale"),
    ],
)
def test_bad_row_is_named(folder, row, message):
    Image.fromarray(GRID[:5]).save("small.png")
    with pytest.raises(ValueError, match=rf"list.txt, line 3.*{message}"):
        C.io.MinibatchSource(images(folder, f"my grid.png\t0\n\n{row}")).next_minibatch(2)


def test_max_errors_skips_that_many_images(folder):
    listed = images(folder, "absent.png\t0\nmy grid.png\t1\n", [scale(2, 2, 3)])
    source = C.io.MinibatchSource(listed, randomize=False, max_errors=1)
    with pytest.warns(UserWarning, match="line 1"):
        assert contents(source.next_minibatch(1))["y"] == [[0, 1, 0]]
    with pytest.raises(ValueError, match="line 1"):
        source.next_minibatch(1)


def test_workers_pass_a_minibatch_that_none_can_read(folder):
    listed = images(folder, "absent.png\t0\n" * 3 + "my grid.png\t1\n")
    shares, positions = [], []
    for rank in range(2):
        source = C.io.MinibatchSource(listed, randomize=False, max_errors=2, trace_level=0)
        shares.append(source._next_share(2, {"y": "y"}, 2, rank))
        positions.append(source.current_position["samples"])
    assert (shares[0], flat(shares[1]["y"]), positions) == ({}, [[0, 1, 0]], [4, 4])


def test_max_errors_does_not_hide_a_wrong_mean(folder):
    xml = "<a><Channel>1</Channel><Row>1</Row><Col>1</Col><MeanImg><data>1</data></MeanImg></a>"
    listed = images(folder, transforms=[scale(2, 2, 3), mean(write(folder, xml, "mean.xml"))])
    with pytest.raises(ValueError, match="scale the image first"):
        C.io.MinibatchSource(listed, max_sweeps=1, max_errors=9).next_minibatch(1)


@pytest.mark.parametrize(
    ("options", "box"),
    [
        ({}, (0, 0, 19, 29)),
        ({"side_ratio": 0.5}, (5, 10, 14, 19)),
        ({"side_ratio": (0.5, 0.9)}, (5, 10, 14, 19)),
        ({"area_ratio": 0.24}, (4, 9, 15, 20)),
        ({"crop_size": (6, 4)}, (8, 12, 11, 17)),
        ({"side_ratio": 1.0}, (0, 5, 19, 24)),
        ({"area_ratio": 1.0}, (0, 0, 19, 29)),
        ({"aspect_ratio": 2.0}, (0, 0, 19, 29)),
    ],
)
def test_centre_crop(folder, options, box):
    assert corners(transformed(folder, [crop(**options)])) == [box]


@pytest.mark.parametrize("kind", ["center", "randomside"])
def test_aspect_ratio_stretches_either_way(folder, kind):
    """The sizes are those that CNTK 2.7 gives."""
    stretch = crop(kind, side_ratio=0.55, aspect_ratio=2.0)
    found = transformed(folder, [stretch, scale(16, 16, 3, "nearest")], 100)
    sizes = [
        (bottom - top + 1, abs(right - left) + 1) for top, left, bottom, right in corners(found)
    ]
    assert set(sizes) == {(7, 15), (15, 7)}
    assert 30 < sizes.count((7, 15)) < 70


def test_relative_paths_outlive_a_change_of_folder(folder, monkeypatch):
    source = C.io.MinibatchSource(images(folder))
    monkeypatch.chdir(folder.parent)
    assert contents(source.next_minibatch(1))["x"] == [PLANES.ravel().tolist()]


def test_a_line_that_lost_its_id_is_not_joined_by_its_place(folder):
    listed = images(folder, "\tmy grid.png\t0\n1\tmy grid.png\t1\n")
    text = write(folder, "0 |z 0\n1 |z 1\n2 |z 2\n")
    parts = [listed, C.io.CTFDeserializer(text, StreamDefs(z=StreamDef("z", 1)))]
    with pytest.raises(ValueError, match="no sequence for line 1"):
        C.io.MinibatchSource(parts).next_minibatch(2)
    assert contents(C.io.MinibatchSource(listed, randomize=False).next_minibatch(2))["y"] == [
        [1, 0, 0],
        [0, 1, 0],
    ]


def test_a_mean_of_nan_is_refused(folder):
    xml = "<a><Channel>1</Channel><Row>1</Row><Col>1</Col><MeanImg><data>nan</data></MeanImg></a>"
    with pytest.raises(ValueError, match="not a finite number"):
        mean(write(folder, xml, "mean.xml"))


def test_joined_views_stay_paired(folder):
    def views(name):
        stream = StreamDef("image", transforms=[crop("multiview10", 4)])
        return C.io.ImageDeserializer(folder / "list.txt", {name: stream})

    write(folder, "my grid.png\t0\n", "list.txt")
    found = contents(C.io.MinibatchSource([views("a"), views("b")]).next_minibatch(10))
    assert found["a"] == found["b"]


def test_multiview_gives_ten_samples(folder):
    plain = [(0, 0, 9, 9), (0, 20, 9, 29), (10, 0, 19, 9), (10, 20, 19, 29), (5, 10, 14, 19)]
    mirrored = [(top, right, bottom, left) for top, left, bottom, right in plain]
    assert corners(transformed(folder, [crop("multiview10", 10)], 10)) == plain + mirrored


def test_random_crops_vary_and_resume(folder):
    jitter = crop("randomside", side_ratio=(0.4, 0.8), jitter_type="uniratio")
    listed = images(folder, transforms=[jitter, scale(16, 16, 3, "nearest")])
    source = C.io.MinibatchSource(listed)
    resumed = C.io.MinibatchSource(listed, multithreaded_deserializer=False)
    before = contents(source.next_minibatch(150))
    resumed.current_position = source.current_position
    minibatch = source.next_minibatch(150)
    assert contents(resumed.next_minibatch(150)) == contents(minibatch) != before
    top, left, bottom, right = np.transpose(corners(minibatch[source["x"]].asarray()[:, 0]))
    assert set(bottom - top + 1) == set(range(8, 17))
    assert (top.min(), bottom.max()) == (0, 19)
    assert 0.35 < (left > right).mean() < 0.65


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (scale(2, 1, 1), [[20, 140]]),
        (scale(2, 1, 1, "nearest"), [[0, 80]]),
        (scale(2, 1, 1, "cubic"), [[16, 144]]),
        (scale(8, 1, 1), [[0, 10, 30, 50, 70, 110, 170, 200]]),
        (scale(2, 1, 1, scale_mode="crop"), [[40, 80]]),
        (scale(4, 2, 1, scale_mode="pad"), [[0, 40, 80, 200]] * 2),
        (scale(4, 3, 1, scale_mode="pad", pad_value=7), [[7] * 4, [0, 40, 80, 200], [7] * 4]),
    ],
)
def test_scale(folder, transform, expected):
    assert transformed(folder, [transform], pixels=[[0, 40, 80, 200]]).tolist() == [[expected]]


def test_mean_file_has_channels_innermost(folder):
    sizes = "<Channel>3</Channel><Row>1</Row><Col>2</Col>"
    xml = f"<opencv_storage>{sizes}<MeanImg><data>.5 1 2\n3 4 5</data></MeanImg></opencv_storage>"
    subtract = mean(write(folder, xml, "mean.xml"))
    found = transformed(folder, [subtract], pixels=[[[10, 20, 30], [40, 50, 60]]])
    assert found.ravel().tolist() == [29.5, 57, 19, 46, 8, 35]
    with pytest.raises(ValueError, match="scale the image first"):
        transformed(folder, [subtract])


@pytest.mark.parametrize(
    ("radius", "one_way", "other_way"),
    [
        ("brightness_radius", [50, 30, 10], [110, 90, 70]),
        ("contrast_radius", [40, 30, 20], [120, 90, 60]),
        ("saturation_radius", [80, 50, 20], [80, 70, 60]),
    ],
)
def test_color_spans_its_radius(folder, radius, one_way, other_way):
    found = transformed(folder, [color(**{radius: 0.5})], 300, [[[40, 60, 80]]]).reshape(300, 3)
    np.testing.assert_allclose([found.min(axis=0), found.max(axis=0)], [one_way, other_way], atol=2)
