"""What is known of clean images."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from .corrections.base import Tensors
from .statistics import SourceSpace

ROUNDING = 1e-3  # the share by which two machines' measurements of the same images may differ


@dataclass(frozen=True)
class Calibration:
    """Its tensors lie on the host."""

    images: int  # 0 if it was read off the model itself
    space: SourceSpace  # of subsampled descriptors, for the router
    centre: Tensor  # the mean descriptor of whole images, for a router that does not subsample
    sources: Mapping[str, Tensors]  # by correction. One that is not listed does nothing
    credit: str | None = None  # for the images
    pictures: bool = False  # whether clean images can be told from noise
    answer: int | None = None  # the class that nearly all get, if there is one
    few_scenes: bool = False  # whether the images were mostly repeats, as a fixed camera's are
    black_and_white: Tensor | None = None  # (2, channels): as pixel values

    def same_as(self, other: Calibration) -> bool:
        """Whether both measured the same images, but for the rounding of different machines."""
        kinds = [(c.images, set(c.sources)) for c in (self, other)]
        ours, theirs = ((c.centre, c.space.mean, c.space.scale, c.space.radius) for c in (self, other))
        close = (
            a.shape == b.shape and (a - b).norm() <= ROUNDING * a.norm() for a, b in zip(ours, theirs, strict=True)
        )
        return kinds[0] == kinds[1] and all(close)
