"""Semantic segmenters: a class at every pixel."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..media.picture import LARGE
from ..media.placement import WHOLE, Placement
from ..media.scale import BYTE, WORD
from ..outputs import Route, Segmentation
from .base import Batch, Cut, Task, against_zero

SEGMENTATION = "image-segmentation"


class Segmenter(Task):
    """One with a single output is binary: its mask is 1 where the logit is above zero."""

    name = SEGMENTATION
    answers = "one class a pixel"
    batch_size = 1
    fewest_images = 4
    advised_images = 16
    dense = True

    def keep(self, outputs: Batch, size: tuple[int, int], placement: Placement) -> Batch:
        return {"mask": self.mask(outputs["logits"], size, placement)}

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

    def mask(self, logits: Tensor, size: tuple[int, int], placement: Placement) -> Tensor:
        """One image's class ids, on the host."""
        return mask_at(self.scores(logits[None])[0], size, placement)


def unseen_id(classes: int) -> int:
    """What a mask holds where the model saw nothing: the highest value of the PNG that its ids fit in."""
    return BYTE if classes <= BYTE else WORD


def mask_at(logits: Tensor, size: tuple[int, int], placement: Placement = WHOLE) -> Tensor:
    """The best class at each pixel of a picture of `size`, from its canvas's logits, (classes, h, w).

    One class's plane is held at a time. A very large mask is decided on a coarser grid, which is still far finer than
    the logits.
    """
    if (step := math.ceil(math.sqrt(size[0] * size[1] / LARGE))) > 1:
        coarse = mask_at(logits, (max(1, size[0] // step), max(1, size[1] // step)), placement)
        rows, columns = (
            (2 * torch.arange(new) + 1) * old // (2 * new) for new, old in zip(size, coarse.shape, strict=True)
        )
        return coarse[:, columns][rows]
    best = torch.full(size, -torch.inf, device=logits.device)
    mask = torch.zeros(size, dtype=torch.uint8 if len(logits) <= BYTE else torch.int32, device=logits.device)
    for index, plane in enumerate(logits.float()):
        score = _on_picture(plane, size, placement)
        mask.masked_fill_(score > best, index)
        torch.maximum(best, score, out=best)
    mask = mask.cpu()
    mask[~placement.rows.seen(size[0])] = mask[:, ~placement.columns.seen(size[1])] = unseen_id(len(logits))
    return mask


def _on_picture(plane: Tensor, size: tuple[int, int], placement: Placement) -> Tensor:
    """Bilinear interpolation at the centres of the picture's pixels. The logits of padding are not blended in."""
    if placement == WHOLE:  # the same in one kernel, and with the rounding of transformers' post-processing
        return torch.nn.functional.interpolate(plane[None, None], size, mode="bilinear", align_corners=False)[0, 0]
    for span, count in ((placement.columns, size[1]), (placement.rows, size[0])):
        plane = plane.T.contiguous()
        places = (span.centres(count) * len(plane) - 0.5).clamp(span.first * len(plane), span.last * len(plane) - 1)
        places = places.clamp_min(0).to(plane.device)
        plane = plane[places.long()].lerp(plane[places.ceil().long()], places.frac()[:, None])
    return plane
