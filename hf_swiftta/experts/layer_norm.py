"""Deltas: a gain and a shift for each channel of each adapted LayerNorm, RMSNorm or GroupNorm."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from ..hooks import Taps
from ..models.edits import Edit, Shift, Value
from ..models.norms import Norm, joined_affine
from ..models.points import Point
from .learner import Tensors

_SMALLEST_WEIGHT = 1e-4


class LayerNormDeltas:
    """An expert's (2, channels) deltas, d0 and d1, over all norms' channels end to end.

    With n the normalised input and s the source's deviation of n, a norm gives
      relative:  (n * (1 + d0) + d1 * s) * weight + bias      one step size suits every layer
      plain:     n * (weight + d0) + bias + d1                as if the norm itself were trained
    Either is an affine map of the norm's own output, so the norm runs once, and zero deltas change no bit.
    """

    def __init__(self, norms: Mapping[str, Norm], units: str) -> None:
        self.norms, self.units = list(norms.values()), units
        self.widths = [norm.width for norm in self.norms]

    def initial(self) -> Tensor:
        return torch.zeros(2, sum(self.widths))

    def attach(self, taps: Taps, source: Tensors, deltas: Tensor, adapted: list[bool]) -> None:
        """Apply one row of deltas an image, (images, 2, channels)."""
        for norm, scale, shift in self._affine(source, deltas):
            norm.outlet.tap(taps, partial(_apply, norm.outlet, scale, shift))

    def fold(self, source: Tensors, deltas: Tensor) -> list[Edit]:
        edits: list[Edit] = []
        for norm, scale, shift in self._affine(source, deltas.to(self.norms[0].affine()[0].device)):
            (weight, bias), (stored_weight, stored_bias) = norm.affine(), norm.stored
            edits.append(Value(stored_weight, weight * scale - norm.weight_offset))
            edits.append(Shift(norm.outlet, shift) if stored_bias is None else Value(stored_bias, bias * scale + shift))
        return edits

    def _affine(self, source: Tensors, deltas: Tensor) -> Iterator[tuple[Norm, Tensor, Tensor]]:
        weight, bias = joined_affine(self.norms)
        gain, offset = deltas.unbind(-2)
        if self.units == "relative":
            offset = offset * (source["norm_deviation"].to(weight.device) * weight)
        else:
            # A channel whose weight is all but zero has lost n from its output, so only its bias adapts.
            gain = gain * torch.where(weight.abs() > _SMALLEST_WEIGHT, 1 / weight, 0)
        scales, shifts = (1 + gain).split(self.widths, -1), (offset - bias * gain).split(self.widths, -1)
        return zip(self.norms, scales, shifts, strict=True)


def _apply(point: Point, scale: Tensor, shift: Tensor, output: Tensor) -> Tensor:
    return torch.addcmul(point.spread(shift, output), output, point.spread(scale, output)).to(output.dtype)
