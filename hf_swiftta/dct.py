"""An image as patches of frequencies: each patch's DCT over colours, rows and columns."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .devices import constant
from .padding import mirrored

FLOOR = 5e-6  # the variance of 8-bit rounding, in pixels that span -1 to 1


class PatchDCT:
    """For patches that tile an image. As in a ViT's embedding, a ragged edge is left out; a sliver is mirrored."""

    def __init__(self, channels: int, height: int, width: int) -> None:
        self.channels, self.height, self.width = channels, height, width
        self.size = channels * height * width

    def __call__(self, pixels: Tensor) -> Tensor:
        """(images, C, H, W) to (images, patches, C, frequencies). Frequency 0 is flat, and colour 0 is brightness."""
        if pixels.shape[2] < self.height or pixels.shape[3] < self.width:
            pixels = mirrored(pixels, max(self.height, pixels.shape[2]), max(self.width, pixels.shape[3]))
        waves = patches(pixels.float(), self.height, self.width) @ plane_dct(pixels, self.height, self.width).T
        return recoloured(waves).transpose(1, 2)

    def add(self, pixels: Tensor, change: Tensor) -> Tensor:
        """Pixels whose coefficients have grown by `change`."""
        waves = recoloured(change.transpose(1, 2), back=True) @ plane_dct(pixels, self.height, self.width)
        image = tiled(waves, pixels.shape[2] // self.height, self.height)
        return (pixels[..., : image.shape[2], : image.shape[3]] + image).to(pixels.dtype)


def patches(planes: Tensor, height: int, width: int) -> Tensor:
    """(images, C, H, W) to (images, C, patches, height x width), without any ragged edge."""
    down, across = planes.shape[2] // height, planes.shape[3] // width
    grid = planes[..., : down * height, : across * width].unflatten(3, (across, width)).unflatten(2, (down, height))
    return grid.transpose(3, 4).flatten(4).flatten(2, 3)


def tiled(patches: Tensor, down: int, height: int) -> Tensor:
    """The reverse, for `down` rows of patches."""
    return patches.unflatten(3, (height, -1)).unflatten(2, (down, -1)).transpose(3, 4).flatten(4).flatten(2, 3)


def recoloured(planes: Tensor, back: bool = False) -> Tensor:
    """The DCT over the colours of (images, C, ...), or its inverse."""
    colours = dct_matrix(planes, planes.shape[1])
    return ((colours.T if back else colours)[None] @ planes.flatten(2)).reshape(planes.shape)


def spectrum(coefficients: Tensor) -> Tensor:
    """Each coefficient's log variance over an image's patches: (images, C x frequencies)."""
    variance = (coefficients - coefficients.mean(1, keepdim=True)).square_().mean(1)
    return (variance + FLOOR).log().flatten(1)


def _dct(device: torch.device, size: int) -> Tensor:
    """The orthonormal DCT-II, one row a frequency."""
    steps = torch.arange(size, device=device)
    return torch.nn.functional.normalize(cosines(steps, 2 * steps + 1, 4 * size), dim=1)


def cosines(rows: Tensor, columns: Tensor, period: int) -> Tensor:
    """cos(2 pi * row * column / period), of whole numbers. Whole turns go first, so that fp32 is exact enough."""
    return (((rows[:, None] * columns + period // 2) % period - period // 2).float() * (2 * math.pi / period)).cos()


dct_matrix = constant(_dct)


@constant
def plane_dct(device: torch.device, height: int, width: int) -> Tensor:
    """The same for a flattened patch."""
    down, across = _dct(device, height), _dct(device, width)
    return (down[:, None, :, None] * across[:, None]).reshape(height * width, height * width)
