"""The same layers in graphkit, PyTorch and JAX, each by that toolkit's best ordinary means."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Tensor = Any  # each toolkit has its own type
Batch = list[Tensor]
Formula = Callable[..., Tensor]  # from the layers and a batch's tensors to the loss
Step = Callable[[Batch], float]  # trains on a batch, and returns its loss

RATES = {"sgd": 1e-2, "adam": 1e-4}


class Layers:
    """What a model is written against. Each toolkit adds its own operations, and a `trainer`.

    Weights are drawn in the order of their use, so every toolkit gets the same ones.
    """

    def __init__(self) -> None:
        self.rng, self.weights, self.used = np.random.default_rng(1), [], 0

    def weight(self, shape: tuple[int, ...], std: float = 0.0, mean: float = 0.0) -> Tensor:
        """The next weight, drawn from a normal distribution on its first use."""
        if self.used == len(self.weights):
            self.weights.append(
                self.parameter(mean + std * self.rng.standard_normal(shape, np.float32))
            )
        self.used += 1
        return self.weights[self.used - 1]

    def scale_and_bias(self, size: int) -> tuple[Tensor, Tensor]:
        """The weights of a normalisation."""
        return self.weight((size,), mean=1.0), self.weight((size,))

    def dense(self, x: Tensor, width: int) -> Tensor:
        """An affine map of the last axis."""
        inputs = self.shape(x)[-1]
        return self.affine(x, self.weight((inputs, width), inputs**-0.5), self.weight((width,)))

    def conv(
        self,
        x: Tensor,
        channels: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        pad: bool = True,
    ) -> Tensor:
        """In one or two dimensions. Padding keeps the size, apart from the stride."""
        inputs, *space = self.shape(x)
        shape = (channels, inputs // groups, *[size] * len(space))
        kernel = self.weight(shape, math.prod(shape[1:]) ** -0.5)
        return self.convolve(
            x, kernel, len(space), stride, groups, dilation, pad * (size // 2) * dilation
        )

    def upsample(self, x: Tensor, channels: int) -> Tensor:
        """A 2x2 transposed convolution with a stride of 2."""
        inputs = self.shape(x)[0]
        return self.convolve_transposed(x, self.weight((inputs, channels, 2, 2), inputs**-0.5))

    def silu(self, x: Tensor) -> Tensor:
        """The sigmoid-weighted linear unit."""
        return x * self.sigmoid(x)


class Graphkit(Layers):
    """graphkit's layers. It has no variants."""

    def __init__(self, device: str, variant: set[str]) -> None:
        import graphkit as C

        super().__init__()
        C.try_set_default_device(C.gpu(0) if device == "cuda" else C.cpu())
        self.C = C
        self.relu, self.sigmoid, self.gelu, self.tanh = C.relu, C.sigmoid, C.gelu, C.tanh
        self.parameter = lambda value: C.parameter(init=value)
        self.shape = lambda x: x.shape
        self.affine = lambda x, w, b: C.times(x, w) + b
        self.concatenate = lambda xs, axis: C.splice(*xs, axis=axis)
        self.reshape, self.transpose = C.reshape, lambda x: C.swapaxes(x, 0, 1)
        self.mean = lambda x, axes: C.reduce_mean(x, list(axes), keepdims=False)
        self.take = lambda table, index, sparse=False: C.gather(table, index)
        self.rows = C.gather
        self.max_pool = lambda x: C.pooling(x, C.MAX_POOLING, (2, 2), (2, 2))
        self.squared_error = lambda x, y: C.reduce_mean(C.square(x - y))

    def convolve(
        self,
        x: Tensor,
        kernel: Tensor,
        rank: int,
        stride: int,
        groups: int,
        dilation: int,
        pad: int,
    ) -> Tensor:
        return self.C.convolution(
            kernel,
            x,
            strides=(stride,) * rank,
            auto_padding=[False] + [bool(pad)] * rank,
            dilation=(dilation,) * rank,
            groups=groups,
        )

    def convolve_transposed(self, x: Tensor, kernel: Tensor) -> Tensor:
        return self.C.convolution_transpose(kernel, x, strides=(2, 2), auto_padding=[False])

    def batch_norm(self, x: Tensor) -> Tensor:
        C, size = self.C, x.shape[0]
        statistics = C.constant(0, size), C.constant(0, size)
        return C.batch_normalization(
            x, *self.scale_and_bias(size), *statistics, True, running_count=C.constant(0)
        )

    def group_norm(self, x: Tensor, groups: int) -> Tensor:
        return self.C.group_normalization(x, *self.scale_and_bias(x.shape[0]), groups)

    def layer_norm(self, x: Tensor) -> Tensor:
        C, (scale, bias) = self.C, self.scale_and_bias(x.shape[-1])
        centred = x - C.reduce_mean(x, axis=-1)
        return centred * C.rsqrt(C.reduce_mean(C.square(centred), axis=-1) + 1e-5) * scale + bias

    def attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool) -> Tensor:
        return self.C.scaled_dot_product_attention(q, k, v, num_heads=heads, causal=causal)

    def add_rows(self, values: Tensor, index: Tensor, count: int) -> Tensor:
        return self.C.scatter_add(self.C.constant(0, (count, values.shape[-1])), index, values)

    def cross_entropy(self, logits: Tensor, label: Tensor) -> Tensor:
        C = self.C
        return C.reduce_mean(
            C.cross_entropy_with_softmax(logits, C.one_hot(label, logits.shape[-1]))
        )

    def trainer(self, formula: Formula, batch: Batch, optimiser: str) -> Step:
        C = self.C
        inputs = [C.input_variable(x.shape[1:]) for x in batch]
        loss = formula(self, *inputs)
        options = {"momentum": 0.9, "variance_momentum": 0.999} if optimiser == "adam" else {}
        learner = getattr(C, optimiser)(
            self.weights, RATES[optimiser], minibatch_size=C.IGNORE, **options
        )
        trainer = C.Trainer(loss, (loss, None), learner)

        def step(batch: Batch) -> float:
            trainer.train_minibatch(dict(zip(inputs, batch, strict=True)))
            return trainer.previous_minibatch_loss_average

        return step


class Torch(Layers):
    """PyTorch's layers.

    Variants: `compile`; on a GPU `tf32`, or `bf16` (autocast). Without those, products are float32.
    """

    def __init__(self, device: str, variant: set[str]) -> None:
        import torch

        super().__init__()
        self.torch, self.device, self.variant = torch, device, variant
        F = self.F = torch.nn.functional
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = bool(
            {"tf32", "bf16"} & variant
        )
        self.relu, self.sigmoid, self.tanh = F.relu, F.sigmoid, F.tanh
        self.gelu, self.silu = F.gelu, F.silu
        self.shape = lambda x: x.shape[1:]
        self.affine = lambda x, w, b: F.linear(x, w.T, b)
        self.concatenate = lambda xs, axis: torch.cat(xs, axis + 1)
        self.reshape = lambda x, shape: x.reshape(len(x), *shape)
        self.transpose = lambda x: x.transpose(1, 2)
        self.mean = lambda x, axes: x.mean([axis + 1 for axis in axes])
        sparse_allowed = "compile" not in variant
        self.take = lambda table, index, sparse=False: F.embedding(
            index.long(), table, sparse=sparse and sparse_allowed
        )
        self.rows = lambda x, index: x[0].index_select(0, index[0].long())[None]
        self.max_pool = lambda x: F.max_pool2d(x, 2)
        self.squared_error = lambda x, y: F.mse_loss(x.float(), y)
        self.convolve_transposed = lambda x, kernel: F.conv_transpose2d(x, kernel, stride=2)
        self.group_norm = lambda x, groups: F.group_norm(
            x, groups, *self.scale_and_bias(x.shape[1])
        )
        self.layer_norm = lambda x: F.layer_norm(x, x.shape[-1:], *self.scale_and_bias(x.shape[-1]))
        self.batch_norm = lambda x: F.batch_norm(
            x, None, None, *self.scale_and_bias(x.shape[1]), True
        )

    def _laid_out(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=self.torch.channels_last) if x.ndim == 4 else x

    def parameter(self, value: np.ndarray) -> Tensor:
        return self._laid_out(self.torch.tensor(value, device=self.device)).requires_grad_()

    def weight(self, shape: tuple[int, ...], std: float = 0.0, mean: float = 0.0) -> Tensor:
        return next(self.supply) if self.supply else super().weight(shape, std, mean)

    def convolve(
        self,
        x: Tensor,
        kernel: Tensor,
        rank: int,
        stride: int,
        groups: int,
        dilation: int,
        pad: int,
    ) -> Tensor:
        convolve = self.F.conv2d if rank == 2 else self.F.conv1d
        return convolve(self._laid_out(x), kernel, None, stride, pad, dilation, groups)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool) -> Tensor:
        q, k, v = [x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v)]
        return (
            self.F.scaled_dot_product_attention(q, k, v, is_causal=causal)
            .transpose(1, 2)
            .flatten(2)
        )

    def add_rows(self, values: Tensor, index: Tensor, count: int) -> Tensor:
        return values.new_zeros(count, values.shape[-1]).index_add(0, index[0].long(), values[0])[
            None
        ]

    def cross_entropy(self, logits: Tensor, label: Tensor) -> Tensor:
        return self.F.cross_entropy(logits.reshape(-1, logits.shape[-1]), label.long().reshape(-1))

    def trainer(self, formula: Formula, batch: Batch, optimiser: str) -> Step:
        torch, self.supply = self.torch, None
        with torch.no_grad():  # a first pass creates the weights
            formula(self, *[torch.as_tensor(x[:2], device=self.device) for x in batch])

        def loss_of(*inputs: Tensor) -> Tensor:
            self.supply = iter(self.weights)
            with torch.autocast(self.device, torch.bfloat16, enabled="bf16" in self.variant):
                return formula(self, *inputs)

        if "compile" in self.variant:
            loss_of = torch.compile(
                loss_of, fullgraph=True, mode="reduce-overhead" if self.device == "cuda" else None
            )
        rate = RATES[optimiser]
        update = (
            torch.optim.SGD(self.weights, rate)
            if optimiser == "sgd"
            else torch.optim.Adam(self.weights, rate, fused=True)
        )

        def step(batch: Batch) -> float:
            update.zero_grad()
            loss = loss_of(*[torch.as_tensor(x, device=self.device) for x in batch])
            loss.backward()
            update.step()
            return loss.item()

        return step


class Jax(Layers):
    """JAX's layers. Variant: `tf32`, which is JAX's default on a GPU."""

    def __init__(self, device: str, variant: set[str]) -> None:
        import jax

        super().__init__()
        jax.config.update("jax_platforms", device)
        jax.config.update(
            "jax_default_matmul_precision", "tensorfloat32" if "tf32" in variant else "float32"
        )
        self.jax, xp, nn = jax, jax.numpy, jax.nn
        self.relu, self.sigmoid, self.tanh = nn.relu, nn.sigmoid, xp.tanh
        self.gelu = lambda x: nn.gelu(x, approximate=False)
        self.parameter = lambda value: value
        self.shape = lambda x: x.shape[1:]
        self.affine = lambda x, w, b: x @ w + b
        self.concatenate = lambda xs, axis: xp.concatenate(xs, axis + 1)
        self.reshape = lambda x, shape: x.reshape(len(x), *shape)
        self.transpose = lambda x: x.swapaxes(1, 2)
        self.mean = lambda x, axes: x.mean([axis + 1 for axis in axes])
        self.take = lambda table, index, sparse=False: xp.asarray(table)[index.astype("int32")]
        self.rows = lambda x, index: x[0][index[0].astype("int32")][None]
        self.max_pool = lambda x: jax.lax.reduce_window(
            x, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"
        )
        self.squared_error = lambda x, y: ((x - y) ** 2).mean()

    def convolve(
        self,
        x: Tensor,
        kernel: Tensor,
        rank: int,
        stride: int,
        groups: int,
        dilation: int,
        pad: int,
    ) -> Tensor:
        return self.jax.lax.conv_general_dilated(
            x,
            kernel,
            (stride,) * rank,
            [(pad, pad)] * rank,
            rhs_dilation=(dilation,) * rank,
            feature_group_count=groups,
        )

    def convolve_transposed(self, x: Tensor, kernel: Tensor) -> Tensor:
        numbers = "NCHW", "OIHW", "NCHW"
        return self.jax.lax.conv_transpose(
            x, kernel, (2, 2), "VALID", dimension_numbers=numbers, transpose_kernel=True
        )

    def _channelwise(self, x: Tensor) -> Tensor:
        scale, bias = [w.reshape(-1, *[1] * (x.ndim - 2)) for w in self.scale_and_bias(x.shape[1])]
        return x * scale + bias

    def batch_norm(self, x: Tensor) -> Tensor:
        return self._channelwise(self.jax.nn.standardize(x, (0, *range(2, x.ndim))))

    def group_norm(self, x: Tensor, groups: int) -> Tensor:
        return self._channelwise(
            self.jax.nn.standardize(x.reshape(len(x), groups, -1)).reshape(x.shape)
        )

    def layer_norm(self, x: Tensor) -> Tensor:
        scale, bias = self.scale_and_bias(x.shape[-1])
        return self.jax.nn.standardize(x) * scale + bias

    def attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool) -> Tensor:
        split = [x.reshape(*x.shape[:2], heads, -1) for x in (q, k, v)]
        return self.jax.nn.dot_product_attention(*split, is_causal=causal).reshape(q.shape)

    def add_rows(self, values: Tensor, index: Tensor, count: int) -> Tensor:
        return self.jax.ops.segment_sum(values[0], index[0].astype("int32"), count)[None]

    def cross_entropy(self, logits: Tensor, label: Tensor) -> Tensor:
        picked = self.jax.numpy.take_along_axis(logits, label.astype("int32")[..., None], -1)
        return (self.jax.nn.logsumexp(logits, -1, keepdims=True) - picked).mean()

    def trainer(self, formula: Formula, batch: Batch, optimiser: str) -> Step:
        jax, xp, rate = self.jax, self.jax.numpy, RATES[optimiser]
        jax.eval_shape(lambda *inputs: formula(self, *inputs), *batch)  # creates the weights

        def loss_of(weights: list[Tensor], inputs: Batch) -> Tensor:
            self.weights, self.used = weights, 0
            return formula(self, *inputs)

        def update(state: Any, inputs: Batch) -> tuple[Any, Tensor]:
            weights, mean, square, count = state
            loss, grads = jax.value_and_grad(loss_of)(weights, inputs)
            if optimiser == "adam":
                mean = [0.9 * m + 0.1 * g for m, g in zip(mean, grads, strict=True)]
                square = [0.999 * s + 0.001 * g * g for s, g in zip(square, grads, strict=True)]
                correction = xp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
                grads = [
                    correction * m / (xp.sqrt(s) + 1e-8) for m, s in zip(mean, square, strict=True)
                ]
            return (
                [w - rate * g for w, g in zip(weights, grads, strict=True)],
                mean,
                square,
                count + 1,
            ), loss

        moments = [
            [xp.zeros_like(w) for w in self.weights if optimiser == "adam"] for _ in range(2)
        ]
        state = [xp.array(w) for w in self.weights], *moments, xp.float32(1)
        update = jax.jit(update, donate_argnums=0)

        def step(batch: Batch) -> float:
            nonlocal state
            state, loss = update(state, batch)
            return float(loss)

        return step


TOOLKITS = {"graphkit": Graphkit, "torch": Torch, "jax": Jax}
