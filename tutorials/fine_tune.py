"""Teach a pretrained transformer to sort requests, export it, and check it in onnxruntime.

The transformer is all-MiniLM-L6-v2 by Sentence Transformers (Apache 2.0), as Xenova exported it to
ONNX. The first run downloads its 90 MB from huggingface.co, unless `--model` names a folder that
holds `tokenizer.json` and `onnx/model.onnx`.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Padding, Tokenizer
from tqdm import trange

import graphkit as C

REPOSITORY, FILES = "Xenova/all-MiniLM-L6-v2", ("tokenizer.json", "onnx/model.onnx")
HEAD_STEPS, HEAD_RATE = 200, 1e-2
#: Small steps, and few of them, so that the transformer keeps what it knows.
TUNING_STEPS, TUNING_RATE = 10, 2e-5
GOAL, TOLERANCE = 0.85, 1e-4

#: Model-written and model-labelled. The last `HELD_OUT` of each topic are only for testing.
REQUESTS = {
    "billing": [
        "I was charged twice this month",
        "Can you send me last year's invoices?",
        "Why did the price of my plan go up?",
        "I would like my money back",
        "My card has expired, how do I add a new one?",
        "There is a fee on my statement that I don't recognise",
        "Do you accept bank transfers?",
        "The discount was not taken off the total",
        "When is my next payment due?",
        "The tax on the receipt looks too high",
    ],
    "delivery": [
        "My parcel still has not arrived",
        "Can you ship to Portugal?",
        "The tracking number shows nothing",
        "Please leave the box with my neighbour",
        "How long does express postage take?",
        "The courier went to the wrong house",
        "Where is my order right now?",
        "Could the driver come on Saturday instead?",
        "The package was left out in the rain",
        "It has been stuck at customs for a week",
    ],
    "account": [
        "I forgot my password",
        "How do I change my user name?",
        "Someone else has signed in as me",
        "Please delete my profile and all my data",
        "The verification code never reaches my phone",
        "I want to register with another email address",
        "I am locked out after too many attempts",
        "How do I turn on two-factor authentication?",
        "Can my colleague and I share one login?",
        "The link to reset my credentials has expired",
    ],
    "repair": [
        "The screen stays black when I switch it on",
        "It makes a loud rattling noise",
        "The battery is empty after an hour",
        "One of the buttons has fallen off",
        "It gets very hot and then shuts down",
        "Water is leaking from the bottom",
        "The motor has stopped turning",
        "There is no sound from the left speaker",
        "The hinge snapped when I opened the lid",
        "It smells of burning when plugged in",
    ],
}
HELD_OUT = 4


class Examples(NamedTuple):
    """The transformer's inputs by name, and the number of each text's topic."""

    tokens: dict[str, np.ndarray]
    topics: np.ndarray


def examples(tokenizer: CompiledTokenizer, part: slice) -> Examples:
    """A part of each topic's requests, padded to the longest."""
    pairs = [(text, topic) for topic, texts in enumerate(REQUESTS.values()) for text in texts[part]]
    texts, topics = zip(*pairs, strict=True)
    encoded = tokenizer.encode_batch(texts, padding=Padding())
    tokens = {
        "input_ids": np.array([text.ids for text in encoded], np.int64),
        "attention_mask": np.array([text.attention_mask for text in encoded], np.int64),
        "token_type_ids": np.array([text.type_ids for text in encoded], np.int64),
    }
    return Examples(tokens, np.array(topics, np.float32))


def sentence_encoder(path: str) -> C.Function:
    """The mean of the vectors that the transformer gives a text's tokens, without the padding."""
    transformer = C.Function.load(path, format=C.ModelFormat.ONNX)
    (mask,) = [x for x in transformer.arguments if x.name == "attention_mask"]
    weights = C.expand_dims(C.cast(mask, np.float32), 1)
    total = C.reduce_sum(transformer * weights, axis=0, keepdims=False)
    return total / C.reduce_sum(weights, axis=0, keepdims=False)


def train(logits: C.Function, inputs: dict, topics: np.ndarray, steps: int, rate: float) -> None:
    """Fit all the parameters of `logits`. The data is small, so each step sees all of it."""
    topic = C.input_variable(())
    loss = C.cross_entropy_with_softmax(logits, C.one_hot(topic, len(REQUESTS)))
    learner = C.adam(
        logits.parameters, rate, 0.9, variance_momentum=0.999, minibatch_size=C.learners.IGNORE
    )
    trainer = C.Trainer(logits, loss, learner)
    for _ in (bar := trange(steps, desc=f"{len(logits.parameters)} parameters")):
        trainer.train_minibatch({**inputs, topic: topics})
        bar.set_postfix(loss=trainer.previous_minibatch_loss_average, refresh=False)


def main() -> None:
    """Import, train, export, and check the exported classifier."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the file")
    parser.add_argument("--all", action="store_true", help="then train the transformer too")
    parser.add_argument("--model", type=Path, help="folder of another transformer")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "requests.onnx"

    vocabulary, weights = [
        str(options.model / name) if options.model else hf_hub_download(REPOSITORY, name)
        for name in FILES
    ]
    tokenizer = Tokenizer.from_file(vocabulary).compile()
    training, test = [examples(tokenizer, s) for s in (slice(-HELD_OUT), slice(-HELD_OUT, None))]
    encoder = sentence_encoder(weights)

    # Frozen features are the same in every step, so they are computed once.
    head, features = C.layers.Dense(len(REQUESTS)), C.input_variable(encoder.shape)
    frozen = {features: encoder.eval(training.tokens)}
    train(head(features), frozen, training.topics, HEAD_STEPS, HEAD_RATE)
    # The same head on the encoder. Imported weights are ordinary parameters, so all can be trained.
    logits = head(encoder)
    if options.all:
        train(logits, training.tokens, training.topics, TUNING_STEPS, TUNING_RATE)

    classifier = C.softmax(logits, name="probabilities")
    classifier.save(path, format=C.ModelFormat.ONNX)
    own = classifier.eval(test.tokens)
    (replayed,) = onnxruntime.InferenceSession(path).run(["probabilities"], test.tokens)

    is_right, difference = own.argmax(axis=1) == test.topics, np.abs(own - replayed).max()
    print(f"graphkit:    {is_right.sum()} of {len(is_right)} unseen requests sorted correctly")
    print(f"onnxruntime: probabilities within {difference:.0e} of those; classifier in {path}")
    if not (is_right.mean() >= GOAL and difference <= TOLERANCE):
        sys.exit(f"the classifier missed {GOAL:.0%}, or onnxruntime differs by over {TOLERANCE}.")


if __name__ == "__main__":
    main()
