"""Re-centring: take a domain's bias from the features that the head reads. It needs no gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from ..hooks import Arguments, Taps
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


class Head:
    """A classifier's last linear layers, side by side.

    An image's reading, (2, F), is their input, and the direction in it of the classes that they would predict.
    """

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self.layers, self.widths = layers, [layer.in_features for layer in layers]
        self.shape = (2, sum(self.widths))

    def attach(self, taps: Taps, biases: Tensor | None) -> Callable[[int], Tensor]:
        """Take a row of `biases` from each image's features. The result then reads so many images, as they were."""
        seen: dict[nn.Module, Tensor] = {}

        def tap(layer: nn.Module, bias: Tensor | None, arguments: Arguments) -> Arguments | None:
            features = arguments[0].reshape(len(arguments[0]), -1, arguments[0].shape[-1])
            seen[layer] = features.detach().float().mean(1)
            return None if bias is None else ((features - bias[:, None].to(features)).view(arguments[0].shape),)

        parts = [None] * len(self.layers) if biases is None else biases.split(self.widths, 1)
        for layer, bias in zip(self.layers, parts, strict=True):
            taps.before[layer].append(partial(tap, layer, bias))
        return partial(self._read, seen)

    def _read(self, seen: dict[nn.Module, Tensor], images: int) -> Tensor:
        if len(seen) < len(self.layers):  # such as an auxiliary head, which does not run
            return torch.zeros(images, *self.shape)
        features = torch.cat([seen[layer] for layer in self.layers], dim=1)
        weight = torch.cat([layer.weight for layer in self.layers], dim=1).float()
        logits = features @ weight.T + sum(layer.bias.float() for layer in self.layers)
        return torch.stack([features, (logits / len(self.layers)).softmax(1) @ weight], dim=1).cpu()

    def fold(self, bias: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [
            (layer.bias, layer.bias - layer.weight.float() @ part.to(layer.weight.device))
            for layer, part in zip(self.layers, bias.split(self.widths), strict=True)
        ]
