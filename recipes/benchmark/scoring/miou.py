"""Mean IoU as an `evaluate` metric that is fed confusion counts, not masks."""

from __future__ import annotations

import math
import uuid
from typing import Any

import datasets
import evaluate
import torch
from torch import Tensor

from .metrics import class_iou


class MeanIoU(evaluate.Metric):
    """Intersections and unions are summed over the inputs, then averaged over the classes true or predicted."""

    def _info(self) -> evaluate.MetricInfo:
        counts = datasets.Sequence(datasets.Sequence(datasets.Value("int64")))
        return evaluate.MetricInfo(
            description=self.__doc__, citation="", features=datasets.Features({"confusion": counts})
        )

    def _compute(self, confusion: list[list[list[int]]]) -> dict[str, Any]:
        iou = class_iou(torch.tensor(list(confusion)).sum(0))
        return {"miou": _number(float(iou.nanmean())), "class_iou": [_number(value) for value in iou.tolist()]}


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value


def mean_iou(counts: Tensor) -> dict[str, Any]:
    """Scores in percent for counts, (inputs, true class, predicted class). None stands for an absent class."""
    return MeanIoU(keep_in_memory=True, experiment_id=uuid.uuid4().hex).compute(confusion=counts.tolist())
