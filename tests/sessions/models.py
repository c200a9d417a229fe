"""A small classifier, its data, and a writer that remembers what it is told."""

import numpy as np

import graphkit as C

_rng = np.random.RandomState(0)
FEATURES = _rng.randn(10, 2).astype(np.float32).round(3)
CLASSES = _rng.randint(3, size=10)
LABELS = np.eye(3, dtype=np.float32)[CLASSES]


def reader(folder, randomize=False, **options):
    path = folder / "rows.ctf"
    rows = zip(FEATURES, CLASSES, strict=True)
    path.write_text("".join(f"|x {a:.3f} {b:.3f} |y {label}:1\n" for (a, b), label in rows))
    streams = C.io.StreamDefs(x=C.io.StreamDef("x", 2), y=C.io.StreamDef("y", 3, is_sparse=True))
    return C.io.MinibatchSource(C.io.CTFDeserializer(path, streams), randomize=randomize, **options)


class Classifier:
    def __init__(self, writers=None, rate=0.1, dropout=0, learner=C.sgd):
        self.x, self.y = C.input_variable(2, name="x"), C.input_variable(3, name="y")
        self.z = C.layers.Dense(3, name="z")(C.dropout(self.x, dropout, 5) if dropout else self.x)
        self.z.W.value = np.arange(6, dtype=np.float32).reshape(2, 3) / 5
        self.criterion = C.combine(
            C.cross_entropy_with_softmax(self.z, self.y), C.classification_error(self.z, self.y)
        )
        self.learner = learner(self.z.parameters, rate)
        self.trainer = C.Trainer(self.z, self.criterion, self.learner, writers)
        self.data = {self.x: FEATURES[:4], self.y: LABELS[:4]}

    @property
    def seen(self):
        return self.trainer.total_number_of_samples_seen

    def steps(self, count):
        for _ in range(count):
            self.trainer.train_minibatch(self.data)

    def streams(self, source):
        return {self.x: source["x"], self.y: source["y"]}

    def session(self, source, size=4, **options):
        C.training_session(self.trainer, source, size, self.streams(source), **options).train()

    def error(self, count=10):
        return np.mean(self.z.eval(FEATURES[:count]).argmax(1) != CLASSES[:count])


class Recorder(C.logging.ProgressWriter):
    def __init__(self, *frequencies):
        super().__init__(*frequencies)
        self.__disown__()
        self.updates, self.summaries, self.tests, self.values = [], [], [], []

    def on_write_training_update(self, samples, updates, loss, metric):
        self.updates.append((samples, updates, loss))

    def on_write_training_summary(self, samples, updates, summaries, loss, metric, elapsed):
        self.summaries.append((samples, updates, summaries))

    def on_write_test_summary(self, samples, updates, summaries, metric, elapsed):
        self.tests.append((samples, updates, metric))

    def write(self, key, value):
        self.values.append((key, value))
