"""Scores that need no library: purity, confusion counts, and means over seeds."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from ..datasets import IGNORED


def purity(routes: Iterable[int], domains: Iterable[Hashable]) -> float:
    """The share of images whose domain is the commonest on their route. The unadapted model counts as one route."""
    counts = Counter(zip(routes, domains, strict=True))
    commonest: dict[int, int] = {}
    for (route, _), count in counts.items():
        commonest[route] = max(commonest.get(route, 0), count)
    return sum(commonest.values()) / counts.total()


def mean_of(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def over_seeds(values: Iterable[float | None]) -> str:
    """A table's cell: the mean, with the deviation where the values differ."""
    present = [value for value in values if value is not None]
    if not present:
        return "-"
    return f"{statistics.fmean(present):.1f}" + (f" ± {statistics.stdev(present):.1f}" if len(set(present)) > 1 else "")


def confusion(truth: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Pixel counts, (true class, predicted class), without the pixels whose truth is `IGNORED`."""
    counted = truth != IGNORED
    pairs = truth[counted].long() * classes + predicted[counted].long()
    return torch.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def class_iou(counts: Tensor) -> Tensor:
    """IoU in percent, (..., classes, classes) to (..., classes). NaN for a class that is neither true nor predicted."""
    intersection = counts.diagonal(dim1=-2, dim2=-1).double()
    return 100 * intersection / (counts.sum(-1) + counts.sum(-2) - intersection)
