import functools
import io
import re
import struct

import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.graph_pb2 import GraphDef

import graphkit as C

from .models import Classifier, Recorder


def lines(text):
    """Without the timings, and with losses cut to four decimals."""
    return re.sub(r"(\.\d{4})\d\d", r"\1", re.sub(r" [\d.]+s \(.*/s\)", "", text)).splitlines()


def one_epoch(writer, steps, tests=2):
    model = Classifier(writer)
    model.steps(steps)
    model.trainer.summarize_training_progress()
    for _ in range(tests):
        model.trainer.test_minibatch(model.data)
    model.trainer.summarize_test_progress()


@pytest.mark.parametrize(
    ("settings", "ends"), [((3, 1), [1, 3, 6]), ((0, 2), [1, 3, 7]), ((None, 2), [1, 2])]
)
def test_updates_are_spans_that_restart_with_each_summary(settings, ends):
    model = Classifier(writer := Recorder(*settings))
    for _ in range(2):
        model.steps(7)
        model.trainer.summarize_training_progress()
    assert [updates for _, updates, _ in writer.updates] == 2 * [*zip([0, *ends], ends)]  # noqa: B905
    assert writer.summaries == [(28, 7, 1), (28, 7, 2)]
    assert writer.total_training_updates() == 14


def test_rates_and_momenta_are_written_when_they_change():
    rate = C.learning_parameter_schedule([0.1, 0.05], minibatch_size=4, epoch_size=8)
    learner = functools.partial(C.momentum_sgd, momentum=0.9)
    Classifier(writer := Recorder(), rate, learner=learner).steps(4)
    assert writer.values == [
        ("Learning rate per 4 samples", 0.1),
        ("Momentum per minibatch", 0.9),
        ("Learning rate per 4 samples", 0.05),
    ]


def test_a_gliding_rate_is_written_at_each_tenth():
    rate = C.warmup_schedule(C.cosine_schedule(0.5, 800, final=0.001), 400)
    Classifier(writer := Recorder(), rate).steps(310)
    rates = [value for _, value in writer.values]
    assert 20 <= len(rates) <= 24 and max(rates) == 0.5 and rates[-1] == 0.001


def test_the_printer_gives_cntks_lines(capsys):
    one_epoch(C.logging.ProgressPrinter(3, tag="T", num_epochs=2, test_freq=2), 7)
    assert lines(capsys.readouterr().out) == [
        "Learning rate per minibatch: 0.1",
        " Minibatch[   1-   3]: loss = 1.0869 * 12, metric = 75.00% * 12;",
        " Minibatch[   4-   6]: loss = 0.9297 * 12, metric = 33.33% * 12;",
        "Finished Epoch[1 of 2]: [T] loss = 0.9873 * 28, metric = 50.00% * 28;",
        " Evaluation Minibatch[   1-   2]: metric = 25.00% * 8;",
        "Finished Evaluation [1]: Minibatch[1-2]: metric = 25.00% * 8;",
    ]


def test_a_frequency_of_zero_gives_cntks_table(capsys):
    one_epoch(C.logging.ProgressPrinter(0, test_freq=0, metric_is_pct=False), 7)
    assert lines(capsys.readouterr().out)[4:] == [
        "     1.16       1.16       0.75       0.75             4",
        "     1.09       1.05       0.75       0.75            12",
        "    0.987      0.913        0.5      0.312            28",
        "                           0.25       0.25             4",
        "Finished Evaluation [1]: Minibatch[1-2]: metric = 0.2500 * 8;",
    ]


def test_a_log_file_gets_the_lines_and_the_screen_the_heartbeat(tmp_path, capsys):
    printer = C.logging.ProgressPrinter(log_to_file=tmp_path / "log", rank=1, gen_heartbeat=True)
    one_epoch(printer, 3)
    printer.end_progress_print("fertig ✓")
    logged = lines((tmp_path / "logrank1").read_text(encoding="utf-8"))
    assert logged[5] == "Finished Epoch[1]: loss = 1.0869 * 12, metric = 75.00% * 12;"
    assert logged[-2:] == ["CNTKCommandTrainEnd: train", "fertig ✓"]
    assert lines(capsys.readouterr().out)[1:] == ["PROGRESS: 0.00%"]


def test_a_loop_can_drive_the_printer(capsys):
    printer = C.logging.ProgressPrinter(2)
    for step in range(3):
        printer.update(1.0 + step, 2 + step, 0.25 * step)
    assert (printer.avg_loss_since_last(), printer.avg_metric_since_last()) == (3, 0.5)
    assert printer.epoch_summary() == pytest.approx((20 / 9, 2.75 / 9, 9))
    model = Classifier()
    model.steps(1)
    printer.update_with_trainer(model.trainer, with_metric=True)
    assert printer.avg_metric_since_start() == 0.75
    assert lines(capsys.readouterr().out) == [
        " Minibatch[   1-   2]: loss = 1.6000 * 5, metric = 15.00% * 5;",
        "Finished Epoch[1]: loss = 2.2222 * 9;",
    ]


def test_the_summary_callback_gets_sums():
    calls = []
    one_epoch(C.logging.TrainingSummaryProgressCallback(8, lambda *x: calls.append(x)), 3)
    assert calls == [(0, pytest.approx(13.0431, abs=1e-4), 9, 12)]


def test_parameters_are_counted(capsys):
    C.logging.log_number_of_parameters(Classifier().z)
    C.logging.log_number_of_parameters(C.layers.Dense(3), trace_level=1)
    counted, unknown, *shapes = capsys.readouterr().out.splitlines()
    assert counted == "Training 9 parameters in 2 parameter tensors."
    assert "unspecified" in unknown and "\t(3,)" in shapes


def events(folder):
    (path,) = folder.iterdir()
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        yield Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


def test_tensorboard_gets_cntks_tags_and_the_graph(tmp_path):
    writer = C.logging.TensorBoardProgressWriter(3, tmp_path, model=Classifier().z)
    one_epoch(writer, 4)
    _, graph, *rest = events(tmp_path)
    writer.close()
    found = {x.tag: (event.step, x.simple_value) for event in rest for x in event.summary.value}
    assert found["minibatch/avg_loss"] == (3, pytest.approx(1.086921))
    assert found["summary/avg_metric"] == (1, 11 / 16)
    assert found["minibatch/test_avg_metric"][0] == 4
    dense, *leaves = GraphDef.FromString(graph.graph_def).node
    assert (dense.op, dense.input) == ("Dense", [leaf.name for leaf in leaves])
    with pytest.raises(RuntimeError, match="closed"):
        writer.write_value("late", 1, 1)


def test_tensorboard_gets_images_in_rgb_and_nothing_from_other_ranks(tmp_path):
    blue = np.zeros((2, 3, 4, 5), np.float32)
    blue[:, 0] = 0.5
    for rank in (0, 1):
        writer = C.logging.TensorBoardProgressWriter(log_dir=tmp_path, rank=rank)
        writer.write_image("sky", {C.input_variable((3, 4, 5)): blue}, 7)
        writer.close()
    _, second = list(events(tmp_path))[-1].summary.value
    picture = Image.open(io.BytesIO(second.image.encoded_image_string))
    assert (picture.size, picture.getpixel((0, 0))) == ((5, 4), (0, 0, 255))
