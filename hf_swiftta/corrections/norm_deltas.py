"""Norm deltas: a learnt gain and shift for each channel of each adapted LayerNorm, RMSNorm or GroupNorm."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..hooks import Taps
from ..models.edits import Affine, Edit
from ..models.norms import Norm, joined_affine
from ..models.points import Seen
from ..models.targets import Targets
from ..statistics import describe
from ..tasks.base import Batch, Task
from .base import Reader, Shapes, Tensors
from .optimizer import Trained

_SMALLEST_WEIGHT = 1e-4


class NormDeltas(Trained):
    """An expert's (2, channels) deltas, d0 and d1, over all norms' channels end to end.

    With n the normalised input and s the source's deviation of n, a norm gives
      relative:  (n * (1 + d0) + d1 * s) * weight + bias      one step size suits every layer
      plain:     n * (weight + d0) + bias + d1                as if the norm itself were trained
    Either is an affine map of the norm's own output, so the norm runs once, and zero deltas change no bit.
    """

    name = "norm_deltas"

    @classmethod
    def fits(cls, task: Task, targets: Targets) -> bool:
        return bool(targets.norms) and not targets.statistics

    @property
    def enabled(self) -> bool:
        return self.settings.layer_norms

    def observe_clean(self, taps: Taps, inputs: Batch) -> Reader:
        seen, norms = Seen(), self.targets.norms.values()

        def keep(norm: Norm, hidden: Tensor) -> None:
            patches = self.network.patches(norm.inlet.tokens(hidden, len(inputs["pixel_values"])))
            seen[norm.inlet] = describe(patches)[:, norm.width :]

        for norm in norms:
            norm.inlet.tap(taps, partial(keep, norm))
        return lambda _: {"deviation": torch.cat([seen[norm.inlet] for norm in norms], dim=1)}

    def calibrate(self, measured: Tensors, black_and_white: Tensor) -> Tensors:
        return {"deviation": measured["deviation"].square().mean(0).sqrt()}

    def source_shapes(self) -> Shapes:
        return {"deviation": self.initial().shape[1:]}

    def initial(self) -> Tensor:
        return torch.zeros(2, sum(norm.width for norm in self.targets.norms.values()))

    def _affines(self, source: Tensors, deltas: Tensor) -> list[Affine]:
        """Of deltas, (..., 2, channels): what each norm's output is multiplied by, and what is then added."""
        norms = list(self.targets.norms.values())
        (weight, bias), (gain, offset) = joined_affine(norms), deltas.unbind(-2)
        if self.settings.delta_units == "relative":
            offset = offset * (source["deviation"] * weight)
        else:
            # A channel whose weight is all but zero has lost n from its output, so only its bias adapts.
            gain = gain * torch.where(weight.abs() > _SMALLEST_WEIGHT, 1 / weight, 0)
        scales, shifts = (part.split([norm.width for norm in norms], -1) for part in (1 + gain, offset - bias * gain))
        return [Affine(*parts) for parts in zip(norms, scales, shifts, strict=True)]

    def apply(self, taps: Taps, source: Tensors, rows: Tensors, inputs: Batch) -> Batch:
        for norm, scale, shift in self._affines(source, rows["values"]):
            norm.outlet.tap(taps, partial(norm.outlet.affine, scale, shift))
        return inputs

    def fold(self, source: Tensors, state: Tensors) -> list[Edit]:
        return list(self._affines(source, state["values"]))
