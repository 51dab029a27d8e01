"""An image as patches of frequencies: each patch's DCT over colours, rows and columns."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .padding import mirrored

FLOOR = 5e-6  # the variance of 8-bit rounding, in pixels that span -1 to 1


class PatchDCT:
    """For patches that tile an image. As in a ViT's embedding, a ragged edge is left out; a sliver is mirrored."""

    def __init__(self, channels: int, height: int, width: int) -> None:
        self.channels, self.height, self.width = channels, height, width
        self.size = channels * height * width
        self.colours, self.plane = dct_matrix(channels), torch.kron(dct_matrix(height), dct_matrix(width))

    def __call__(self, pixels: Tensor) -> Tensor:
        """(images, C, H, W) to (images, patches, C, frequencies). Frequency 0 is flat, and colour 0 is brightness."""
        if pixels.shape[2] < self.height or pixels.shape[3] < self.width:
            pixels = mirrored(pixels, max(self.height, pixels.shape[2]), max(self.width, pixels.shape[3]))
        grid = pixels.float().unfold(2, self.height, self.height).unfold(3, self.width, self.width)
        patches = grid.movedim(1, 3).flatten(4).flatten(1, 2)
        return self.colours.to(pixels.device) @ (patches @ self.plane.to(pixels.device).T)

    def add(self, pixels: Tensor, change: Tensor) -> Tensor:
        """Pixels whose coefficients have grown by `change`."""
        patches = self.colours.to(pixels.device).T @ change @ self.plane.to(pixels.device)
        grid = patches.unflatten(3, (self.height, self.width)).unflatten(1, (pixels.shape[2] // self.height, -1))
        image = grid.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        return (pixels[..., : image.shape[2], : image.shape[3]] + image).to(pixels.dtype)


def spectrum(coefficients: Tensor) -> Tensor:
    """Each coefficient's log variance over an image's patches: (images, C x frequencies)."""
    variance = (coefficients - coefficients.mean(1, keepdim=True)).square_().mean(1)
    return (variance + FLOOR).log().flatten(1)


def dct_matrix(size: int) -> Tensor:
    """The orthonormal DCT-II, one row a frequency."""
    steps = torch.arange(size, dtype=torch.float64)
    return torch.nn.functional.normalize(torch.cos(steps[:, None] * (steps + 0.5) * math.pi / size), dim=1).float()
