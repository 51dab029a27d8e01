"""What a frame shows, apart from its domain: whether anything at all, and whether anything new.

A hundred frames of one scene are one sample of their domain. Whatever counts evidence counts scenes.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from ..devices import constant
from ..numerics import full_precision

SIDE = 16  # of an outline
OPEN_SCENES = 32  # the latest scenes, which a frame may continue. So this many cameras can take turns
ALIKE, UNCHANGED = 0.5, 0.9  # correlations of outlines. Unrelated photos have about 0.2 at best, and video over 0.9
CHANGES_A_SCENE = 16  # a scene that has changed so often counts as another, so that one endless take still teaches
STATIC, PICTURE = 0.5, 1.5  # `structure` is 0 for noise, give or take 0.1, and about 3 for a photo
MISSING = 0.25  # of its rows, for a frame to be cut short
SMALLEST_SIDE = 128  # below it, noise cannot be told from a picture


class News(IntEnum):
    """What a frame adds to the frames before it."""

    NONE = 0
    CHANGE = 1  # within a known scene
    SCENE = 2


def survey(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's outline, (images, SIDE ** 2), and its structure, (images,).

    An outline is a thumbnail less its local mean, at unit length. Exposure, noise and blur hardly move it.
    Structure is the log of how much more brightness varies between the thumbnail's cells than within them.
    """
    fine = pooled(pixels.float().mean(1, keepdim=True), 2 * SIDE)
    coarse = avg_pool2d(fine, 2)
    edges = coarse - avg_pool2d(coarse, 5, stride=1, padding=2, count_include_pad=False)
    between = coarse.flatten(1).var(1, correction=0)
    within = (fine.flatten(1).var(1, correction=0) - between) / 3
    structure = (between.clamp_min(1e-12) / within.clamp_min(1e-12)).log()
    if min(pixels.shape[2:]) < SMALLEST_SIDE:
        structure = torch.full_like(structure, PICTURE)
    return normalize(edges.flatten(1), dim=1), structure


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


def cut_short(pixels: Tensor) -> Tensor:
    """Which images end in rows that only repeat the last, as when a decoder ran out of data. A letterbox does not."""
    columns = pixels[..., :: max(1, pixels.shape[3] // SIDE)]
    repeats = (columns[:, :, 1:] == columns[:, :, :-1]).all(3).all(1).float()
    above, below = repeats.cumprod(1).mean(1), repeats.flip(1).cumprod(1).mean(1)
    return (below > MISSING) & (below > 2 * above)


def count(outlines: Tensor) -> int:
    """How many scenes some frames show, (frames, SIDE ** 2), in any order."""
    return int((1 / (outlines @ outlines.T > ALIKE).sum(1).clamp_min(1)).sum().round())


@dataclass(frozen=True)
class Scenes:
    """The open scenes, the one seen last at the end."""

    outlines: Tensor  # (scenes, 2, SIDE ** 2): at the latest frame, and at the latest change
    changes: Tensor  # (scenes,)

    @classmethod
    def none(cls) -> Scenes:
        return cls(torch.zeros(0, 2, SIDE**2), torch.zeros(0, dtype=torch.long))

    def find(self, outline: Tensor, possible: Tensor) -> int | None:
        """The scene that a frame continues, among those that are `possible`, (scenes,)."""
        likeness = (self.outlines[:, 0] @ outline).masked_fill(~possible, -1)
        return int(likeness.argmax()) if len(likeness) and likeness.max() > ALIKE else None

    def after(self, outline: Tensor, scene: int | None) -> tuple[Scenes, News]:
        """With a frame that continues `scene`, or opens a new one."""
        kept, mark, changes, news = list(range(len(self.changes))), outline, 0, News.SCENE
        if scene is not None:
            changed = bool(self.outlines[scene, 1] @ outline < UNCHANGED)
            if self.changes[scene] + changed < CHANGES_A_SCENE:
                changes, news = int(self.changes[scene]) + changed, News(int(changed))
                mark = outline if changed else self.outlines[scene, 1]
                del kept[scene]
        kept = kept[1 - OPEN_SCENES :]
        outlines = torch.cat([self.outlines[kept], torch.stack([outline, mark])[None]])
        return Scenes(outlines, torch.cat([self.changes[kept], torch.tensor([changes])])), news
