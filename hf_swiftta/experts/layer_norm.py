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

    def terms(self, source: Tensors, deltas: Tensor) -> Tensors:
        """Of deltas, (..., 2, channels): what each norm's output is multiplied by, and what is then added."""
        weight, bias = joined_affine(self.norms)
        gain, offset = deltas.to(weight.device).unbind(-2)
        if self.units == "relative":
            offset = offset * (source["norm_deviation"].to(weight.device) * weight)
        else:
            # A channel whose weight is all but zero has lost n from its output, so only its bias adapts.
            gain = gain * torch.where(weight.abs() > _SMALLEST_WEIGHT, 1 / weight, 0)
        return {"scale": 1 + gain, "shift": offset - bias * gain}

    def of(self, source: Tensors, changes: Tensor) -> Tensor:
        """The deltas that make n * (1 + changes[0]) + changes[1] of n. Both are (..., 2, channels)."""
        if self.units == "plain":
            return changes * joined_affine(self.norms)[0].to(changes.device)
        gain, shift = changes.unbind(-2)
        return torch.stack([gain, shift / source["norm_deviation"].clamp_min(_SMALLEST_WEIGHT)], dim=-2)

    def apply(self, taps: Taps, terms: Tensors) -> None:
        for norm, scale, shift in self._each(terms):
            norm.outlet.tap(taps, partial(_apply, norm.outlet, scale, shift))

    def fold(self, source: Tensors, deltas: Tensor) -> list[Edit]:
        edits: list[Edit] = []
        for norm, scale, shift in self._each(self.terms(source, deltas)):
            (weight, bias), (stored_weight, stored_bias) = norm.affine(), norm.stored
            edits.append(Value(stored_weight, weight * scale - norm.weight_offset))
            edits.append(Shift(norm.outlet, shift) if stored_bias is None else Value(stored_bias, bias * scale + shift))
        return edits

    def _each(self, terms: Tensors) -> Iterator[tuple[Norm, Tensor, Tensor]]:
        return zip(self.norms, *(terms[name].split(self.widths, -1) for name in ("scale", "shift")), strict=True)


def _apply(point: Point, scale: Tensor, shift: Tensor, output: Tensor) -> Tensor:
    return torch.addcmul(point.spread(shift, output), output, point.spread(scale, output)).to(output.dtype)
