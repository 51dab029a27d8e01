"""Made-up images to check an export on. A bank holds none of its own."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Probes:
    ends: Tensor  # black and white as pixel values, (2, channels)
    size: tuple[int, int]

    def scenes(self, count: int) -> Tensor:
        """Each in a tint and with a grain of its own."""
        return self._pixels(self._shades(count))

    def odd(self) -> Tensor:
        """A plain scene; a dark and a hazy one, which are corrected; and a blank frame and noise, which are novel.

        The dark one has crushed blacks, and the hazy one flat grey patches, where a ratio can be of nothing to nothing.
        """
        plain, dark, hazy, *_ = shades = self._shades(5)
        noise = torch.rand(plain.shape, generator=torch.Generator().manual_seed(1))
        return self._pixels(
            torch.stack([plain, 0.2 * (dark - 0.55).relu(), 0.6 + (3 * hazy).round() / 30, 0 * shades[3], noise])
        )

    def _shades(self, count: int) -> Tensor:
        generator, channels = torch.Generator().manual_seed(0), self.ends.shape[1]

        def field(planes: int, *size: int) -> Tensor:
            values = torch.rand(count, planes, *size, generator=generator) - 0.5
            return torch.nn.functional.interpolate(values, self.size, mode="bilinear")

        grain = 0.3 * field(1, 1, 1) * field(channels, *self.size)
        return (0.5 + 0.9 * field(1, 6, 6) + 0.3 * field(channels, 3, 3) + grain).clamp(0, 1)

    def _pixels(self, shades: Tensor) -> Tensor:
        black, white = self.ends[..., None, None]
        return black + (white - black) * shades
