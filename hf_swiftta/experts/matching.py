"""Deltas with no backward pass: each norm's channels go part of the way to their clean mean and deviation."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..hooks import Taps
from ..models.network import Network
from ..models.norms import Norm
from ..models.points import Seen
from ..statistics import describe
from .layer_norm import LayerNormDeltas
from .learner import Tensors

SHARE = 0.5  # all the way ruins a ViT, whose class token takes the same shift as the patches
EARLY = 1 / 3  # of a classifier's adapted norms are left alone: to match those harms noise and blur
MOST_GAIN = 0.75  # that one image asks for, either way
FIRST_IMAGES = 16  # of an expert are all measured, where later ones are only sampled


def watch(network: Network, norms: list[Norm], taps: Taps, images: int) -> Callable[[], Tensor]:
    """After the pass, the result gives each image's mean and deviation at these norms: (images, 2, channels)."""
    seen = Seen()
    for norm in norms:

        def keep(hidden: Tensor, norm: Norm = norm) -> None:
            patches = network.patches(norm.inlet.tokens(hidden, images))
            seen[norm.inlet] = describe(patches).unflatten(1, (2, -1))

        norm.inlet.tap(taps, keep)
    return lambda: torch.cat([torch.zeros(images, 2, 0), *(seen[norm.inlet].cpu() for norm in norms)], dim=2)


def levels(measured: Tensor) -> Tensor:
    """Means and log deviations. Deltas are linear in these, so clean images ask for none on average."""
    return torch.stack([measured[:, 0], measured[:, 1].clamp_min(1e-4).log()], dim=1)


class Matching:
    def __init__(self, network: Network, deltas: LayerNormDeltas) -> None:
        self.network, self.deltas = network, deltas
        count = len(deltas.norms)
        # Nor does a classifier's last: after a ViT's shortcut, only the class token is true there.
        first, end = (0, count) if network.findings.form.dense else (round(EARLY * count), count - 1)
        self.norms, self.skipped = deltas.norms[first:end], (sum(deltas.widths[:first]), sum(deltas.widths[end:]))

    def watch(self, taps: Taps, source: Tensors, images: int) -> Callable[[], Tensor]:
        """After the pass, the result gives the deltas that each image asks for. Their mean is a domain's."""
        measured = watch(self.network, self.norms, taps, images)

        def wanted() -> Tensor:
            clean = source["norm_levels"][:, self.skipped[0] : sum(self.deltas.widths) - self.skipped[1]]
            shift, gain = (SHARE * (clean - levels(measured()))).unbind(1)
            gain = gain.clamp(-MOST_GAIN, MOST_GAIN)
            changes = torch.stack([gain, shift - gain * clean[0]], dim=1)  # the gain is about the clean mean
            return self.deltas.of(source, torch.nn.functional.pad(changes, self.skipped))

        return wanted
