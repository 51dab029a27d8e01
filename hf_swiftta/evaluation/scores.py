"""Scores as sums. An image's marks are (3, K): for each of K parts its hits, its tries, and how much of it is true.

A classifier has one part. A segmenter has one a class, which holds that class's entries of the confusion matrix: the
intersection, the union, and the true pixels. Marks add up over images, so no mask is kept.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np


class Marks(Protocol):
    """How one method did on some images. A detector's do not add up: see `Matches`."""

    most_groups: ClassVar[int | None]  # that `left_out` can afford

    def part(self, images: np.ndarray, label: int | None = None) -> Marks:
        """Those of these images in this order, and of one class or all."""

    def telling(self) -> np.ndarray:
        """Whether each image has anything true in it."""

    def score(self) -> float: ...

    def left_out(self, groups: np.ndarray) -> np.ndarray:
        """The score without each group of images in turn. `groups` has a number from 0 for each image."""


@dataclass(frozen=True, eq=False)
class Sums:
    marks: np.ndarray  # (images, 3, K)
    most_groups: ClassVar[int | None] = None

    def part(self, images: np.ndarray, label: int | None = None) -> Sums:
        return Sums(self.marks[images, :, slice(None) if label is None else slice(label, label + 1)])

    def telling(self) -> np.ndarray:
        return self.marks[:, 2].sum(1) > 0

    def score(self) -> float:
        return float(score(self.marks.sum(0)))

    def left_out(self, groups: np.ndarray) -> np.ndarray:
        sums = np.zeros((groups.max() + 1, *self.marks.shape[1:]), np.int64)
        np.add.at(sums, groups, self.marks)
        return score(sums.sum(0) - sums)


def marks_of_answers(hit: np.ndarray) -> np.ndarray:
    """Whether each answer was a hit, (...), as marks, (..., 3, 1)."""
    return np.stack([hit, np.ones_like(hit), np.ones_like(hit)], axis=-1)[..., None].astype(np.int64)


def marks_of_mask(truth: np.ndarray, answer: np.ndarray, classes: int) -> np.ndarray:
    """(3, classes), over the pixels whose truth is not negative."""
    truth, answer = truth[truth >= 0], answer[truth >= 0]
    both, true, said = (np.bincount(ids, minlength=classes) for ids in (truth[truth == answer], truth, answer))
    return np.stack([both, true + said - both, true])


def score(sums: np.ndarray) -> np.ndarray:
    """Summed marks, (..., 3, K), in percent, (...): accuracy, or IoU averaged over the classes that are true."""
    hits, tries, true = np.moveaxis(sums, -2, 0)
    return 100 * (hits / np.maximum(tries, 1)).sum(-1) / np.maximum((true > 0).sum(-1), 1)


def share_right(sums: np.ndarray) -> np.ndarray:
    """The same, as the percentage of images or pixels that are right."""
    return 100 * sums[..., 0, :].sum(-1) / np.maximum(sums[..., 2, :].sum(-1), 1)
