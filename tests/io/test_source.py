import json
import tracemalloc

import numpy as np
import pytest

import graphkit as C
from graphkit.io import StreamDef, StreamDefs
from tests.io.helpers import XY, X, contents, ctf_source, drain, firsts, flat, numbered, write

RAGGED = numbered([3, 1, 2, 5, 4])


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
@pytest.mark.parametrize(
    ("options", "size", "expected"),
    [
        ({"max_sweeps": 1}, 4, [([0, 1], 0), ([2], 0), ([3], 0), ([4], 1)]),
        ({"max_sweeps": 2}, 9, [([0, 1, 2], 0), ([3, 4], 1), ([0, 1, 2], 0), ([3, 4], 1)]),
        ({"max_sweeps": 2}, 19, [([0, 1, 2, 3, 4, 0, 1], 1), ([2, 3, 4], 1)]),
        ({"max_sweeps": 0}, 4, []),
        ({"max_samples": 5}, 4, [([0, 1], 0), ([2], 0)]),
        ({"max_samples": 8}, 40, [([0, 1, 2, 3], 0)]),
        ({"max_samples": C.io.FULL_DATA_SWEEP}, 1e12, [([0, 1, 2, 3, 4], 1)]),
    ],
)
def test_limits(tmp_path, monkeypatch, chunk_bytes, options, size, expected):
    monkeypatch.setattr(C.io.deserializer, "CHUNK_BYTES", chunk_bytes)
    source = ctf_source(tmp_path, RAGGED, **options)
    assert not source.is_infinite()
    assert [(firsts([data]), data.end_of_sweep) for data in drain(source, size)] == expected


def test_a_sequence_counts_as_its_longest_stream_or_the_chosen_one(tmp_path):
    text = "0 |x 1 1 |y\n0 |x 1 1\n0 |x 1 1\n1 |x 2 2 |y\n1 |y\n1 |y\n"
    chosen = XY.updated_with(x=StreamDef("x", 2, defines_mb_size=True))
    for streams, counts in [(XY, [1, 1]), (chosen, [2])]:
        source = ctf_source(tmp_path, text, streams, max_sweeps=1)
        assert [len(data) for data in drain(source, 4)] == counts


def test_minibatch_feeds_variables(tmp_path):
    source = ctf_source(tmp_path, "|x 1 2 |y 2:1\n|x 3 4 |y 0:5\n", XY)
    x, y = C.input_variable((2, 1)), C.input_variable(3, is_sparse=True)
    minibatch = source.next_minibatch(2, {x: source.streams.x, y: source.streams.y})
    total = C.reduce_sum(x) + C.times(y, np.array([[10], [20], [30]], np.float32))
    assert total.eval(minibatch).ravel().tolist() == [33, 57]


def test_seed_decides_the_order(tmp_path, small_chunks):
    def sweeps(seed):
        options = {"randomize": True, "randomization_seed": seed, "max_sweeps": 2}
        order = firsts(drain(ctf_source(tmp_path, numbered([1] * 50), **options), 7))
        return order[:50], order[50:]

    first, second = sweeps(0)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert sweeps(0) == (first, second)
    assert sweeps(1)[0] == second


def test_every_place_is_equally_likely(tmp_path, monkeypatch):
    monkeypatch.setattr(C.io.deserializer, "CHUNK_BYTES", 1)
    source = ctf_source(tmp_path, numbered([1] * 4), randomize=True, max_sweeps=600)
    orders = np.reshape(firsts(drain(source, 2400)), (600, 4))
    shares = (orders[:, :, None] == np.arange(4)).mean(axis=0)
    np.testing.assert_allclose(shares, 0.25, atol=0.07)  # four standard deviations


class Hundreds(C.io.UserDeserializer):
    """Chunk c holds the numbers from 100 c, in an array that is used again for the next."""

    def __init__(self, chunks=6, width=1):
        super().__init__()
        self.chunks, self.rows = chunks, np.empty((100, width), np.float32)

    def stream_infos(self):
        return [C.io.StreamInformation("x", 0, "dense", np.float32, self.rows.shape[1:])]

    def num_chunks(self):
        return self.chunks

    def get_chunk(self, chunk_id):
        self.rows[:] = 100 * chunk_id + np.arange(100)[:, None]
        return {"x": self.rows}


@pytest.mark.parametrize(
    "window", [{"randomization_window_in_chunks": 2}, {"randomization_window_in_samples": 150}]
)
def test_window_mixes_only_its_own_chunks(window):
    minibatches = drain(C.io.MinibatchSource([Hundreds()], max_sweeps=1, **window), 200)
    windows = np.array([data.asarray().ravel() for data in minibatches])
    assert sorted(windows.ravel()) == list(range(600))
    assert [len(set(numbers // 100)) for numbers in windows] == [2, 2, 2]
    assert [len(set(numbers[:30] // 100)) for numbers in windows] == [2, 2, 2]


@pytest.mark.parametrize("randomize", [False, True])
def test_memory_does_not_grow_with_the_data(randomize):
    chunks = Hundreds(chunks=60, width=1000)
    options = {"randomize": randomize, "randomization_window_in_chunks": 3, "max_sweeps": 1}
    source = C.io.MinibatchSource(chunks, **options)
    tracemalloc.start()
    while source.next_minibatch(16):
        pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * chunks.rows.nbytes


def test_user_chunks_are_checked():
    chunks = Hundreds()
    chunks.get_chunk = lambda _: {"x": [np.ones((2, 1)), np.zeros((1, 1))]}
    source = C.io.MinibatchSource(chunks, randomize=False)
    assert contents(source.next_minibatch(3)) == {"x": [[1, 1], [0]]}
    for data, message in [({"x": np.ones((4, 2))}, r"shape \(4, 2\)"), ({}, "must return a dict")]:
        chunks.get_chunk = lambda _, data=data: data
        with pytest.raises(ValueError, match=message):
            C.io.MinibatchSource(chunks).next_minibatch(1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"randomize": True},
        {"randomize": True, "randomization_window_in_chunks": 2},
        {"randomize": True, "randomization_window_in_samples": 12},
        {"randomize": True, "truncation_length": 2},
    ],
)
def test_checkpoint_resumes_exactly(tmp_path, small_chunks, rng, options):
    def rest(source):
        return [(flat(d), d.mask.tolist(), d.end_of_sweep) for d in drain(source, 7)]

    text = numbered(rng.integers(1, 6, 14))
    source, resumed = (ctf_source(tmp_path, text, max_sweeps=2, **options) for _ in range(2))
    expected = rest(resumed)
    for done in range(len(expected) + 1):
        resumed.current_position = json.loads(json.dumps(source.get_checkpoint_state()))
        assert rest(resumed) == expected[done:]
        source.next_minibatch(7)


def test_foreign_checkpoint_is_refused(tmp_path):
    longer = ctf_source(tmp_path, numbered([1] * 9))
    longer.next_minibatch(8)
    source = ctf_source(tmp_path, RAGGED)
    with pytest.raises(ValueError, match="not the checkpoint state"):
        source.restore_from_checkpoint({"cursor": 1})
    source.restore_from_checkpoint(longer.get_checkpoint_state())
    with pytest.raises(ValueError, match="past the end"):
        source.next_minibatch(1)


def test_workers_take_sequences_in_turn(tmp_path, small_chunks):
    def share(rank, **options):
        source = ctf_source(tmp_path, numbered([1] * 7), **options)
        minibatches = drain(source, 3, num_data_partitions=2, partition_index=rank)
        return [firsts([data]) for data in minibatches]

    assert share(0, max_sweeps=2) == [[0, 2], [4, 6], [1, 3], [5]]
    assert share(1, max_sweeps=2) == [[1], [3], [5], [0], [2], [4], [6]]
    shuffled = [n for rank in (0, 1) for m in share(rank, randomize=True, max_sweeps=1) for n in m]
    assert sorted(shuffled) == list(range(7))


def test_truncated_sequences_keep_their_slots(tmp_path):
    minibatches = drain(ctf_source(tmp_path, RAGGED, truncation_length=2, max_sweeps=1), 4)
    assert [(flat(data), data.mask[:, 0].tolist()) for data in minibatches] == [
        ([[0, 1], [10]], [2, 2]),
        ([[2]], [1]),
        ([[30, 31], [20, 21]], [2, 2]),
        ([[32, 33]], [1]),
        ([[34]], [1]),
        ([[40, 41]], [2]),
        ([[42, 43]], [1]),
    ]
    assert [data.end_of_sweep for data in minibatches] == [False] * 6 + [True]


def joined(folder, first, second):
    labels = C.io.CTFDeserializer(write(folder, second, "b"), StreamDefs(y=StreamDef("x", 1)))
    parts = [C.io.CTFDeserializer(write(folder, first, "a"), X), labels]
    return contents(C.io.MinibatchSource(parts, max_sweeps=1).next_minibatch(999))


@pytest.mark.parametrize("has_ids", [False, True])
def test_join_matches_ids_across_chunks(tmp_path, small_chunks, rng, has_ids):
    first = "".join(f"{i if has_ids else ''} |x {i}\n" for i in range(40))
    second = "".join(f"{i} |x {-i}\n" * (1 + i % 3) for i in rng.permutation(45))
    found = joined(tmp_path, first, second)
    assert sorted(found["x"]) == [[i] for i in range(40)]
    assert found["y"] == [[-i] * (1 + int(i) % 3) for (i,) in found["x"]]


def test_join_warns_of_missing_ids(tmp_path):
    with pytest.warns(UserWarning, match="1 of 2 sequences"):
        assert joined(tmp_path, "3 |x 1\n8 |x 2\n", "8 |x 5\n") == {"x": [[2]], "y": [[5]]}


def lines(ids):
    """The nth line holds n. A dash stands for no id."""
    return "".join(f"{key.strip('-')} |x {n}\n" for n, key in enumerate(ids))


@pytest.mark.parametrize(
    ("first", "second", "partners"),
    [("0101", "0101", [0, 1, 2, 3]), ("0101", "10", [1, 0, 1, 0]), ("20", "---", [2, 0])],
)
def test_join_pairs_what_is_clear(tmp_path, small_chunks, first, second, partners):
    found = joined(tmp_path, lines(first), lines(second))
    assert [y for _, (y,) in sorted(zip(found["x"], found["y"], strict=True))] == partners


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("01", "0101", "2 of its sequences have the id 0"),
        ("0101", "1010", "2 of its sequences have the id 0"),
        ("---", "--", "they have 2 and 3 sequences"),
        ("--", "---", "they have 3 and 2 sequences"),
        ("123", "---", "it has no sequence 3"),
        ("---", "123", "it has no sequence 0"),
    ],
)
def test_join_refuses_to_guess(tmp_path, first, second, message):
    with pytest.raises(ValueError, match=f"cannot join .*b to .*a: {message}"):
        joined(tmp_path, lines(first), lines(second))


def test_joined_user_chunks_keep_their_size(tmp_path):
    chunks = Hundreds(chunks=1)
    labels = write(tmp_path, lines("-" * 100))
    parts = [chunks, C.io.CTFDeserializer(labels, StreamDefs(y=StreamDef("x", 1)))]
    source = C.io.MinibatchSource(parts)
    found = contents(source.next_minibatch(100))
    assert found["x"] == found["y"]
    chunks.get_chunk = lambda _: {"x": np.ones((101, 1))}
    with pytest.raises(ValueError, match="chunk 0 of Hundreds had 100 sequences and now has 101"):
        source.next_minibatch(1)


@pytest.mark.parametrize(
    ("options", "request_options", "message"),
    [
        ({"max_sweeps": 1, "max_samples": 2}, {}, "not both"),
        ({"frame_mode": True, "truncation_length": 2}, {}, "not both"),
        ({"randomization_window_in_chunks": 2, "randomization_window_in_samples": 2}, {}, "both"),
        ({"frame_mode": True}, {}, "one has 3"),
        ({"max_sweeps": -1}, {}, "whole number"),
        ({}, {"num_data_partitions": 2, "partition_index": 2}, "0 to 1, not 2"),
        ({}, {"input_map": {"x": "z"}}, "no stream is named 'z'"),
    ],
)
def test_bad_options(tmp_path, options, request_options, message):
    with pytest.raises(ValueError, match=message):
        ctf_source(tmp_path, RAGGED, **options).next_minibatch(4, **request_options)


@pytest.mark.parametrize("extra", ["", "2:-1"])
def test_shuffling_keeps_the_streams_together(tmp_path, small_chunks, extra):
    text = "".join(f"{i} |x {i} 0 |y {i % 2}:{i} {extra}\n" * (1 + i % 3) for i in range(30))
    found = contents(ctf_source(tmp_path, text, XY, randomize=True).next_minibatch(60))
    order = [int(sequence[0]) for sequence in found["x"]]
    assert sorted(order) == list(range(30)) != order
    steps = [[0, i, -bool(extra)] if i % 2 else [i, 0, -bool(extra)] for i in range(30)]
    assert found["y"] == [steps[i] * (1 + i % 3) for i in order]


def test_recurrence_carries_on_across_truncated_pieces(tmp_path):
    x, previous = C.sequence.input_variable(1), C.placeholder(1)
    total = x + C.sequence.past_value(previous)
    total.replace_placeholders({previous: total.output})
    minibatches = drain(ctf_source(tmp_path, RAGGED, truncation_length=2, max_sweeps=1), 4)
    last = [total.eval({x: data})[0][-1, 0] for data in minibatches]
    assert last == [1, 3, 61, 126, 160, 81, 166]
