"""The equaliser: a gain for each frequency and colour of a model's patches. It is measured, and needs no gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ..hooks import Arguments, Taps
from ..models.edits import Edit, Shift, Value
from ..models.points import Point
from ..numerics import full_precision
from ..spectrum import FLOOR, PatchDCT, spectrum

STRENGTH = 0.5  # of the way to the source's spectrum. All the way would turn a blur's lost detail into noise
MOST_GAIN = 32
PRIOR_SCENES = 3  # what an expert starts from counts as so many scenes: the spectrum of one is mostly its content


class Equaliser:
    """Filters the input of a patch embedding, so that a domain's patches vary more as clean ones do.

    An image's profile is its spectrum, then its tones: the mean and the mean square of each colour's flat coefficient.
    An expert keeps its offset, which is its images' mean profile less the source's. Zeros change no bit.
    """

    def __init__(self, projection: nn.Conv2d) -> None:
        self.projection, self.dct = projection, PatchDCT(*projection.weight.shape[1:])
        self.widths = [self.dct.size, self.dct.channels, self.dct.channels]

    def initial(self) -> Tensor:
        return torch.zeros(sum(self.widths))

    def survey(self, taps: Taps) -> Callable[[], Tensor]:
        """After the pass, the result gives the images' profiles."""
        seen: list[Tensor] = []
        taps.before[self.projection].append(lambda arguments: seen.append(arguments[0]))
        return lambda: _profiles(self.dct(seen[0]))

    def terms(self, source: Tensor, offsets: Tensor) -> dict[str, Tensor]:
        gain, shift = self._filter(source.to(offsets.device), offsets)
        return {"boost": gain - 1, "tone": shift}

    def apply(self, taps: Taps, terms: Mapping[str, Tensor]) -> Callable[[], Tensor]:
        """Filter each image by its row of terms. After the pass, the result gives the images' own profiles."""
        seen: list[Tensor] = []

        def filtered(arguments: Arguments) -> Arguments:
            with full_precision(arguments[0]):
                seen.append(self.dct(arguments[0]))
                return (self.dct.add(arguments[0], seen[-1] * terms["boost"] + terms["tone"]),)

        taps.before[self.projection].append(filtered)
        return lambda: _profiles(seen[0])

    def drawn(self, source: Tensor, offsets: Tensor) -> Tensor:
        """Which images lie on a ground so bright that they are drawings, and no photos seen through a filter."""
        (clean_mean, clean_deviation), (mean, _) = self._tones(source), self._tones(source + offsets)
        return mean[:, 0] > clean_mean[0] + clean_deviation[0]

    def fold(self, source: Tensor, offset: Tensor) -> list[Edit]:
        """The filter is symmetric, so to filter the projection's kernels is to filter its input."""
        weight, bias = self.projection.weight, self.projection.bias
        gain, shift = self._filter(source.to(weight.device), offset.to(weight.device)[None])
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
