"""Readers, training sessions, checkpoints and saved models."""

import contextlib
import functools
import os
import re
import tempfile

import numpy as np

ROWS = "".join("|x %d %d |y %d:1\n" % (row, -row, row % 3) for row in range(1, 6))
SEQUENCES = """\
0 |x 1 1 |y 0:1
0 |x 1 2
0 |x 1 3
1 |x 2 1 |y 1:1
2 |x 3 1 |y 2:1
2 |x 3 2
3 |x 4 1 |y 0:1
3 |x 4 2
3 |x 4 3
3 |x 4 4
3 |x 4 5
"""


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def in_folder(case):
    """Give a case a temporary folder as its third argument."""

    @functools.wraps(case)
    def run(C, rng):
        with tempfile.TemporaryDirectory() as folder:
            return case(C, rng, folder)

    return run


def write(folder, text):
    handle, path = tempfile.mkstemp(".ctf", dir=folder)
    with os.fdopen(handle, "wb") as file:
        file.write(text.encode("utf-8"))
    return path


def reader(C, folder, text, **options):
    """A source with a dense stream x of 2 values and a sparse stream y of 3."""
    streams = C.io.StreamDefs(
        x=C.io.StreamDef(field="x", shape=2), y=C.io.StreamDef(field="y", shape=3, is_sparse=True)
    )
    return C.io.MinibatchSource(
        C.io.CTFDeserializer(write(folder, text), streams), **dict({"randomize": False}, **options)
    )


def read(C, source, size, times=1):
    """Describe the next minibatches; None stands for an empty one."""
    x, y = C.sequence.input_variable(2), C.sequence.input_variable(3, is_sparse=True)
    dense = {x: x + 0, y: C.times(y, np.eye(3, dtype=np.float32))}
    batches = []
    for _ in range(times):
        batch = source.next_minibatch(size, input_map={x: source.streams.x, y: source.streams.y})
        batches.append(
            {
                name: describe(batch[v], dense[v].eval({v: batch[v]}))
                for name, v in (("x", x), ("y", y))
            }
            if batch
            else None
        )
    return batches


def describe(data, values):
    return {
        "samples": data.num_samples,
        "sequences": data.num_sequences,
        "sweep end": bool(data.end_of_sweep),
        "values": values,
    }


def fails(action):
    try:
        action()
    except (ValueError, RuntimeError, TypeError):
        return True
    return False


class Classifier:
    """A softmax regression from x to y, with ten rows to train it on."""

    def __init__(self, C, rng, writers=None):
        self.x, self.y = (
            C.input_variable(2, name="x"),
            C.input_variable(3, is_sparse=True, name="y"),
        )
        self.z = C.layers.Dense(3, name="z")(self.x)
        self.z.W.value, self.z.b.value = normal(rng, 2, 3), normal(rng, 3)
        self.loss, self.errors = (
            C.cross_entropy_with_softmax(self.z, self.y),
            C.classification_error(self.z, self.y),
        )
        rate = C.learning_parameter_schedule([0.4, 0.2, 0.1], epoch_size=8)
        self.learner = C.momentum_sgd(self.z.parameters, rate, C.momentum_schedule(0.9))
        self.trainer = C.Trainer(self.z, (self.loss, self.errors), [self.learner], writers)
        self.features, self.labels = normal(rng, 10, 2).round(3), rng.randint(3, size=10)
        self.one_hot = np.eye(3, dtype=np.float32)[self.labels]
        self.text = "".join(
            "|x %.3f %.3f |y %d:1\n" % (a, b, label)
            for (a, b), label in zip(self.features, self.labels)
        )

    def streams(self, source):
        return {self.x: source.streams.x, self.y: source.streams.y}

    def step(self, source, size=4):
        self.trainer.train_minibatch(source.next_minibatch(size, input_map=self.streams(source)))

    def session(self, C, source, mb_size=4, **options):
        C.training_session(self.trainer, source, mb_size, self.streams(source), **options).train()

    def state(self):
        return {
            "W": self.z.W.value,
            "b": self.z.b.value,
            "seen": self.trainer.total_number_of_samples_seen,
        }


# The CTF text format


@in_folder
def case_ctf_dense_and_sparse(C, rng, folder):
    return read(
        C, reader(C, folder, "|x 1 2 |y 2:0.5 0:-3\n|y 1:1 |x +1.5e+1 -2E-2\n|x 5. 0 |y\n"), 3
    )


@in_folder
def case_ctf_tabs_crlf_and_byte_order_mark(C, rng, folder):
    return read(
        C,
        reader(
            C, folder, "\ufeff0\t|x\t1\t2\t|y 0:1\r\n0  |x  3   4|y\t1:1 \r\n1\t|x 5 6\t|y 2:1\r\n"
        ),
        3,
    )


@in_folder
def case_ctf_comments_and_unknown_fields(C, rng, folder):
    # A comment ends at the next bar, not at the end of the line.
    return read(
        C,
        reader(C, folder, "|# first |x 1 2 |# a |# b |y 0:1 |other 7 8 9\n|x 3 4 |y 1:1 |# last\n"),
        2,
    )


@in_folder
def case_ctf_line_without_id_continues_sequence(C, rng, folder):
    return read(
        C, reader(C, folder, "7 |x 1 2 |y 0:1\n|x 3 4\n3 |x 5 6 |y 1:1\n|y 2:1 |x 7 8\n"), 4
    )


@in_folder
def case_ctf_first_line_without_id_disables_ids(C, rng, folder):
    return read(C, reader(C, folder, "|x 1 2 |y 0:1\n7 |x 3 4 |y 1:1\n7 |x 5 6 |y 2:1\n"), 3)


@in_folder
def case_ctf_malformed_rows_raise(C, rng, folder):
    rows = ["|x 1 2 3 |y 0:1", "|x 1 2 |y 3:1", "|x 1 two |y 0:1"]
    return {
        row: fails(lambda: read(C, reader(C, folder, "|x 0 0 |y 0:1\n" + row + "\n"), 2))
        for row in rows
    }


@in_folder
def case_ctf_repeated_index(C, rng, folder):
    # A repeated sparse index adds up.
    return read(C, reader(C, folder, "|x 1 0 |y 1:1 1:2"), 1)


@in_folder
def case_ctf_flat_row_feeds_an_image(C, rng, folder):
    # The stream is flat; the variable decides the shape.
    streams = C.io.StreamDefs(image=C.io.StreamDef(field="pixels", shape=6))
    source = C.io.MinibatchSource(
        C.io.CTFDeserializer(
            write(folder, "|pixels 1 2 3 4 5 6\n|pixels 7 8 9 10 11 12\n"), streams
        ),
        randomize=False,
    )
    image = C.input_variable((1, 2, 3))
    return (image + 0).eval(source.next_minibatch(2, input_map={image: source.streams.image}))


# MinibatchSource


@in_folder
def case_minibatch_keys_and_shapes(C, rng, folder):
    # Without input_map the keys are streams; the data always has a sequence axis.
    source = reader(C, folder, ROWS)
    batch = source.next_minibatch(2)
    x, y = batch[source.streams.x], batch[source["y"]]
    return {
        "streams": sorted(source.streams),
        "shapes": [x.shape, y.shape],
        "sparse": [x.is_sparse, y.is_sparse],
        "array": x.asarray(),
        "length": len(x),
    }


@in_folder
def case_minibatch_wraps_into_next_sweep(C, rng, folder):
    return read(C, reader(C, folder, ROWS), 3, times=4)


@in_folder
def case_max_sweeps(C, rng, folder):
    return read(C, reader(C, folder, ROWS, max_sweeps=1), 2, times=4)


@in_folder
def case_max_samples(C, rng, folder):
    return read(C, reader(C, folder, ROWS, max_samples=7), 4, times=3)


@in_folder
def case_minibatch_size_counts_steps(C, rng, folder):
    # Whole sequences are taken while the longest stream fits, and always at least one.
    return read(C, reader(C, folder, SEQUENCES, max_sweeps=1), 4, times=4)


@in_folder
def case_defines_mb_size(C, rng, folder):
    streams = C.io.StreamDefs(
        x=C.io.StreamDef("x", 2), y=C.io.StreamDef("y", 3, is_sparse=True, defines_mb_size=True)
    )
    source = C.io.MinibatchSource(
        C.io.CTFDeserializer(write(folder, SEQUENCES), streams), randomize=False, max_sweeps=1
    )
    return read(C, source, 3, times=3)


@in_folder
def case_minibatch_mask(C, rng, folder):
    # 2 starts a sequence, 1 continues it and 0 is padding.
    source = reader(C, folder, SEQUENCES)
    data = source.next_minibatch(6)[source.streams.x]
    return {
        "shape": data.shape,
        "mask": np.asarray(data.mask).tolist(),
        "sequences": data.as_sequences(C.sequence.input_variable(2)),
    }


@in_folder
def case_two_deserializers(C, rng, folder):
    x = C.io.CTFDeserializer(
        write(folder, "0 |a 1 2\n0 |a 3 4\n1 |a 5 6\n"), C.io.StreamDefs(x=C.io.StreamDef("a", 2))
    )
    y = C.io.CTFDeserializer(
        write(folder, "0 |a 2:1\n1 |a 0:1\n"),
        C.io.StreamDefs(y=C.io.StreamDef("a", 3, is_sparse=True)),
    )
    return read(C, C.io.MinibatchSource([x, y], randomize=False), 3)


@in_folder
def case_randomized_sweeps_are_permutations(C, rng, folder):
    batches = read(C, reader(C, folder, ROWS, randomize=True), 5, times=2)
    return [
        sorted(
            (float(x[0, 0]), int(y.argmax())) for x, y in zip(b["x"]["values"], b["y"]["values"])
        )
        for b in batches
    ]


@in_folder
def case_source_checkpoint(C, rng, folder):
    source = reader(C, folder, ROWS)
    source.next_minibatch(2)
    state = source.get_checkpoint_state()
    source.next_minibatch(2)
    source.restore_from_checkpoint(state)
    return read(C, source, 2)


# Sources written in Python


def case_FromData_stops_at_the_sweep_end(C, rng):
    # Unlike MinibatchSource, it returns a short minibatch instead of wrapping round.
    source = C.io.MinibatchSourceFromData({"x": normal(rng, 5, 2)}, max_samples=10)
    x = C.input_variable(2)
    batches = [source.next_minibatch(3) for _ in range(5)]
    found = [batch[source.streams["x"]] if batch else None for batch in batches]
    return [data if data is None else describe(data, (x + 0).eval({x: data})) for data in found]


def case_FromData_sequences(C, rng):
    kind = C.layers.typing.Sequence[C.layers.typing.Tensor[2]]
    source = C.io.MinibatchSourceFromData({"x": ([normal(rng, n, 2) for n in (2, 1, 3, 4)], kind)})
    x = C.sequence.input_variable(2)
    found = [source.next_minibatch(4)[source.streams["x"]] for _ in range(3)]
    return [describe(data, (x + 0).eval({x: data})) for data in found]


def case_UserMinibatchSource_in_session(C, rng):
    model, requests = Classifier(C, rng), []

    class Rows(C.io.UserMinibatchSource):
        def __init__(self):
            self.x = C.io.StreamInformation("x", 0, "dense", np.float32, (2,))
            self.y = C.io.StreamInformation("y", 1, "sparse", np.float32, (3,))
            self.position = 0
            super().__init__()

        def stream_infos(self):
            return [self.x, self.y]

        def next_minibatch(self, num_samples, number_of_workers=1, worker_rank=0, device=None):
            requests.append(num_samples)
            rows = np.arange(self.position, self.position + num_samples) % 10
            self.position += num_samples
            values = {
                self.x: C.Value(model.features[rows]),
                self.y: C.Value.one_hot(model.labels[rows].tolist(), 3),
            }
            return {
                stream: C.io.MinibatchData(value, len(rows), len(rows), False)
                for stream, value in values.items()
            }

    source = Rows()
    C.training_session(
        model.trainer, source, 4, {model.x: source.x, model.y: source.y}, max_samples=10
    ).train()
    return {"requests": [n for n in requests if n], "state": model.state()}


# Training sessions


@in_folder
def case_session_max_samples(C, rng, folder):
    # The last minibatch is cut short to land on max_samples.
    model = Classifier(C, rng)
    model.session(C, reader(C, folder, model.text), max_samples=14)
    return model.state()


@in_folder
def case_session_minibatch_size_schedule(C, rng, folder):
    model = Classifier(C, rng)
    model.session(
        C,
        reader(C, folder, model.text, max_sweeps=2),
        C.minibatch_size_schedule([2, 5], epoch_size=6),
    )
    return model.state()


@in_folder
def case_session_cross_validation(C, rng, folder):
    # The callback's False ends training.
    model, calls = Classifier(C, rng), []

    def callback(index, error, samples, minibatches):
        calls.append(
            (index, error, samples, minibatches, model.trainer.total_number_of_samples_seen)
        )
        return index < 2

    config = C.CrossValidationConfig(
        reader(C, folder, model.text, max_sweeps=1),
        frequency=6,
        minibatch_size=4,
        callback=callback,
    )
    model.session(C, reader(C, folder, model.text), max_samples=100, cv_config=config)
    return {"calls": calls, "state": model.state()}


@in_folder
def case_session_resumes_from_checkpoint(C, rng, folder):
    # Weights, momentum, schedule and the reader's position all come back.
    first, second = Classifier(C, rng), Classifier(C, rng)
    path = os.path.join(folder, "saved", "model")
    first.session(
        C,
        reader(C, folder, first.text),
        max_samples=12,
        checkpoint_config=C.CheckpointConfig(path, frequency=4, preserve_all=True),
    )
    files = sorted(os.listdir(os.path.dirname(path)))
    second.session(
        C,
        reader(C, folder, first.text),
        max_samples=20,
        checkpoint_config=C.CheckpointConfig(path, frequency=4),
    )
    return {"files": files, "first": first.state(), "second": second.state()}


@in_folder
def case_trainer_checkpoint(C, rng, folder):
    model = Classifier(C, rng)
    source, path = reader(C, folder, model.text), os.path.join(folder, "checkpoint")
    model.step(source)
    model.trainer.save_checkpoint(
        path, {"epoch": 3, "note": "warm", "reader": source.get_checkpoint_state()}
    )
    for _ in range(2):
        model.step(source)
    uninterrupted = model.state()
    extra = model.trainer.restore_from_checkpoint(path)
    restored = model.state()
    source.restore_from_checkpoint(extra["reader"])
    for _ in range(2):
        model.step(source)
    as_model = C.combine(
        [C.load_model(path).outputs[0]]
    )  # the criterion's outputs follow the model's
    return {
        "extra": [extra["epoch"], extra["note"]],
        "states": [uninterrupted, restored, model.state()],
        "as a model": as_model.eval({as_model.arguments[0]: model.features[:2]}),
    }


def case_Function_train_and_test_on_arrays(C, rng):
    x, y = C.input_variable(2), C.input_variable(3)
    z = C.layers.Dense(3)(x)
    z.W.value = normal(rng, 2, 3)
    criterion = C.combine([C.cross_entropy_with_softmax(z, y), C.classification_error(z, y)])
    data = (normal(rng, 10, 2), np.eye(3, dtype=np.float32)[rng.randint(3, size=10)])
    learner = C.sgd(z.parameters, C.learning_parameter_schedule(0.5))
    history = criterion.train(data, minibatch_size=4, max_epochs=2, parameter_learners=[learner])
    test = criterion.test(data, minibatch_size=4)
    return {
        "epochs": [(e.loss, e.metric, e.samples) for e in history.epoch_summaries],
        "updates": [(u.loss, u.metric, u.samples) for u in history.updates],
        "test": (test.metric, test.samples),
        "W": z.W.value,
    }


@in_folder
def case_Function_train_on_a_reader(C, rng, folder):
    model = Classifier(C, rng)
    source = reader(C, folder, model.text)
    learner = C.sgd(model.z.parameters, C.learning_parameter_schedule(0.5))
    history = C.combine([model.loss, model.errors]).train(
        source,
        minibatch_size=5,
        model_inputs_to_streams=model.streams(source),
        parameter_learners=[learner],
        epoch_size=10,
        max_epochs=3,
    )
    return {
        "epochs": [(e.loss, e.metric, e.samples) for e in history.epoch_summaries],
        "W": model.z.W.value,
    }


@in_folder
def case_ProgressPrinter(C, rng, folder):
    # The metric is printed as a percentage. Timings are cut from the lines.
    with open(os.path.join(folder, "log"), "w+") as log, contextlib.redirect_stdout(log):
        model = Classifier(
            C, rng, [C.logging.ProgressPrinter(freq=2, tag="Training", num_epochs=1)]
        )
        source = reader(C, folder, model.text)
        for _ in range(4):
            model.step(source, 5)
        model.trainer.summarize_training_progress()
        model.trainer.test_minibatch(source.next_minibatch(10, input_map=model.streams(source)))
        model.trainer.summarize_test_progress()
        log.seek(0)
        lines = [re.sub(r" [\d.]+s \(.*", "", line.rstrip()) for line in log if "metric" in line]
    return [
        (re.sub(r"\d+\.\d+", "#", line), [float(n) for n in re.findall(r"\d+\.\d+", line)])
        for line in lines
    ]


# Saved models


@in_folder
def case_save_and_load_keep_names_and_axes(C, rng, folder):
    x = C.sequence.input_variable(4, is_sparse=True, name="words", sequence_axis=C.Axis("time"))
    y = C.layers.Dense(2, name="scores")(
        C.layers.Fold(C.layers.GRU(3))(C.layers.Embedding(2, name="embed")(x))
    )
    for p in sorted(y.parameters, key=lambda p: (p.name, p.shape)):
        p.value = normal(rng, *p.shape)
    path = os.path.join(folder, "model")
    y.save(path)
    loaded = C.load_model(path)
    (words,) = loaded.arguments
    return {
        "argument": [
            words.name,
            words.shape,
            words.is_sparse,
            [axis.name for axis in words.dynamic_axes],
        ],
        "name": loaded.name,
        "same uids": [p.uid for p in loaded.parameters] == [p.uid for p in y.parameters],
        "table": loaded.embed.E.value,
        "value": loaded.eval({words: C.Value.one_hot([[1, 3], [0]], 4)}),
    }


@in_folder
def case_load_copies_and_restore_overwrites(C, rng, folder):
    model, path = Classifier(C, rng), os.path.join(folder, "model")
    model.z.save(path)
    with open(path, "rb") as file:
        from_bytes = C.Function.load(file.read())
    model.z.W.value = np.zeros((2, 3), np.float32)
    copy = from_bytes.W.value
    model.z.restore(path)
    return {
        "copy": copy,
        "restored": model.z.W.value,
        "missing file fails": fails(lambda: C.load_model(path + ".missing")),
    }
