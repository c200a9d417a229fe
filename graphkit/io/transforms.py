"""The transforms of images, under CNTK's name for their module."""

from graphkit.io.images.transforms import *  # noqa: F403
from graphkit.io.images.transforms import __all__ as __all__
