"""What is known of clean images."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .experts.learner import Tensors
from .exposure import Exposure
from .statistics import SourceSpace

ROUNDING = 1e-3  # the share by which two machines' measurements of the same images may differ


@dataclass(frozen=True)
class Calibration:
    """A stage whose part is None here does nothing: the model itself, or a bank of format 1, does not hold it."""

    images: int  # 0 if it was read off the model itself
    space: SourceSpace  # of glances, for the router
    centre: Tensor  # the mean descriptor of whole images, for a router that does not glance
    source: Tensors  # for the learner
    credit: str | None = None  # for the images
    pictures: bool = False  # whether clean images can be told from noise
    score: float | None = None  # the mean top score
    answer: int | None = None  # the class that nearly all get, if there is one
    exposure: Exposure | None = None
    head: Tensor | None = None  # the mean reading of the head
    spectrum: Tensor | None = None  # the mean spectrum of a detector's images
    few_scenes: bool = False  # whether the images were mostly repeats, as a fixed camera's are

    def same_as(self, other: Calibration) -> bool:
        """Whether both measured the same images, but for the rounding of different machines."""
        kinds = [(c.images, c.exposure is None, c.head is None) for c in (self, other)]
        ours, theirs = ((c.centre, c.space.mean, c.space.scale, c.space.radius) for c in (self, other))
        close = (
            a.shape == b.shape and (a - b).norm() <= ROUNDING * a.norm() for a, b in zip(ours, theirs, strict=True)
        )
        return kinds[0] == kinds[1] and all(close)
