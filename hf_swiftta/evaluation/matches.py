"""COCO's AP. It does not add up over images, so pycocotools matches each image once, and any part is scored from that.

pycocotools' own accumulation is too slow to repeat for an interval. The one here gives the same figures.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from pycocotools.cocoeval import COCOeval, Params

from ..tasks.detection import Boxes
from .samples import members

CROWD = -1.0  # as a true box's score: it need not be found, and what is found in it is not false
HIT, FALSE, IGNORED = 1, 0, -1
_COCO = Params("bbox")
#: A box that was found, with its fate at each IoU from 0.5 to 0.95.
_FOUND = np.dtype([("label", np.int32), ("score", np.float64), ("fates", np.int8, len(_COCO.iouThrs))])
Matched = tuple[np.ndarray, np.ndarray]  # one image's boxes that were found, and the classes of its true ones


def match(truth: Boxes, found: Boxes) -> Matched:
    """By the two steps of `COCOeval.evaluate` that do not print."""
    coco, rows = COCOeval(iouType="bbox"), [np.empty(0, _FOUND)]
    for boxes, table in ((truth, coco._gts), (found, coco._dts)):
        for label, annotation in zip(boxes.label_ids.tolist(), _annotations(boxes), strict=True):
            table[0, label].append(annotation)
    for label in np.unique(found.label_ids).tolist():
        coco.ious[0, label] = coco.computeIoU(0, label)
        result = coco.evaluateImg(0, label, _COCO.areaRng[0], _COCO.maxDets[-1])
        rows.append(own := np.empty(len(result["dtScores"]), _FOUND))
        own["label"], own["score"] = label, result["dtScores"]
        own["fates"] = np.where(result["dtIgnore"], IGNORED, np.where(result["dtMatches"], HIT, FALSE)).T
    return np.concatenate(rows), truth.label_ids[truth.scores != CROWD]


def _annotations(boxes: Boxes) -> list[dict[str, Any]]:
    """Their ids count from 1, since 0 stands for no match. No size is scored apart, so any area will do."""
    return [
        {"id": number, "bbox": [left, top, right - left, bottom - top], "area": 1, "score": score}
        | dict.fromkeys(("iscrowd", "ignore"), score == CROWD)
        for number, ((left, top, right, bottom), score) in enumerate(
            zip(boxes.boxes.tolist(), boxes.scores.tolist(), strict=True), start=1
        )
    ]


@dataclass(frozen=True, eq=False)
class Matches:
    """The `Marks` of a detector. Its boxes stand by class and then best first, and equals by their images' order."""

    images: int
    found_in: np.ndarray  # each box's image
    labels: np.ndarray
    fates: np.ndarray  # (IoUs, boxes)
    true_in: np.ndarray
    true_labels: np.ndarray
    most_groups: ClassVar[int | None] = 50  # each group that is left out costs a curve

    @classmethod
    def of(cls, images: Sequence[Matched]) -> Matches:
        found, true = (np.concatenate(parts) for parts in zip(*images, strict=True))
        found_in, true_in = (np.arange(len(images)).repeat([*map(len, parts)]) for parts in zip(*images, strict=True))
        order = np.lexsort((-found["score"], found["label"]))
        return cls(len(images), found_in[order], found["label"][order], found["fates"][order].T, true_in, true)

    def part(self, images: np.ndarray, label: int | None = None) -> Matches:
        places = np.full(self.images, -1)
        places[images] = np.arange(len(images))
        span = slice(None) if label is None else slice(*self.labels.searchsorted([label, label + 1]))
        found_in, true_in = places[self.found_in[span]], places[self.true_in]
        found, true = found_in >= 0, (true_in >= 0) & (label is None or self.true_labels == label)
        fates = self.fates[:, span][:, found]
        return Matches(
            len(images), found_in[found], self.labels[span][found], fates, true_in[true], self.true_labels[true]
        )

    def at_half(self) -> Matches:
        """Those at an IoU of 0.5 alone, whose score is AP50."""
        return replace(self, fates=self.fates[:1])

    def telling(self) -> np.ndarray:
        return np.bincount(self.true_in, minlength=self.images) > 0

    def score(self) -> float:
        """In percent, over the classes that have true boxes. With none it is 0."""
        return float(self._scores(np.zeros(self.images, np.int64), np.ones((1, 1)))[0])

    def left_out(self, groups: np.ndarray) -> np.ndarray:
        return self._scores(groups, 1 - np.eye(groups.max() + 1))

    def _scores(self, groups: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """A score for each column of `kept`, (groups, scores), which is 1 for the groups of images that count."""
        sums, classes = np.zeros((2, kept.shape[1]))
        for label, own in members(self.true_labels).items():
            true = np.bincount(groups[self.true_in[own]], minlength=len(kept)) @ kept
            span = slice(*self.labels.searchsorted([label, label + 1]))
            found_in = groups[self.found_in[span]]
            sums += np.mean([_area(fates, found_in, true, kept) for fates in self.fates[:, span]], axis=0)
            classes += true > 0
        return 100 * sums / np.maximum(classes, 1)


def matched(truths: Sequence[Boxes], found: Sequence[Boxes]) -> Matches:
    return Matches.of([match(*pair) for pair in zip(truths, found, strict=True)])


def _area(fates: np.ndarray, groups: np.ndarray, true: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The mean of the best precision from each of COCO's 101 recalls on, for one class at one IoU.

    Precision peaks only at a hit, so the false boxes between two hits are counted together.
    """
    hit, false = fates == HIT, fates == FALSE
    hits = kept[groups[hit]].cumsum(0)
    between = np.bincount(hit.cumsum()[false] * len(kept) + groups[false], minlength=(len(hits) + 1) * len(kept))
    precision = hits / np.maximum(hits + between.reshape(-1, len(kept))[:-1].cumsum(0) @ kept, 1)
    reached = _COCO.recThrs.searchsorted(hits / np.maximum(true, 1), side="right")
    best = np.maximum.accumulate(precision[::-1])[::-1]
    return (best * np.diff(reached, axis=0, prepend=0)).sum(0) / len(_COCO.recThrs)
