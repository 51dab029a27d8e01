"""A detector's equaliser: one linear filter over the whole image, which leaves every edge where it was."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import constant, traced
from ..exposure import Exposure
from ..numerics import full_precision
from ..padding import Window, pasted, windows
from ..spectrum import PatchDCT, cosines, dct_matrix, recoloured, spectrum
from ..statistics import track
from .equaliser import PRIOR_SCENES, STRENGTH

SIDE = 16  # of the patches whose spectrum is measured, and how far the filter reaches each way
MOST_GAIN = 6


def measured(pixels: Tensor) -> Tensor:
    """Images' spectra, on the host: (images, C, H, W) to (images, C, SIDE, SIDE)."""
    with full_precision(pixels):
        return spectrum(PatchDCT(pixels.shape[1], SIDE, SIDE)(pixels)).reshape(len(pixels), -1, SIDE, SIDE).cpu()


def following(offset: Tensor | None, scenes: int, offsets: Tensor, momentum: float) -> Tensor:
    """An expert's mean spectrum less the source's, after further images."""
    return track(torch.zeros_like(offsets[0]) if offset is None else offset, scenes + PRIOR_SCENES, offsets, momentum)


@dataclass(frozen=True, eq=False)  # torch.compile 2.10 cannot call one that compares by its fields
class ImageFilter:
    """Each colour axis is convolved with the even kernel that has the wanted gain at each of a patch's frequencies."""

    offset: Tensor  # (C, SIDE, SIDE): a domain's mean spectrum, less the source's. Or one of those an image
    exposure: Exposure | None  # which knows black and white

    def __call__(self, pixels: Tensor) -> Tensor:
        """(images, C, H, W) to the same. An image keeps its mean colour and its contrast: in fog, more does harm."""
        with full_precision(pixels):
            offset, planes = self.offset.to(pixels.device), recoloured(pixels.float())
            gains = (STRENGTH * 0.5 * (offset[..., :1, :1, :1] - offset)).exp().clamp(max=MOST_GAIN)
            sharpened = (_by_dct if traced(pixels) else _by_fft)(planes, gains)
            lost = planes.mean((2, 3), keepdim=True) - sharpened.mean((2, 3), keepdim=True)
            filtered = recoloured(sharpened + lost, back=True)
            if self.exposure is not None:
                black, white = (
                    end.to(pixels.device)[:, None, None] for end in (self.exposure.black, self.exposure.white)
                )
                filtered = filtered.maximum(black.minimum(white)).minimum(black.maximum(white))
        return filtered.to(pixels.dtype)


def _by_fft(planes: Tensor, gains: Tensor) -> Tensor:
    height, width = planes.shape[2:]
    size = _quick(height + 2 * SIDE), _quick(width + 2 * SIDE)
    response = _spread(planes, size[0], size[0]) @ gains @ _spread(planes, size[1] // 2 + 1, size[1]).T
    margins = (SIDE, size[1] - width - SIDE, SIDE, size[0] - height - SIDE)
    waves = torch.fft.rfft2(nn.functional.pad(planes, margins, mode="replicate"))
    torch.view_as_real(waves).mul_(response[..., None])
    return torch.fft.irfft2(waves, size)[..., SIDE : SIDE + height, SIDE : SIDE + width]


def _by_dct(planes: Tensor, gains: Tensor) -> Tensor:
    """The same in matrix products, for a graph: compilers and ONNX runtimes are poor at complex numbers."""
    padded = nn.functional.pad(planes, (SIDE,) * 4, mode="replicate")
    tall, wide = padded.shape[2:]
    down, across = dct_matrix(planes, tall), dct_matrix(planes, wide)
    response = _spread(planes, tall, 2 * tall) @ gains @ _spread(planes, wide, 2 * wide).T
    return down.T[SIDE:-SIDE] @ (down @ padded @ across.T * response) @ across[:, SIDE:-SIDE]


def filtered(inputs: Mapping[str, Tensor], filters: Mapping[int, ImageFilter]) -> Tensor:
    """A batch's pixels, once some rows have been through their filters. Padding is neither read nor changed."""
    pixels, own, parts = inputs["pixel_values"], windows(inputs), list[tuple[Window, Tensor]]()
    for row, image_filter in filters.items():
        window: Any = own[row] if len(own) > 1 else (slice(row, row + 1), *own[0][1:])
        parts.append((window, image_filter(pixels[window])))
    return pasted(pixels, parts)


@constant
def _spread(device: torch.device, count: int, period: int) -> Tensor:
    """What takes gains at a patch's frequencies to the kernel's response at 0, 1, ... cycles a period: (count, SIDE).

    The kernel is the gains' inverse DCT-I. The highest frequency, which a patch lacks, has the gain of the one below.
    """
    taps = torch.arange(SIDE + 1, device=device)
    weights = 1 - (taps % SIDE == 0).float() / 2
    inverse = 2 / SIDE * weights[:, None] * weights * cosines(taps, taps, 2 * SIDE)
    kernel = inverse @ (taps.clamp(max=SIDE - 1)[:, None] == taps[:-1]).float()
    return cosines(torch.arange(count, device=device), taps, period) @ kernel


def _quick(size: int) -> int:
    """The next length with small factors alone, at which an FFT is several times faster."""
    return next(length for length in itertools.count(size) if 30**20 % length == 0)
