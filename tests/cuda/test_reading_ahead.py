"""For a GPU, a source decodes its next images early. It gives what it would have given."""

import pickle
import threading

import numpy as np
import pytest

import graphkit as C
from graphkit.io.images.deserializers import ImageDeserializer
from tests.io.test_image_files import NOISE, saved, source_of


@pytest.fixture
def names(tmp_path):
    for k in range(9):
        (tmp_path / f"{k}.png").write_bytes(saved(NOISE + k, "PNG"))
    return [f"{k}.png" for k in range(9)]


def test_other_sizes_and_positions_get_their_own_images(gpu, names, tmp_path, monkeypatch):
    def history(device):
        source, found = source_of(tmp_path, names), []
        start = source.get_checkpoint_state()
        for size in (2, 2, 3, 0, 3, 3, 3, 3):
            if not size:
                source.restore_from_checkpoint(start)
                continue
            found += [
                x.asarray().tolist() for x in source.next_minibatch(size, device=device).values()
            ]
            found.append(source.get_checkpoint_state())
            source = pickle.loads(pickle.dumps(source)) if len(found) == 10 else source
        return found

    wanted, threads, decode = history(C.cpu()), [], ImageDeserializer.decode
    monkeypatch.setattr(
        ImageDeserializer,
        "decode",
        lambda *x: threads.append(threading.current_thread()) or decode(*x),
    )
    assert history(gpu) == wanted
    assert threads.count(threading.current_thread()) == 4  # of seven minibatches


def test_a_bad_image_fails_in_its_own_minibatch(gpu, names, tmp_path):
    (tmp_path / "3.png").write_bytes(b"not an image")
    source = source_of(tmp_path, names)
    (first,) = source.next_minibatch(2, device=gpu).values()
    assert np.shape(first.asarray())[0] == 2
    with pytest.raises(ValueError, match="line 4"):
        source.next_minibatch(2, device=gpu)
