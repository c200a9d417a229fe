"""Further architectures, in the form of models.py. Run them with `--module others`."""

from models import Model, indices, normal, transformer_block
from numpy.random import Generator
from toolkits import Layers, Tensor


def conv_norm(T: Layers, x: Tensor, width: int, size: int, **options: int) -> Tensor:
    """A convolution, then batch normalisation."""
    return T.batch_norm(T.conv(x, width, size, **options))


def classify(T: Layers, x: Tensor, label: Tensor, classes: int) -> Tensor:
    """The loss of a linear classifier on the mean of each channel."""
    return T.cross_entropy(T.dense(T.mean(x, (1, 2)), classes), label)


def vision_transformer(rng: Generator, large: bool) -> Model:
    """Attention over an image's patches."""
    n, side, patch, width, depth = (64, 224, 16, 384, 12) if large else (8, 64, 8, 192, 4)
    patches = (side // patch) ** 2

    def loss(T: Layers, x: Tensor, label: Tensor) -> Tensor:
        x = T.transpose(T.reshape(T.conv(x, width, patch, patch, pad=False), (width, patches)))
        x = x + T.weight((patches, width), 0.1)
        for _ in range(depth):
            x = transformer_block(T, x, width // 64, causal=False)
        return T.cross_entropy(T.dense(T.mean(T.layer_norm(x), (0,)), 1000), label)

    return [normal(rng, n, 3, side, side), indices(rng, 1000, n)], loss, "adam"


def densenet(rng: Generator, large: bool) -> Model:
    """Each layer reads the channels of all layers before it in its stage."""
    n, growth, layers = (128, 32, 12) if large else (8, 12, 6)

    def norm_conv(T: Layers, x: Tensor, width: int, size: int) -> Tensor:
        return T.conv(T.relu(T.batch_norm(x)), width, size)

    def loss(T: Layers, x: Tensor, label: Tensor) -> Tensor:
        x = T.conv(x, 2 * growth, 3)
        for stage in range(3):
            if stage:
                x = T.max_pool(norm_conv(T, x, T.shape(x)[0] // 2, 1))
            for _ in range(layers):
                x = T.concatenate([x, norm_conv(T, norm_conv(T, x, 4 * growth, 1), growth, 3)], 0)
        return classify(T, T.relu(T.batch_norm(x)), label, 10)

    return [normal(rng, n, 3, 32, 32), indices(rng, 10, n)], loss, "sgd"


def resnext(rng: Generator, large: bool) -> Model:
    """Bottleneck blocks whose 3x3 convolutions have 32 groups."""
    n, side = (64, 224) if large else (8, 64)

    def block(T: Layers, x: Tensor, width: int, stride: int) -> Tensor:
        h = T.relu(conv_norm(T, x, width // 2, 1))
        h = T.relu(conv_norm(T, h, width // 2, 3, stride=stride, groups=32))
        h = conv_norm(T, h, width, 1)
        if T.shape(x) != T.shape(h):
            x = conv_norm(T, x, width, 1, stride=stride)
        return T.relu(x + h)

    def loss(T: Layers, x: Tensor, label: Tensor) -> Tensor:
        x = T.max_pool(T.relu(conv_norm(T, x, 64, 7, stride=2)))
        for width, stride in [(256, 1), (512, 2), (1024, 2)]:
            x = block(T, block(T, x, width, stride), width, 1)
        return classify(T, x, label, 1000)

    return [normal(rng, n, 3, side, side), indices(rng, 1000, n)], loss, "sgd"


def dilated(rng: Generator, large: bool) -> Model:
    """A prediction for each pixel, from a context that doubles with each layer."""
    n, side, width = (16, 256, 64) if large else (4, 64, 32)

    def loss(T: Layers, x: Tensor, target: Tensor) -> Tensor:
        for dilation in (1, 2, 4, 8, 16, 1):
            x = T.relu(conv_norm(T, x, width, 3, dilation=dilation))
        return T.squared_error(T.conv(x, 1, 1), target)

    return [normal(rng, n, 3, side, side), normal(rng, n, 1, side, side)], loss, "adam"


def wavenet(rng: Generator, large: bool) -> Model:
    """A denoiser of sound: gated, dilated 1-D convolutions that look both ways."""
    n, length, width, depth = (8, 16384, 128, 20) if large else (4, 2048, 32, 8)

    def loss(T: Layers, x: Tensor, clean: Tensor) -> Tensor:
        x, skips = T.conv(x, width, 1), []
        for layer in range(depth):
            signal, gate = [T.conv(x, width, 3, dilation=2 ** (layer % 10)) for _ in range(2)]
            h = T.tanh(signal) * T.sigmoid(gate)
            skips.append(T.conv(h, 2 * width, 1))
            if layer < depth - 1:  # the last layer feeds only its skip
                x = x + T.conv(h, width, 1)
        h = T.relu(T.conv(T.relu(sum(skips[1:], skips[0])), 2 * width, 1))
        return T.squared_error(T.conv(h, 1, 1), clean)

    return [normal(rng, n, 1, length), normal(rng, n, 1, length)], loss, "adam"


def atari(rng: Generator, large: bool) -> Model:
    """The step of DQN. It has the same size on a GPU, as it does in practice."""
    n, actions = 32, 6

    def loss(T: Layers, x: Tensor, chosen: Tensor, target: Tensor) -> Tensor:
        for width, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            x = T.relu(T.conv(x, width, size, stride, pad=False))
        values = T.dense(T.relu(T.dense(T.reshape(x, (64 * 7 * 7,)), 512)), actions)
        return T.squared_error(T.mean(values * chosen, (0,)) * actions, target)

    chosen = (indices(rng, actions, n, 1) == range(actions)).astype("float32")
    return [rng.random((n, 4, 84, 84), "float32"), chosen, normal(rng, n)], loss, "adam"


def resnet110(rng: Generator, large: bool) -> Model:
    """A deep, narrow network for CIFAR. Its many layers show the time to the first step."""
    n = 128 if large else 8

    def block(T: Layers, x: Tensor, width: int, stride: int) -> Tensor:
        h = T.conv(T.relu(conv_norm(T, x, width, 3, stride=stride)), width, 3)
        # A damped branch keeps rounding from growing over 54 blocks, so toolkits can agree.
        h = 0.1 * T.batch_norm(h)
        return T.relu(h + (x if stride == 1 else conv_norm(T, x, width, 1, stride=stride)))

    def loss(T: Layers, x: Tensor, label: Tensor) -> Tensor:
        x = T.relu(conv_norm(T, x, 16, 3))
        for width, stride in [(16, 1), (32, 2), (64, 2)]:
            for depth in range(18):
                x = block(T, x, width, 1 if depth else stride)
        return classify(T, x, label, 10)

    return [normal(rng, n, 3, 32, 32), indices(rng, 10, n)], loss, "sgd"


MODELS = [vision_transformer, densenet, resnext, dilated, wavenet, atari, resnet110]
