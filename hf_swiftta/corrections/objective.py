"""The losses: feature alignment (Eq. 6 and 7), and entropy."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..statistics import SourceSpace, mean_and_deviation, running_mean_variance

QUIET_RANK, QUIET_SHRINKAGE = 64, 1.0


@dataclass(frozen=True)
class Target:
    """The source's statistics of F aligned features.

    An image contributes its moments, (2, F): the features' mean and mean square within that image.
    """

    mean: Tensor  # (F,)
    deviation: Tensor  # (F,)
    weight: Tensor  # (F,): makes the gap free of units, and gives each layer an equal say
    noise: Tensor  # (): n clean images show a gap of about noise / n
    basis: Tensor  # (rank, F): directions in which the mean's gap counts for less, as in `SourceSpace`
    gain: Tensor  # (rank,)
    scale: Tensor  # ()

    @staticmethod
    def shapes(features: int, rank: int) -> dict[str, tuple[int, ...]]:
        each = dict.fromkeys(("mean", "deviation", "weight"), (features,))
        return {**each, "noise": (), "basis": (rank, features), "gain": (rank,), "scale": ()}

    @classmethod
    def fit(cls, moments: Tensor, widths: list[int], rank: int = 0) -> Target:
        """Fit to clean images' moments, (images, 2, F). `widths` cuts F into layers.

        A few images' mean strays furthest where clean images differ most. `rank` such directions are quietened.
        """
        mean, deviation = mean_and_deviation(moments.mean(0))
        layers = deviation.split(widths)
        weight = torch.cat([(1 / (len(layers) * layer.square().sum())).expand_as(layer) for layer in layers])
        # The delta method, for the mean and for the deviation.
        wobble = moments[:, 0].var(0) + (moments[:, 1] - 2 * mean * moments[:, 0]).var(0) / (2 * deviation).square()
        basis, gain, scale = torch.zeros(rank, len(mean)), torch.zeros(rank), torch.ones(())
        if rank:
            space = SourceSpace.fit(moments[:, 0], rank, QUIET_SHRINKAGE)
            basis[: len(space.gain)], gain[: len(space.gain)] = space.basis, space.gain
            scale = space.scale * weight.mean().rsqrt()
        return cls(mean, deviation, weight, (weight * wobble).sum(), basis, gain, scale)

    def gap(self, moments: Tensor) -> Tensor:
        """Eq. 6, relative to the source's variance: (2, F) to ()."""
        mean, deviation = mean_and_deviation(moments)
        offset = SourceSpace(self.mean, self.basis, self.gain, self.scale, self.scale)(mean)
        return (self.weight * (offset.square() + (deviation - self.deviation).square())).sum()

    def excess_gap(self, running: Tensor, count: int, momentum: float) -> Tensor:
        """The gap of running moments, less what as many clean images would show by chance."""
        return (self.gap(running) - self.noise * running_mean_variance(count, momentum)).clamp_min(0)

    def slope(self, running: Tensor) -> Tensor:
        """The gap's gradient at the running moments, (2, F).

        An image's loss is its own moments times this slope. So the gap's value comes from many images
        and its gradient from the present ones, which is what makes a batch of one workable.
        """
        with torch.enable_grad():
            point = running.clone().requires_grad_()
            return torch.autograd.grad(self.gap(point), point)[0]


def entropy(logits: Tensor) -> Tensor:
    """(images, classes, ...) to (images, ...)."""
    log_probabilities = logits.float().log_softmax(1)
    return -(log_probabilities.exp() * log_probabilities).sum(1)
