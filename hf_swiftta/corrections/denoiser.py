"""Gain amplifies a sensor's noise with the picture, so a dark frame is cleaned first."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..dct import patches, plane_dct, recoloured, tiled
from ..devices import constant

BLOCK, HALF = 8, 4  # four grids of such blocks overlap
THRESHOLD = 2.25  # in deviations of the noise
FLATTEST = 0.25  # the centile of the blocks that shows the noise


def denoise(frames: Tensor) -> Tensor:
    """Shrink the small DCT coefficients of overlapping blocks: (images, C, H, W) to the same."""
    (height, width), waves = frames.shape[2:], plane_dct(frames, BLOCK, BLOCK)
    planes = recoloured(pad(frames, (HALF, HALF + -width % BLOCK, HALF, HALF + -height % BLOCK), mode="replicate"))
    grids = [(top, left) for top in (HALF, 0) for left in (HALF, 0)]
    blocks = [patches(planes[..., top:, left:], BLOCK, BLOCK) @ waves.T for top, left in grids]
    # A floor, not a sum: ONNX's optimiser takes so small a term for zero. The flat coefficient is never shrunk.
    limit = ((THRESHOLD**2 * _noise(blocks[0])).square() * _band(frames, 1, 2 * BLOCK)).clamp_min(1e-30)
    cleaned = []
    for (top, left), coefficients in zip(grids, blocks, strict=True):
        power = coefficients.square().square_()
        whole = tiled(power.div_(power + limit).mul_(coefficients) @ waves, (planes.shape[2] - top) // BLOCK, BLOCK)
        cleaned.append(whole[..., HALF - top : HALF - top + height, HALF - left : HALF - left + width])
    return recoloured(sum(cleaned[1:], cleaned[0]) / len(grids), back=True)


def _noise(coefficients: Tensor) -> Tensor:
    """Its variance, (images, C, 1, 1), from the middle frequencies: resizing and compression thin the highest."""
    middle, count = _band(coefficients, 5, 8), coefficients.shape[2]
    power, place = coefficients.square() @ (middle / middle.sum())[:, None], FLATTEST * (count - 1)
    least = power.topk(min(int(place) + 2, count), dim=2, largest=False).values
    return least[:, :, int(place), None].lerp(least[:, :, -1:], place - int(place))


@constant
def _band(device: torch.device, lowest: int, highest: int) -> Tensor:
    """1 for a block's coefficients whose two frequencies add up to so much, and 0 for the others."""
    steps = torch.arange(BLOCK, device=device)
    order = (steps[:, None] + steps).flatten()
    return ((order >= lowest) & (order <= highest)).float()
