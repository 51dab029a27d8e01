"""The features whose statistics an expert brings back to the source's."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..hooks import Taps
from ..models.network import Network
from ..models.points import Point, Seen
from ..statistics import raw_moments


class AcrossImages:
    """A classifier's: the vector that its head reads. Moments within an image gain at first, and then diverge."""

    watch_every = 1  # a settled expert's gap is measured on one image in this many

    def __init__(self, network: Network) -> None:
        self.network, self.widths = network, [point.channels for point in network.head.points]

    def watch(self, taps: Taps, images: int) -> Callable[[Tensor], Tensor]:
        """Tap the features. Given the logits, the result gives their moments, (images, 2, F)."""
        read = self.network.watch(taps, images)
        return lambda _: torch.stack([features := read(), features.square()], dim=1)


class AtEveryBlock:
    """The paper's, after FOA: a ViT's class token at each depth. The last alone diverges at the paper's weights."""

    watch_every = 1

    def __init__(self, points: Sequence[Point]) -> None:
        self.points, self.widths = points, [sum(point.channels for point in points)]  # as one layer: Eq. 6 is a sum

    def watch(self, taps: Taps, images: int) -> Callable[[Tensor], Tensor]:
        return _moments_at(self.points, slice(1), taps, images)


class WithinImages:
    """A segmenter's: each channel over an image's positions, at many depths."""

    watch_every = 4

    def __init__(self, points: Sequence[Point]) -> None:
        self.points, self.widths = points, [point.channels for point in points]

    def watch(self, taps: Taps, images: int) -> Callable[[Tensor], Tensor]:
        return _moments_at(self.points, slice(None), taps, images)


def _moments_at(points: Sequence[Point], positions: slice, taps: Taps, images: int) -> Callable[[Tensor], Tensor]:
    """Each channel's moments over some of an image's positions, with the points end to end."""
    seen = Seen()
    for point in points:

        def keep(hidden: Tensor, point: Point = point) -> None:
            tokens = point.tokens(hidden, images)[:, positions].float()
            seen[point] = torch.stack([tokens.mean(1), tokens.square().mean(1)], dim=1)

        point.tap(taps, keep)
    return lambda _: torch.cat([seen[point] for point in points], dim=2)


class Answers:
    """The logits' moments, for a model that shows nothing else. With nothing to learn, they only give the gap."""

    watch_every = 1

    def __init__(self, outputs: int) -> None:
        self.widths = [outputs]

    def watch(self, taps: Taps, images: int) -> Callable[[Tensor], Tensor]:
        return lambda logits: raw_moments(logits, images)


Alignment = AcrossImages | AtEveryBlock | WithinImages | Answers
