"""Spectrum: a gain for each frequency and colour of a model's patches. The config calls it the equaliser."""

from __future__ import annotations

import torch
from torch import Tensor

from ..config import Settings
from ..dct import FLOOR, PatchDCT, spectrum
from ..hooks import Arguments, Taps
from ..models.edits import Edit, Shift, Value
from ..models.points import Point
from ..models.targets import Targets
from ..numerics import full_precision
from ..statistics import track
from ..tasks.base import Batch, Task
from .base import Correction, Reader, Shapes, Tensors, Update

STRENGTH = 0.5  # of the way to the source's spectrum. All the way would turn a blur's lost detail into noise
MOST_GAIN = 32
PRIOR_IMAGES = 3  # an expert starts as if it had seen so many clean images: the spectrum of one is mostly its content


class Spectrum(Correction):
    """Filters the input of a patch embedding, so that a domain's patches vary more as clean ones do.

    An image's profile is its spectrum, then its tones: the mean and the mean square of each colour's flat coefficient.
    An expert keeps `offset`, which is its images' mean profile less the source's. Zeros change no bit.
    """

    name = "spectrum"
    acts_on_pixels = True

    def __init__(self, task: Task, targets: Targets, settings: Settings) -> None:
        super().__init__(task, targets, settings)
        assert self.network.patch_projection is not None
        self.projection = self.network.patch_projection
        self.dct = PatchDCT(*self.projection.weight.shape[1:])
        self.widths = [self.dct.size, self.dct.channels, self.dct.channels]

    @classmethod
    def fits(cls, task: Task, targets: Targets) -> bool:
        return task.network.patch_projection is not None and not (targets.statistics or task.dense)

    @property
    def enabled(self) -> bool:
        return self.settings.equaliser

    def observe(self, taps: Taps, inputs: Batch) -> Reader:
        seen: list[Tensor] = []
        taps.before[self.projection].append(lambda arguments: seen.append(arguments[0]))
        return lambda _: {"profile": _profiles(self.dct(seen[0]))}

    def source_shapes(self) -> Shapes:
        return {"profile": (sum(self.widths),)}

    def start(self, source: Tensors) -> Tensors:
        return {"offset": torch.zeros_like(source["profile"])}

    def update(self, source: Tensors, state: Tensors, update: Update) -> Tensors:
        offsets = update.measured["profile"] - source["profile"]
        return {"offset": track(state["offset"], update.earlier + PRIOR_IMAGES, offsets, self.settings.router_momentum)}

    def parameters(self, source: Tensors, state: Tensors) -> Tensors:
        gain, shift = self._filter(source["profile"], state["offset"][None])
        return {"boost": gain[0] - 1, "tone": shift[0]}

    def apply(self, taps: Taps, source: Tensors, rows: Tensors, inputs: Batch) -> Batch:
        def filtered(arguments: Arguments) -> Arguments:
            with full_precision(arguments[0]):
                return (self.dct.add(arguments[0], self.dct(arguments[0]) * rows["boost"] + rows["tone"]),)

        taps.before[self.projection].append(filtered)
        return inputs

    def fold(self, source: Tensors, state: Tensors) -> list[Edit]:
        """The filter is symmetric, so to filter the projection's kernels is to filter its input."""
        weight, bias = self.projection.weight, self.projection.bias
        gain, shift = self._filter(source["profile"], state["offset"][None])
        with full_precision(gain):
            kernels = self.dct(weight)
            filtered = self.dct.add(weight, kernels * (gain - 1))
        added, output = (kernels * shift).flatten(1).sum(1), Point(self.projection, True, len(weight), 1)
        return [Value(weight, filtered), Shift(output, added) if bias is None else Value(bias, bias + added)]

    def _filter(self, source: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """A gain and a shift for the coefficients, each (images, 1, C, frequencies).

        Blur and noise hardly change how patches vary in brightness. So that measures lost contrast,
        which is restored in full, as is the mean colour. What remains is restored by `STRENGTH`.
        """
        lost = -0.5 * offsets[:, : self.dct.size]
        log_gain = torch.lerp(lost[:, :1], lost, STRENGTH).unflatten(1, (self.dct.channels, -1))
        (clean_mean, clean_deviation), (mean, deviation) = self._tones(source), self._tones(source + offsets)
        # Faint images can still differ much from each other in tone, which the full gain would blow up.
        log_gain[..., 0] = torch.minimum(log_gain[..., 0], (clean_deviation / deviation).log())
        gain, shift = log_gain.exp().clamp(max=MOST_GAIN), torch.zeros_like(log_gain)
        shift[..., 0] = clean_mean - gain[..., 0] * mean
        return gain[:, None], shift[:, None]

    def _tones(self, profile: Tensor) -> tuple[Tensor, Tensor]:
        _, mean, square = profile.split(self.widths, -1)
        return mean, (square - mean.square()).clamp_min(FLOOR).sqrt()


def _profiles(coefficients: Tensor) -> Tensor:
    tones = coefficients[..., 0]
    return torch.cat([spectrum(coefficients), tones.mean(1), tones.square().mean(1)], dim=1)
