"""What a frame shows, apart from its domain: a thumbnail, and whether it shows anything at all."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from .devices import constant
from .numerics import absurd, full_precision

SIDE = 16  # of a thumbnail
# Correlations of thumbnails. Unrelated photos have about 0.2 at best, and neighbours in a video over 0.9.
SAME_SCENE, UNCHANGED = 0.5, 0.9
NOISE, PICTURE = 0.5, 1.5  # `structure` is 0 for noise, give or take 0.2, and about 2.5 for a photo
SMALLEST_SIDE = 128  # below it, noise cannot be told from a picture


def inspected(pixels: Tensor, pictures: bool) -> tuple[Tensor, Tensor]:
    """Each frame's thumbnail, and whether it is empty: blank, of absurd values, or pure noise.

    `pictures` says whether clean images can be told from noise. An empty frame's thumbnail is all zeros.
    """
    thumbnail, structure = thumbnails(pixels)
    empty = blank(pixels) | absurd(pixels)
    empty = empty | (structure < NOISE) if pictures else empty
    return thumbnail.masked_fill(empty[:, None], 0), empty


def thumbnails(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's thumbnail, (images, SIDE ** 2), and its structure, (images,).

    A thumbnail is grey, less its local mean, and of unit length. Exposure, noise and blur hardly move it.
    A picture has structure at every scale. Noise that was compressed or upscaled has it only at the finer of two.
    """
    fine = pooled(pixels.float().mean(1, keepdim=True), 2 * SIDE)
    coarse = avg_pool2d(fine, 2)
    edges = coarse - avg_pool2d(coarse, 5, stride=1, padding=2, count_include_pad=False)
    structure = torch.minimum(_structure(fine), _structure(coarse))
    if min(pixels.shape[2:]) < SMALLEST_SIDE:
        structure = torch.full_like(structure, PICTURE)
    return normalize(edges.flatten(1), dim=1), structure


def _structure(grey: Tensor) -> Tensor:
    """The log of how much more brightness varies between blocks of 2 x 2 cells than within them."""
    between = avg_pool2d(grey, 2).flatten(1).var(1, correction=0)
    within = (grey.flatten(1).var(1, correction=0) - between) / 3
    return (between.clamp_min(1e-12) / within.clamp_min(1e-12)).log()


def pooled(maps: Tensor, side: int) -> Tensor:
    """Adaptive average pooling to `side` x `side`. ONNX has no such pooling, and MPS only for sizes that divide."""
    down, across = _cells(maps, maps.shape[2], side), _cells(maps, maps.shape[3], side)
    with full_precision(maps):
        return (maps @ across.T).mT.matmul(down.T).mT.contiguous()


@constant
def _cells(device: torch.device, length: int, side: int) -> Tensor:
    """The pooling along one axis, as a matrix: (side, length)."""
    cells, places = torch.arange(side, device=device)[:, None], torch.arange(length, device=device)
    inside = (((places + 1) * side > cells * length) & (places * side < (cells + 1) * length)).float()
    return inside / inside.sum(1, keepdim=True)


def blank(pixels: Tensor) -> Tensor:
    """Which images are a single flat colour."""
    return (pixels.amin((2, 3)) == pixels.amax((2, 3))).all(1)
