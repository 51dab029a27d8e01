"""A segmenter is scored by its mIoU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ...media.images import thumbnail
from ...media.picture import Picture
from ...palette import overlay
from ..folders import images_and_masks, with_masks
from ..gallery import Exhibit
from ..masks import UNSCORED, MaskReader
from ..samples import Sample
from ..scores import Sums, marks_of_mask, share_right
from ..sets import read_set
from ..table import read_table
from .base import Case, Judge


class MaskJudge(Judge):
    metric, twins_metric = "mIoU", "mIoU against the clean twins"

    def read(self, data: Any, masks: Path | None) -> list[Sample]:
        """Every mask is read now, so that none can end a long run."""
        reader = MaskReader(len(self.names.labels), self.subject.reduces_labels)
        if not isinstance(data, Path):
            samples = read_set(data, reader)
        elif data.is_dir():
            samples = with_masks(*((data, masks) if masks else images_and_masks(data)), reader)
        else:
            samples = read_table(data, reader)
        seen = {value for sample in samples if sample.mask for value in np.unique(sample.mask()).tolist()}
        if UNSCORED in seen and seen <= {UNSCORED, 0}:
            raise ValueError(
                "The masks hold nothing but the first class and pixels that are not scored, which 255 stands for. "
                "If they are black and white, save the white as its class id, such as 1."
            )
        return samples

    def answered(self, samples: Sequence[Sample], twins: Sequence[Sample]) -> list[Sample]:
        subject = self.subject

        def mask(sample: Sample, twin: Sample) -> np.ndarray:
            (pixels,) = subject.batches([twin.load(subject.needs)])
            return subject.answer(subject.unadapted(pixels)[0], sample.load(subject.needs))

        return [replace(sample, mask=partial(mask, sample, twin)) for sample, twin in zip(samples, twins, strict=True)]

    def begin(self, samples: Sequence[Sample], order: str, against_twins: bool) -> list[str]:
        note = "The processor has do_reduce_labels, so 0 in a mask is not scored, and 1 is the first class."
        return [note] if self.subject.reduces_labels and not against_twins else []

    def truth(self, sample: Sample, image: Picture) -> np.ndarray:
        assert sample.mask
        if (mask := sample.mask()).shape != (image.height, image.width):
            raise ValueError(
                f"{sample.title} is {image.width} x {image.height}, but its mask is {mask.shape[1]} x {mask.shape[0]}."
            )
        return mask

    def mark(self, truth: np.ndarray, answer: Tensor, image: Picture) -> np.ndarray:
        return marks_of_mask(truth, self.subject.answer(answer, image), len(self.names.labels)).astype(np.int32)

    def change(self, case: Case) -> tuple[float, float]:
        change = float(share_right(case.marks["adapted"]) - share_right(case.marks["unadapted"]))
        return change, abs(change)

    def exhibit(self, case: Case) -> Exhibit:
        labels, image = self.names.labels, case.image.image
        masks = {"truth": np.where(case.truth < 0, len(labels), case.truth)}
        masks |= {arm: self.subject.answer(logits, case.image) for arm, logits in case.answers.items()}
        pictures = {"image": image} | {role: overlay(image, mask, labels) for role, mask in masks.items()}
        facts = {arm: float(share_right(marks)) for arm, marks in case.marks.items()}
        caption = "{unadapted:.1f}% of the pixels were right, and now {adapted:.1f}%.".format(**facts)
        return Exhibit(facts, [(role, thumbnail(picture)) for role, picture in pictures.items()], caption)

    def beside(self, marks: Sums) -> dict[str, float]:
        return {"pixel_accuracy": float(share_right(marks.marks.sum(0)))}

    def classes(self, samples: Sequence[Sample], marks: Sequence[Sums]) -> dict[int, tuple[np.ndarray, int | None]]:
        present = np.flatnonzero(marks[0].marks[:, 2].any(0)).tolist()
        shown = np.any([own.marks[:, 1] > 0 for own in marks], axis=0)  # true or predicted
        return {label: (np.flatnonzero(shown[:, label]), label) for label in present}
