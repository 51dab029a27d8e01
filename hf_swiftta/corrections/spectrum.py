"""Spectrum: a gain for each frequency and colour, which the config calls the equaliser."""

from __future__ import annotations

import torch
from torch import Tensor

from ..dct import PatchDCT, spectrum
from ..hooks import Arguments, Taps
from ..models.edits import Edit, Shift, Value
from ..models.points import Point
from ..models.targets import Targets
from ..numerics import full_precision
from ..statistics import track
from ..tasks.base import Batch, Task
from .base import Correction, Reader, Shapes, Tensors, Update

STRENGTH = 0.5  # of the way to the source's spectrum. All the way would turn a blur's lost detail into noise
PRIOR_IMAGES = 3  # an expert starts as if it had seen so many clean images: the spectrum of one is mostly its content
MOST_GAIN = 32


class Spectrum(Correction):
    """Filters the input of a patch embedding, so that a domain's patches vary at each frequency more as clean ones do.

    Gains are relative to that of a patch's brightness. So contrast and mean colour, which are mostly content or the
    exposure's business, stay as they are. An expert keeps `log_gain`, (C, frequencies), of which zeros change no bit;
    and `tone`, (C,), which is added to each patch's mean and is zero unless the bank is of format 1 or 2.
    """

    name = "spectrum"
    acts_on_pixels = True

    @classmethod
    def fits(cls, task: Task, targets: Targets) -> bool:
        return task.network.patch_projection is not None and not (targets.statistics or task.dense)

    @property
    def enabled(self) -> bool:
        return self.settings.equaliser

    @property
    def projection(self) -> torch.nn.Conv2d:
        assert self.network.patch_projection is not None
        return self.network.patch_projection

    @property
    def dct(self) -> PatchDCT:
        return PatchDCT(*self.projection.weight.shape[1:])

    def observe(self, taps: Taps, inputs: Batch) -> Reader:
        seen: list[Tensor] = []
        taps.before[self.projection].append(lambda arguments: seen.append(arguments[0]))
        return lambda _: {"spectrum": spectrum(self.dct(seen[0]))}

    def source_shapes(self) -> Shapes:
        return {"spectrum": (self.dct.size,)}

    def start(self, source: Tensors) -> Tensors:
        log_gain = torch.zeros_like(source["spectrum"]).view(self.dct.channels, -1)
        return {"log_gain": log_gain, "tone": log_gain.new_zeros(len(log_gain))}

    def update(self, source: Tensors, state: Tensors, update: Update) -> Tensors:
        lost = (source["spectrum"] - update.measured["spectrum"]) / 2  # from a log variance to a log deviation
        log_gains = STRENGTH * (lost - lost[:, :1]).unflatten(1, state["log_gain"].shape)
        wanted = {"log_gain": log_gains, "tone": torch.zeros_like(log_gains[..., 0])}
        count, momentum = update.earlier + PRIOR_IMAGES, self.settings.router_momentum
        return {name: track(state[name], count, wanted[name], momentum) for name in state}

    def parameters(self, source: Tensors, state: Tensors) -> Tensors:
        """A patch's coefficients grow by `boost` times themselves, plus `shift`. Each is (1, C, frequencies)."""
        shift = torch.nn.functional.pad(state["tone"][:, None], (0, state["log_gain"].shape[1] - 1))
        return {"boost": state["log_gain"].exp().clamp(max=MOST_GAIN)[None] - 1, "shift": shift[None]}

    def apply(self, taps: Taps, source: Tensors, rows: Tensors, inputs: Batch) -> Batch:
        dct = self.dct

        def filtered(arguments: Arguments) -> Arguments:
            with full_precision(arguments[0]):
                return (dct.add(arguments[0], dct(arguments[0]) * rows["boost"] + rows["shift"]),)

        taps.before[self.projection].append(filtered)
        return inputs

    def fold(self, source: Tensors, state: Tensors) -> list[Edit]:
        """The filter is symmetric, so to filter the projection's kernels is to filter its input."""
        weight, bias, own = self.projection.weight, self.projection.bias, self.parameters(source, state)
        with full_precision(weight):
            kernels = self.dct(weight)
            filtered = Value(weight, self.dct.add(weight, kernels * own["boost"]))
        if not state["tone"].any():
            return [filtered]
        added, output = (kernels * own["shift"]).flatten(1).sum(1), Point(self.projection, True, len(weight), 1)
        return [filtered, Shift(output, added) if bias is None else Value(bias, bias + added)]
