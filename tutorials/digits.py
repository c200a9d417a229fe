"""Train a convolutional network to read handwritten digits, test it, and quantize it to 8 bits.

The 1,797 images of 8 x 8 pixels come with scikit-learn. They are from "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), in the UCI Machine Learning Repository.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import graphkit as C

IMAGE, CLASSES, BRIGHTEST = (1, 8, 8), 10, 16
GOAL, HELD_OUT = 0.97, 0.25
MINIBATCH = 32
#: In 8 bits: the share of the float file's size, and the change in accuracy.
MAX_SIZE, MAX_CHANGE = 1 / 3, 0.005


def network(seed: int) -> C.Function:
    """From an image to a score for each digit."""
    seeds = iter(np.random.default_rng(seed).integers(2**31, size=4).tolist())

    def stage(filters: int) -> list[C.Function]:
        init = C.he_normal(seed=next(seeds))
        return [
            C.layers.Convolution2D(3, filters, init=init, pad=True, bias=False),
            C.layers.BatchNormalization(map_rank=1, normalization_time_constant=500),
            C.relu,
            C.layers.MaxPooling((2, 2), strides=2),
        ]

    return C.layers.Sequential(
        [
            *stage(32),  # (32, 4, 4)
            *stage(64),  # (64, 2, 2)
            C.layers.Dropout(0.25, seed=next(seeds)),
            C.layers.Dense(CLASSES, init=C.glorot_uniform(seed=next(seeds))),
        ]
    )


def train(images: np.ndarray, digits: np.ndarray, epochs: int, seed: int) -> C.Function:
    """A classifier, fitted to the images in shuffled minibatches."""
    image, digit = C.input_variable(IMAGE, name="image"), C.input_variable((), name="digit")
    scores = network(seed)(image / BRIGHTEST)
    loss = C.cross_entropy_with_softmax(scores, C.one_hot(digit, CLASSES))

    # The rate drops for the last third. With IGNORE, it applies to the mean gradient.
    rate = C.learning_parameter_schedule(
        [3e-3, 3e-3, 3e-4], C.learners.IGNORE, epoch_size=len(images) * epochs // 3
    )
    learner = C.adam(
        scores.parameters, rate, 0.9, variance_momentum=0.999, minibatch_size=C.learners.IGNORE
    )
    trainer = C.Trainer(scores, loss, learner)

    rng = np.random.default_rng(seed)
    for _ in (bar := trange(epochs, desc="epoch")):
        for rows in np.array_split(rng.permutation(len(images)), len(images) // MINIBATCH):
            trainer.train_minibatch({image: images[rows], digit: digits[rows]})
        bar.set_postfix_str(f"loss {trainer.previous_minibatch_loss_average:.4f}")
    return scores


def main() -> None:
    """Split the digits, train on most of them, and test on the rest, also in 8 bits."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="seed of the split and the training")
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the file")
    parser.add_argument("--short", action="store_true", help="fewer epochs")
    options = parser.parse_args()
    epochs, seed = 6 if options.short else 15, options.seed

    pixels, digits = load_digits(return_X_y=True)
    images, digits = pixels.reshape(-1, *IMAGE).astype(np.float32), digits.astype(np.float32)
    seen, unseen, seen_digits, unseen_digits = train_test_split(
        images, digits, test_size=HELD_OUT, stratify=digits, random_state=seed
    )
    classifier = train(seen, seen_digits, epochs, seed)
    accuracy = np.mean(classifier.eval(unseen).argmax(axis=1) == unseen_digits)

    # The training images show the range of each inner value.
    path = options.output / "digits.onnx"
    small = C.quantize(classifier, seen, path)
    (scores,) = onnxruntime.InferenceSession(path).run(None, {"image": unseen})
    small_accuracy = np.mean(scores.argmax(axis=1) == unseen_digits)

    print(f"accuracy:  {accuracy:.4f} on {len(unseen)} held-out digits")
    print(f"quantized: {small_accuracy:.4f} in onnxruntime, from {path}")
    print(small)
    if accuracy < GOAL:
        sys.exit(f"the classifier did not reach {GOAL}.")
    if small.size > MAX_SIZE * small.float_size or abs(small_accuracy - accuracy) > MAX_CHANGE:
        sys.exit(f"in 8 bits it is over {MAX_SIZE:.0%} of the size, or {MAX_CHANGE:.1%} off.")


if __name__ == "__main__":
    main()
