"""Whole models as people train them, written once against the layers in toolkits.py.

Each takes (rng, large) and returns a batch, a loss formula and an optimiser's name. `large` is the
size for a GPU. Axes are counted without the batch. Indices travel as float32, as CNTK's do.
"""

import numpy as np
from numpy.random import Generator
from toolkits import Batch, Formula, Layers, Tensor

Model = tuple[Batch, Formula, str]


def normal(rng: Generator, *shape: int) -> np.ndarray:
    """Standard normal values."""
    return rng.standard_normal(shape, np.float32)


def indices(rng: Generator, bound: int, *shape: int) -> np.ndarray:
    """Whole numbers below `bound`."""
    return rng.integers(bound, size=shape).astype(np.float32)


def images(rng: Generator, large: bool) -> Batch:
    """Images and their labels, of 1,000 classes."""
    n, side = (64, 224) if large else (8, 96)
    return [normal(rng, n, 3, side, side), indices(rng, 1000, n)]


def resnet18(rng: Generator, large: bool) -> Model:
    """The common image classifier: residual blocks of 3x3 convolutions."""

    def block(T: Layers, x: Tensor, width: int, stride: int) -> Tensor:
        h = T.relu(T.batch_norm(T.conv(x, width, 3, stride)))
        h = T.batch_norm(T.conv(h, width, 3))
        return T.relu(h + (x if stride == 1 else T.batch_norm(T.conv(x, width, 1, stride))))

    def loss(T: Layers, x: Tensor, label: Tensor) -> Tensor:
        x = T.max_pool(T.relu(T.batch_norm(T.conv(x, 64, 7, 2))))
        for width, stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
            x = block(T, block(T, x, width, stride), width, 1)
        return T.cross_entropy(T.dense(T.mean(x, (1, 2)), 1000), label)

    return images(rng, large), loss, "sgd"


def mobilenet(rng: Generator, large: bool) -> Model:
    """Inverted residual blocks, with depthwise convolutions."""

    def block(T: Layers, x: Tensor, width: int, stride: int) -> Tensor:
        wide = 6 * T.shape(x)[0]
        h = T.relu(T.batch_norm(T.conv(x, wide, 1)))
        h = T.relu(T.batch_norm(T.conv(h, wide, 3, stride, groups=wide)))
        h = T.batch_norm(T.conv(h, width, 1))
        return x + h if T.shape(h) == T.shape(x) else h

    def loss(T: Layers, x: Tensor, label: Tensor) -> Tensor:
        x = T.relu(T.batch_norm(T.conv(x, 16, 3, 2)))
        for width, stride in [
            (24, 2),
            (24, 1),
            (32, 2),
            (32, 1),
            (64, 2),
            (64, 1),
            (160, 2),
            (160, 1),
        ]:
            x = block(T, x, width, stride)
        return T.cross_entropy(T.dense(T.mean(x, (1, 2)), 1000), label)

    return images(rng, large), loss, "sgd"


def transformer_block(T: Layers, x: Tensor, heads: int, causal: bool) -> Tensor:
    """Attention and a two-layer network, each normalised first and added to its input."""
    width = T.shape(x)[-1]
    h = T.layer_norm(x)
    x = x + T.dense(T.attention(*[T.dense(h, width) for _ in "qkv"], heads, causal), width)
    return x + T.dense(T.gelu(T.dense(T.layer_norm(x), 4 * width)), width)


def gpt(rng: Generator, large: bool) -> Model:
    """A language model with causal attention."""
    n, length, width, depth, words = (8, 512, 768, 12, 32768) if large else (4, 256, 256, 4, 8192)

    def loss(T: Layers, tokens: Tensor, following: Tensor) -> Tensor:
        x = T.take(T.weight((words, width), 0.1), tokens) + T.weight((length, width), 0.1)
        for _ in range(depth):
            x = transformer_block(T, x, width // 64, causal=True)
        return T.cross_entropy(T.dense(T.layer_norm(x), words), following)

    return [indices(rng, words, n, length), indices(rng, words, n, length)], loss, "adam"


def unet(rng: Generator, large: bool) -> Model:
    """The denoiser of a diffusion model."""
    n, side, width = (32, 64, 64) if large else (4, 32, 32)

    def block(T: Layers, x: Tensor, width: int) -> Tensor:
        for _ in range(2):
            x = T.silu(T.group_norm(T.conv(x, width, 3), 8))
        return x

    def loss(T: Layers, x: Tensor, noise: Tensor) -> Tensor:
        top = block(T, x, width)
        middle = block(T, T.max_pool(top), 2 * width)
        x = block(T, T.max_pool(middle), 4 * width)
        x = block(T, T.concatenate([T.upsample(x, 2 * width), middle], 0), 2 * width)
        x = block(T, T.concatenate([T.upsample(x, width), top], 0), width)
        return T.squared_error(T.conv(x, 3, 1), noise)

    return [normal(rng, n, 3, side, side), normal(rng, n, 3, side, side)], loss, "adam"


def recommender(rng: Generator, large: bool) -> Model:
    """A step touches a few thousand rows of two large tables."""
    n, rows = (8192, 4_000_000) if large else (512, 1_000_000)

    def loss(T: Layers, user: Tensor, history: Tensor, rating: Tensor) -> Tensor:
        person = T.take(T.weight((rows, 32), 0.3), user, sparse=True)
        seen = T.mean(T.take(T.weight((rows // 4, 32), 0.3), history, sparse=True), (0,))
        x = T.concatenate([person, seen, person * seen], 0)
        return T.squared_error(T.dense(T.relu(T.dense(T.relu(T.dense(x, 128)), 64)), 1), rating)

    return [indices(rng, rows, n), indices(rng, rows // 4, n, 20), normal(rng, n, 1)], loss, "sgd"


def graph_network(rng: Generator, large: bool) -> Model:
    """Three rounds of messages on one graph, which is a batch of one."""
    nodes, edges = (100_000, 1_000_000) if large else (5_000, 50_000)

    def loss(T: Layers, x: Tensor, source: Tensor, target: Tensor, label: Tensor) -> Tensor:
        x = T.dense(x, 64)
        for _ in range(3):
            messages = T.relu(T.rows(T.dense(x, 64), source) + T.rows(T.dense(x, 64), target))
            x = T.layer_norm(x + T.dense(T.add_rows(messages, target, nodes), 64))
        return T.cross_entropy(T.dense(x, 16), label)

    ends = [indices(rng, nodes, 1, edges) for _ in range(2)]
    return [normal(rng, 1, nodes, 32), *ends, indices(rng, 16, 1, nodes)], loss, "adam"


def twin_critics(rng: Generator, large: bool) -> Model:
    """The critic step of SAC or TD3. It has the same size on a GPU, as it does in practice."""

    def loss(T: Layers, observation: Tensor, action: Tensor, target: Tensor) -> Tensor:
        x = T.concatenate([observation, action], 0)
        values = [T.dense(T.relu(T.dense(T.relu(T.dense(x, 256)), 256)), 1) for _ in range(2)]
        return T.squared_error(values[0], target) + T.squared_error(values[1], target)

    return [normal(rng, 256, 17), normal(rng, 256, 6), normal(rng, 256, 1)], loss, "adam"


MODELS = [resnet18, mobilenet, gpt, unet, recommender, graph_network, twin_critics]
