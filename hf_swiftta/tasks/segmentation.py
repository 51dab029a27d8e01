"""Semantic segmenters: a class at every pixel."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..media.picture import LARGE
from ..outputs import Segmentation
from ..routing.scenes import News
from ..tallies import Route
from .base import Batch, Cut, Task, against_zero

SEGMENTATION = "image-segmentation"


class Segmenter(Task):
    """One with a single output is binary: its mask is 1 where the logit is above zero."""

    name = SEGMENTATION
    answers = "one class a pixel"
    batch_size = 1
    fewest_images = 4
    advised_images = 16
    teaches = News.CHANGE  # a frame's moments come from many places and classes, and so hold little of its content
    dense = True

    def keep(self, outputs: Batch, size: tuple[int, int]) -> Batch:
        return {"mask": self.answer(outputs["logits"], size)}

    def result(self, kept: Batch, route: Route, cut: Cut) -> Segmentation:
        return Segmentation(kept["mask"].numpy(), route.expert_id, route.novel)

    @property
    def classes(self) -> Mapping[int, str]:
        labels = self.labels
        if len(labels) > 1:
            return labels
        return {0: "background", 1: "foreground" if labels[0] in ("0", "LABEL_0") else labels[0]}

    def scores(self, logits: Tensor) -> Tensor:
        return against_zero(logits) if logits.shape[1] == 1 else logits

    def answer(self, logits: Tensor, size: tuple[int, int]) -> Tensor:
        return mask_at(self.scores(logits[None])[0], size)


def mask_at(logits: Tensor, size: tuple[int, int]) -> Tensor:
    """Upsample logits, (classes, h, w), to `size` and take the best class, holding one class's plane at a time.

    A very large mask is decided on a coarser grid, which is still far finer than the logits.
    """
    if (step := math.ceil(math.sqrt(size[0] * size[1] / LARGE))) > 1:
        coarse = mask_at(logits, (max(1, size[0] // step), max(1, size[1] // step)))
        rows, columns = (
            (2 * torch.arange(new) + 1) * old // (2 * new) for new, old in zip(size, coarse.shape, strict=True)
        )
        return coarse[:, columns][rows]
    best = torch.full(size, -torch.inf, device=logits.device)
    mask = torch.zeros(size, dtype=torch.uint8 if len(logits) <= 256 else torch.int32, device=logits.device)
    for index, plane in enumerate(logits.float()):
        score = torch.nn.functional.interpolate(plane[None, None], size, mode="bilinear", align_corners=False)[0, 0]
        mask.masked_fill_(score > best, index)
        torch.maximum(best, score, out=best)
    return mask.cpu()
