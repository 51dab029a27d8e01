"""LayerNorm deltas: a gain and a shift for each channel of each adapted norm."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from ..hooks import Taps
from .learner import Tensors

_SMALLEST_WEIGHT = 1e-4


class LayerNormDeltas:
    """An expert's (2, channels) deltas, d0 and d1, over all norms' channels end to end.

    With n the normalised input and s the source's deviation of n, a norm gives
      relative:  (n * (1 + d0) + d1 * s) * weight + bias      one step size suits every layer
      plain:     n * (weight + d0) + bias + d1                as if the norm itself were trained
    Either is an affine map of the norm's own output, so the norm runs once, and zero deltas change no bit.
    """

    def __init__(self, norms: Mapping[str, nn.LayerNorm], units: str) -> None:
        self.norms, self.units = list(norms.values()), units
        self.widths = [norm.normalized_shape[0] for norm in self.norms]

    def initial(self) -> Tensor:
        return torch.zeros(2, sum(self.widths))

    def attach(self, taps: Taps, source: Tensors, deltas: Tensor, adapted: list[bool]) -> None:
        """Apply one row of deltas an image, (images, 2, channels)."""
        for norm, scale, shift in self._affine(source, deltas[:, None]):
            taps.after[norm].append(partial(_apply, scale, shift))

    def fold(self, source: Tensors, deltas: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [
            pair
            for norm, scale, shift in self._affine(source, deltas.to(self.norms[0].weight.device))
            for pair in ((norm.weight, norm.weight * scale), (norm.bias, norm.bias * scale + shift))
        ]

    def _affine(self, source: Tensors, deltas: Tensor) -> Iterator[tuple[nn.LayerNorm, Tensor, Tensor]]:
        weight = torch.cat([norm.weight for norm in self.norms]).float()
        bias = torch.cat([norm.bias for norm in self.norms]).float()
        gain, offset = deltas.unbind(-2)
        if self.units == "relative":
            offset = offset * (source["norm_deviation"].to(weight.device) * weight)
        else:
            # A channel whose weight is all but zero has lost n from its output, so only its bias adapts.
            gain = gain * torch.where(weight.abs() > _SMALLEST_WEIGHT, 1 / weight, 0)
        scales, shifts = (1 + gain).split(self.widths, -1), (offset - bias * gain).split(self.widths, -1)
        return zip(self.norms, scales, shifts, strict=True)


def _apply(scale: Tensor, shift: Tensor, output: Tensor) -> Tensor:
    return torch.addcmul(shift, output, scale).to(output.dtype)
