"""What a call returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .media.picture import LARGE


@dataclass
class SwiTTAOutput(ModelOutput):
    """The result of calling the wrapper. Every tensor is detached and has one row an image.

    Attributes:
        logits: What to use, in the host model's shape. Log-probabilities after CFA.
        frame_logits: The adapted model on each image alone, before CFA.
        expert_ids: Which expert served each image. 0 is the unadapted model.
        novel: Whether the image fits neither the source nor any expert.
    """

    logits: Tensor
    frame_logits: Tensor = None  # type: ignore[assignment]  # ModelOutput allows one required field
    expert_ids: Tensor = None  # type: ignore[assignment]
    novel: Tensor = None  # type: ignore[assignment]


@dataclass(frozen=True)
class LabelScore:
    """One class of a ranking. Two classes can share a `label`, as ImageNet's two cranes do."""

    label: str
    label_id: int
    score: float


class _Placed:
    """Where a result's frame came from. These are no dataclass fields: `==` and `asdict` are of the answer alone."""

    file: str = ""  # or a stream's name
    frame: int = 0  # its place in the input
    seconds: float | None = None  # into a video or a stream

    def _placed(self, file: str, frame: int, seconds: float | None) -> Self:
        vars(self).update(file=file, frame=frame, seconds=seconds)
        return self


@dataclass(frozen=True)
class Classification(_Placed):
    """A classifier's answer for one image. `top_k` has the best class first."""

    label: str
    label_id: int
    score: float
    top_k: tuple[LabelScore, ...]
    expert_id: int
    novel: bool


@dataclass(frozen=True, eq=False)
class Segmentation(_Placed):
    """A segmenter's answer for one image. `mask` holds class ids, (height, width) of the upright image."""

    mask: np.ndarray[Any, Any]
    expert_id: int
    novel: bool


def classification(
    logits: Tensor, labels: Mapping[int, str], top_k: int, expert_id: int, novel: bool
) -> Classification:
    scores, ids = (values.tolist() for values in logits.float().softmax(0).topk(min(top_k, len(logits))))
    ranked = tuple(LabelScore(labels[index], index, score) for index, score in zip(ids, scores, strict=True))
    return Classification(ranked[0].label, ids[0], ranked[0].score, ranked, expert_id, novel)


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
