"""A detector's equaliser: one linear filter over the whole image, which leaves every edge where it was."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..exposure import Exposure
from ..numerics import full_precision
from ..padding import Window, pasted, windows
from ..spectrum import PatchDCT, dct_matrix, spectrum
from ..statistics import track
from .equaliser import PRIOR_SCENES, STRENGTH

SIDE = 16  # of the patches whose spectrum is measured, and how far the filter reaches each way
MOST_GAIN = 6
_dct = lru_cache(PatchDCT)


def measured(pixels: Tensor) -> Tensor:
    """Images' spectra, on the host: (images, C, H, W) to (images, C, SIDE, SIDE)."""
    with full_precision(pixels):
        return spectrum(_dct(pixels.shape[1], SIDE, SIDE)(pixels)).view(len(pixels), -1, SIDE, SIDE).cpu()


def following(offset: Tensor | None, scenes: int, offsets: Tensor, momentum: float) -> Tensor:
    """An expert's mean spectrum less the source's, after further images."""
    return track(torch.zeros_like(offsets[0]) if offset is None else offset, scenes + PRIOR_SCENES, offsets, momentum)


@dataclass(frozen=True)
class ImageFilter:
    """Each colour axis is convolved with the even kernel that has the wanted gain at each of a patch's frequencies."""

    offset: Tensor  # (C, SIDE, SIDE): a domain's mean spectrum, less the source's
    exposure: Exposure | None  # which knows black and white

    def __call__(self, pixels: Tensor) -> Tensor:
        """(images, C, H, W) to the same. An image keeps its mean colour and its contrast: in fog, more does harm."""
        (channels, height, width), device = pixels.shape[1:], pixels.device
        size = _quick(height + 2 * SIDE), _quick(width + 2 * SIDE)
        with full_precision(pixels):
            lost = 0.5 * (self.offset[0, 0, 0] - self.offset)
            gains, colours = (STRENGTH * lost).exp().clamp(max=MOST_GAIN), dct_matrix(channels).to(device)
            down, across = (torch.tensor(_spread(length), device=device) for length in size)
            response = down @ gains.to(device) @ across[: size[1] // 2 + 1].T
            planes = (colours @ pixels.float().flatten(2)).view(pixels.shape)
            mean = planes.mean((2, 3), keepdim=True)
            margins = (SIDE, size[1] - width - SIDE, SIDE, size[0] - height - SIDE)
            waves = torch.fft.rfft2(nn.functional.pad(planes, margins, mode="replicate"))
            torch.view_as_real(waves).mul_(response[..., None])
            planes = torch.fft.irfft2(waves, size)[..., SIDE : SIDE + height, SIDE : SIDE + width]
            planes = planes + (mean - planes.mean((2, 3), keepdim=True))
            filtered = (colours.T @ planes.flatten(2)).view(pixels.shape)
            if self.exposure:
                low, high = torch.stack([self.exposure.black, self.exposure.white]).sort(0).values.to(device)
                filtered.clamp_(low[:, None, None], high[:, None, None])
        return filtered.to(pixels.dtype)


def filtered(inputs: Mapping[str, Tensor], filters: Mapping[int, ImageFilter]) -> Tensor:
    """A batch's pixels, once some rows have been through their filters. Padding is neither read nor changed."""
    pixels, own, parts = inputs["pixel_values"], windows(inputs), list[tuple[Window, Tensor]]()
    for row, image_filter in filters.items():
        window: Any = own[row] if len(own) > 1 else (slice(row, row + 1), *own[0][1:])
        parts.append((window, image_filter(pixels[window])))
    return pasted(pixels, parts)


@lru_cache(maxsize=64)
def _spread(size: int) -> np.ndarray[Any, Any]:
    """What takes gains at a patch's frequencies to the kernel's response at those of an FFT: (size, SIDE).

    The highest frequency, which a patch lacks, has the gain of the one below it. The result is no tensor, since
    one that was made while a graph is traced would stay in the cache.
    """
    taps = np.arange(SIDE + 1)
    known, wanted = taps * np.pi / SIDE, np.arange(size) * 2 * np.pi / size
    kernel = np.linalg.solve(np.cos(known[:, None] * taps), np.eye(SIDE)[[*range(SIDE), -1]])
    return (np.cos(wanted[:, None] * taps) @ kernel).astype(np.float32)


def _quick(size: int) -> int:
    """The next length with small factors alone, at which an FFT is several times faster."""
    return next(length for length in itertools.count(size) if 30**20 % length == 0)
