"""Draw the guide's pictures, from a run of its code: python docs/pictures.py [FOLDER]"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator, PercentFormatter

DOCS = Path(__file__).resolve().parent
INPUT, MODEL, TRAINING = "#fde9b8", "#cfe3f7", "#e4e4e4"


def run_guide() -> dict[str, Any]:
    """The names that the guide's code defines."""
    names: dict[str, Any] = {}
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "guide.md").read_text("utf-8"), re.DOTALL)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec("\n".join(blocks), names)
    return names


def graph(guide: dict[str, Any]) -> Figure:
    """The guide's graph, with the shape of one sample in each box."""
    figure = Figure(figsize=(8, 2.6))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.55, 4.55), ylim=(-0.5, 1.75))
    axes.set_axis_off()
    pooled = guide["scores"].owner.inputs[-1]
    convolved = pooled.owner.inputs[-1]
    boxes = {}
    for name, text, value, place, colour in [
        ("image", "image", guide["image"], (0, 1), INPUT),
        ("convolved", "/ 16, then\nConvolution2D", convolved, (1, 1), MODEL),
        ("pooled", "MaxPooling", pooled, (2, 1), MODEL),
        ("scores", "scores = Dense", guide["scores"], (3, 1), MODEL),
        ("digit", "digit", guide["digit"], (0, 0), INPUT),
        ("label", "label = one_hot", guide["label"], (3, 0), TRAINING),
        ("loss", "loss", guide["loss"], (4.2, 1), TRAINING),
        ("error", "error", guide["error"], (4.2, 0), TRAINING),
    ]:
        style = {"boxstyle": "round,pad=0.5", "facecolor": colour, "edgecolor": "grey"}
        boxes[name] = axes.text(
            *place, f"{text}\n{value.shape}", ha="center", va="center", bbox=style
        )
    arrows = [("image", "convolved"), ("convolved", "pooled"), ("pooled", "scores")]
    arrows += [
        ("digit", "label"),
        *((a, b) for a in ("scores", "label") for b in ("loss", "error")),
    ]
    for start, end in ((boxes[a], boxes[b]) for a, b in arrows):
        ends = {"patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch()}
        style = {"arrowstyle": "-|>", "color": "black", **ends}
        axes.annotate("", end.get_position(), start.get_position(), arrowprops=style, zorder=4)
    axes.fill([-0.45, 3.5, 3.5, -0.45], [0.55, 0.55, 1.68, 1.68], fill=False, ls="--", ec="grey")
    axes.text(-0.4, 1.5, "The model, with the shape of one sample at each step", style="italic")
    return figure


def errors(guide: dict[str, Any]) -> Figure:
    """The share of wrong answers after each epoch."""
    figure = Figure(figsize=(6, 2.6), layout="constrained")
    axes = figure.subplots()
    epochs = range(1, len(guide["test_errors"]) + 1)
    axes.plot(epochs, guide["test_errors"], "o-", label="test images")
    axes.plot(epochs, guide["train_errors"], "s--", label="training images")
    axes.set(xlabel="epoch", ylabel="wrong answers", xticks=epochs, ylim=(0, None))
    axes.yaxis.set_major_locator(MultipleLocator(0.05))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend()
    return figure


def draw(guide: dict[str, Any], folder: Path) -> None:
    """Write both pictures. The same run gives the same bytes."""
    folder.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "guide"}):
        for picture in (graph, errors):
            picture(guide).savefig(folder / f"{picture.__name__}.svg", metadata={"Date": None})


if __name__ == "__main__":
    draw(run_guide(), Path(sys.argv[1]) if sys.argv[1:] else DOCS / "pictures")
