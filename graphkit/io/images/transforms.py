"""Changes made to each image as it is read, listed in `StreamDef(transforms=[...])`."""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np

from graphkit.files import FileName, user_path
from graphkit.io.images.resizing import INTERPOLATIONS, resize
from graphkit.io.minibatch import whole_number

__all__ = ["color", "crop", "mean", "scale"]

_Range = tuple[float, float]
_Shape = tuple[int, ...] | None
# Where multiview10 crops, as shares of the spare height and width: the corners, then the centre.
_VIEWS = ((0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0.5))
_CROP_ATTEMPTS = 10


class Transform(abc.ABC):
    """Internal: a function of an image, which is (rows, columns, channels) in BGR order."""

    #: How many samples it makes of each image.
    views = 1
    #: Whether images are to be read with one channel.
    wants_grey = False

    @abc.abstractmethod
    def __call__(self, image: np.ndarray, random: np.random.Generator, view: int) -> np.ndarray:
        """The changed image."""

    def shape_after(self, shape: _Shape) -> _Shape:
        """The (channels, rows, columns) of its results. None means that only an image can tell."""
        return shape


def crop(
    crop_type: str = "center",
    crop_size: Any = 0,
    side_ratio: Any = 0.0,
    area_ratio: Any = 0.0,
    aspect_ratio: Any = 1.0,
    jitter_type: str = "none",
) -> Transform:
    """Cut out a box: at the "center", at random ("randomside", "randomarea") or as "multiview10".

    Its size is `crop_size`, which may be (width, height), or a share of the shorter side or of the
    area, stretched to `aspect_ratio` in width or in height, at random. If no such box fits, it is
    the whole image. A ratio may be a (low, high) pair, from which "uniratio" jitter draws; without
    jitter it is the low end. Half of the random crops are mirrored.
    """
    kind = _choice(crop_type, "crop_type", ("center", "randomside", "randomarea", "multiview10"))
    jitters = _choice(jitter_type, "jitter_type", ("none", "uniratio")) == "uniratio"
    width, height = (whole_number(length, "crop_size") for length in _pair(crop_size, "crop_size"))
    side = _range(side_ratio, "side_ratio", 1, jitters)
    area = _range(area_ratio, "area_ratio", 1, jitters)
    aspect = _range(aspect_ratio, "aspect_ratio", math.inf, jitters)
    if side[1] and area[1]:
        raise ValueError("give side_ratio or area_ratio, not both.")
    if bool(width) != bool(height) or not aspect[0]:
        raise ValueError("a crop cannot have a side or an aspect_ratio of 0.")
    return _Crop(kind, (height, width), side, area, aspect)


def scale(
    width: int,
    height: int,
    channels: int,
    interpolations: str = "linear",
    scale_mode: str = "fill",
    pad_value: int = -1,
) -> Transform:
    """Resize, by "nearest", "linear", "cubic" or "lanczos" interpolation. One channel is grey.

    "fill" stretches the image. "crop" keeps its proportions and cuts off the excess. "pad" keeps
    them and fills the rest with `pad_value`, or with the nearest pixel if that is -1.
    """
    if channels not in (1, 3):
        raise ValueError(f"channels must be 1 or 3, not {channels!r}.")
    if not -1 <= pad_value <= 255:
        raise ValueError(f"pad_value must be from 0 to 255, or -1, not {pad_value!r}.")
    return _Scale(
        (int(channels), whole_number(height, "height", 1), whole_number(width, "width", 1)),
        _choice(interpolations, "interpolations", INTERPOLATIONS),
        _choice(scale_mode, "scale_mode", ("fill", "crop", "pad")),
        pad_value,
    )


def mean(filename: FileName) -> Transform:
    """Subtract the image in an OpenCV XML file with `Channel`, `Row`, `Col` and `MeanImg`."""
    if not filename:  # CNTK's way to have no mean
        return _Color(0, 0, 0)
    try:
        root = ElementTree.parse(user_path(filename))
        shape = [int(root.findtext(tag, "")) for tag in ("Row", "Col", "Channel")]
        values = np.array(root.findtext("MeanImg/data", "").split(), np.float32).reshape(shape)
    except (ElementTree.ParseError, ValueError) as error:
        raise ValueError(
            f"{filename} must be XML with Channel, Row, Col and that much MeanImg data: {error}"
        ) from None
    if not np.isfinite(values).all():
        raise ValueError(f"the MeanImg data of {filename} has a value that is not a finite number.")
    return _Mean(values)


def color(
    brightness_radius: float = 0.0, contrast_radius: float = 0.0, saturation_radius: float = 0.0
) -> Transform:
    """Change brightness, contrast and saturation by random shares of up to these radii."""
    radii = brightness_radius, contrast_radius, saturation_radius
    if not all(0 <= radius <= 1 for radius in radii):
        raise ValueError(f"each radius must be from 0 to 1, not {radii}.")
    return _Color(*radii)


@dataclass
class _Crop(Transform):
    kind: str
    size: tuple[int, int]
    side: _Range
    area: _Range
    aspect: _Range

    def __post_init__(self) -> None:
        self.views = 2 * len(_VIEWS) if self.kind == "multiview10" else 1

    def shape_after(self, shape: _Shape) -> _Shape:
        return None

    def __call__(self, image: np.ndarray, random: np.random.Generator, view: int) -> np.ndarray:
        height, width = self._size(image.shape[0], image.shape[1], random)
        spare = np.subtract(image.shape[:2], (height, width))
        if self.kind == "center":
            mirrored, corner = False, spare // 2
        elif self.kind == "multiview10":
            mirrored, corner = view >= len(_VIEWS), (spare * _VIEWS[view % len(_VIEWS)]).astype(int)
        else:
            mirrored, corner = random.random() < 0.5, random.integers(spare + 1)
        box = image[corner[0] : corner[0] + height, corner[1] : corner[1] + width]
        return box[:, ::-1] if mirrored else box

    def _size(self, rows: int, columns: int, random: np.random.Generator) -> tuple[int, int]:
        if all(self.size):
            return min(self.size[0], rows), min(self.size[1], columns)
        shorter = min(rows, columns)
        for _ in range(_CROP_ATTEMPTS):
            height, width = rows, columns
            if self.side[1]:
                height = width = _round(shorter * random.uniform(*self.side))
            elif self.area[1]:
                height = width = _round(math.sqrt(rows * columns * random.uniform(*self.area)))
            if (aspect := random.uniform(*self.aspect)) != 1:
                areas = height * width / aspect, height * width * aspect
                height, width = (max(1, int(math.sqrt(area))) for area in random.permutation(areas))
            if height <= rows and width <= columns:
                return height, width
        return rows, columns


@dataclass
class _Scale(Transform):
    target: tuple[int, int, int]
    interpolation: str
    mode: str
    pad_value: int

    def __post_init__(self) -> None:
        self.wants_grey = self.target[0] == 1

    def shape_after(self, shape: _Shape) -> _Shape:
        return self.target

    def __call__(self, image: np.ndarray, random: np.random.Generator, view: int) -> np.ndarray:
        _, height, width = self.target
        if self.mode == "fill":
            return resize(image, height, width, self.interpolation)
        factors = height / image.shape[0], width / image.shape[1]
        factor = max(factors) if self.mode == "crop" else min(factors)
        rows, columns = _round(image.shape[0] * factor), _round(image.shape[1] * factor)
        image = resize(image, rows, columns, self.interpolation)
        top, left = abs(rows - height) // 2, abs(columns - width) // 2
        if self.mode == "crop":
            return image[top : top + height, left : left + width]
        margins = (top, height - rows - top), (left, width - columns - left), (0, 0)
        if self.pad_value < 0:
            return np.pad(image, margins, "edge")
        return np.pad(image, margins, constant_values=self.pad_value)


class _Mean(Transform):
    def __init__(self, image: np.ndarray) -> None:
        self._image = image

    def __call__(self, image: np.ndarray, random: np.random.Generator, view: int) -> np.ndarray:
        if image.shape != self._image.shape:
            raise ValueError(
                f"the mean has (rows, columns, channels) {self._image.shape} and the image has "
                f"{image.shape}; scale the image first."
            )
        return image - self._image


@dataclass
class _Color(Transform):
    brightness: float
    contrast: float
    saturation: float

    def __call__(self, image: np.ndarray, random: np.random.Generator, view: int) -> np.ndarray:
        brightness, contrast, saturation = random.uniform(-1, 1, 3).tolist()
        if self.brightness or self.contrast:
            shift = brightness * self.brightness * float(image.mean())
            image = (image * np.float32(1 + contrast * self.contrast) + shift).clip(0, 255)
        if self.saturation:
            # In HSV terms: the brightest channel stays, and the others move until one reaches 0.
            value = image.max(axis=2, keepdims=True).astype(np.float32)
            spread = np.maximum(value - image.min(axis=2, keepdims=True), 1e-6)
            factor = np.minimum(1 + saturation * self.saturation, value / spread)
            image = value - (value - image) * factor
        return image


def _round(length: float) -> int:
    return max(1, int(length + 0.5))


def _choice(name: str, what: str, names: tuple[str, ...]) -> str:
    if str(name).lower() not in names:
        raise ValueError(f"{what} must be one of {', '.join(names)}, not {name!r}.")
    return name.lower()


def _pair(value: Any, what: str) -> tuple[Any, ...]:
    pair = tuple(value) if np.iterable(value) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{what} must be a number or a pair of numbers, not {value!r}.")
    return pair


def _range(value: Any, what: str, most: float, jitters: bool) -> _Range:
    low, high = _pair(value, what)
    if not 0 <= low <= high <= most:
        raise ValueError(f"{what} must be a number or a rising pair in [0, {most}], not {value!r}.")
    return low, high if jitters else low
