"""Re-centring: take a domain's bias from the features that the head reads. It needs no gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..hooks import Taps
from ..models.edits import Edit, Shift, Value
from ..models.head import is_plain
from ..models.network import Network
from ..models.points import Point
from ..statistics import track

MOMENTUM = 0.99  # a scene. A shorter memory follows runs of one class, and a longer one lags behind the deltas
PRIOR_SCENES = 8  # an offset counts in half once so many scenes are behind it
# A shift's offset points towards the class that it favours by no more than this share of its length elsewhere.
# Beyond it the class is really there, and at one and a half times as much none of that part is taken away.
ACCIDENT, FADE = 0.28, 2.0


@dataclass(frozen=True)
class Offset:
    """A domain's mean reading, less the source's."""

    mean: Tensor  # (2, F)
    scenes: int = 0
    extent: float = 0.0  # the most that it has been, apart from the classes. Deltas shrink it, and leave the bias

    def after(self, readings: Tensor) -> Offset:
        now = Offset(track(self.mean, self.scenes, readings, MOMENTUM), self.scenes + len(readings))
        return replace(now, extent=max(self.extent, float(now._parts()[2].norm())))

    def blend(self, other: Offset, share: float) -> Offset:
        return Offset(self.mean.lerp(other.mean, share), max(self.scenes, other.scenes), max(self.extent, other.extent))

    def bias(self) -> Tensor:
        """The part of the features' offset that a lopsided mix of classes does not explain: (F,)."""
        (along, towards, rest), accident = self._parts(), ACCIDENT * self.extent
        return rest + torch.minimum(along, (accident - FADE * (along - accident)).clamp_min(0)) * towards

    def lopsided(self) -> bool:
        """Whether the domain's favoured classes are really there, more than they are a bias."""
        return bool(self._parts()[0] > ACCIDENT * self.extent * (1 + 0.5 / FADE))

    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        """The shrunk offset, as a length along the predicted classes' direction, that direction, and the rest."""
        offset = self.mean[0] * (self.scenes / (self.scenes + PRIOR_SCENES))
        towards = nn.functional.normalize(self.mean[1], dim=0)
        along = offset @ towards
        return along, towards, offset - along * towards


class Recentring:
    """An image's reading, (2, F), is the head's features, and the direction in them of the classes that it predicts."""

    def __init__(self, network: Network, probabilities: Callable[[Tensor], Tensor]) -> None:
        self.network, self.probabilities, self.shape = network, probabilities, (2, network.head.width)
        self.widths = [point.channels for point in network.head.points]

    def attach(self, taps: Taps, biases: Tensor) -> Callable[[Tensor], Tensor]:
        """Take a row of `biases` from each image's features. Given the logits, the result reads them as they were."""
        head = self.network.head
        seen: dict[Point, Tensor] = {}

        def tap(point: Point, bias: Tensor, hidden: Tensor) -> Tensor:
            seen[point] = point.tokens(hidden.detach(), bias.shape[0]).float().mean(1)
            return hidden - point.spread(bias.to(hidden), hidden)

        def read(logits: Tensor) -> Tensor:
            if len(seen) < len(self.widths):  # an auxiliary head, which an untraced model's last layer may be
                return torch.zeros(len(logits), *self.shape)
            features, slopes = torch.cat([seen[point] for point in head.points], 1), head.slopes(biases.device)
            unshifted = logits.detach().float() + biases @ slopes.T / len(self.widths)
            return torch.stack([features, self.probabilities(unshifted) @ slopes], dim=1).cpu()

        for point, bias in zip(head.points, biases.split(self.widths, 1), strict=True):
            point.tap(taps, partial(tap, point, bias))
        return read

    def fold(self, bias: Tensor) -> list[Edit]:
        edits: list[Edit] = []
        for point, part in zip(self.network.head.points, bias.split(self.widths), strict=True):
            layer: Any = point.module
            if not point.after and is_plain(layer) and layer.bias is not None:
                moved = layer.weight.flatten(1).float() @ part.to(layer.weight.device)
                edits.append(Value(layer.bias, layer.bias - moved))
            else:
                edits.append(Shift(point, -part))
        return edits
