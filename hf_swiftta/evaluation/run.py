"""Showing labelled samples to a wrapper, which never sees a label or a domain."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..media.images import thumbnail
from ..media.picture import Picture
from ..palette import overlay
from . import results
from .data import Folder, read
from .gallery import Exhibit, Gallery
from .orders import ORDERS, arranged, flattery
from .results import Run
from .samples import Sample, scenes
from .scores import marks_of_answers, marks_of_mask, share_right
from .subject import Subject, Wrapper

MOST_SEEDS = 100


@dataclass(frozen=True)
class Evaluation:
    results: dict[str, Any]  # plain data, as in results.json
    helped: list[Exhibit]
    harmed: list[Exhibit]


def evaluate(
    model: Wrapper,
    data: Any,
    *,
    masks: Folder | None,
    twins: Folder | None,
    order: str,
    seeds: Sequence[int],
    batch_size: int | None,
    show_progress: bool = False,
) -> Evaluation:
    """See `SwiTTAWrapper.evaluate`."""
    seeds = _checked_seeds(order, seeds)
    if model.mode == "disabled":
        raise ValueError("This wrapper is disabled, so there is nothing to compare. Set mode to 'adapt' or 'frozen'.")
    if not model.is_calibrated:
        raise ValueError('This model has no calibration. Call model.calibrate("folder/of/clean/images") first.')
    subject = Subject(model, batch_size)
    samples = read(data, subject, masks, twins)
    notes = []
    if subject.classifies and (note := flattery(samples, order)):
        notes.append(note)
    if subject.reduces_labels and not subject.classifies and twins is None:
        notes.append("The processor has do_reduce_labels, so 0 in a mask is not scored, and 1 is the first class.")
    for note in notes:
        warnings.warn(note, stacklevel=3)

    trial = Trial(subject, samples)
    with tqdm(total=len(samples) * len(seeds), unit="image", disable=not show_progress) as progress:
        runs = [trial.run(seed, arranged(samples, order, seed), progress) for seed in seeds]
    helped, harmed = trial.helped.exhibits(), trial.harmed.exhibits()
    summary = results.summary(subject, samples, runs, order=order, against_twins=twins is not None, warnings=notes)
    return Evaluation(
        summary | {"helped": [e.facts for e in helped], "harmed": [e.facts for e in harmed]}, helped, harmed
    )


def _checked_seeds(order: str, seeds: Sequence[int]) -> list[int]:
    """The given order is the same for every seed, so it is run once."""
    if order not in ORDERS:
        raise ValueError(f"order must be one of {ORDERS}, got {order!r}.")
    if (
        not isinstance(seeds, Sequence)
        or not 0 < len(seeds) <= MOST_SEEDS
        or any(type(s) is not int or s < 0 for s in seeds)
    ):
        raise ValueError(f"seeds must be 1 to {MOST_SEEDS} whole numbers from 0, such as [0, 1, 2], got {seeds!r:.80}.")
    return list(dict.fromkeys(seeds))[: 1 if order == "given" else None]


class Trial:
    """Runs over one set of samples. The first also scores the unadapted model, and fills the galleries."""

    def __init__(self, subject: Subject, samples: Sequence[Sample]) -> None:
        self.subject, self.samples, self.scenes = subject, samples, scenes(samples)
        self.helped, self.harmed = Gallery(), Gallery()
        self.unadapted: np.ndarray | None = None

    def run(self, seed: int, order: np.ndarray, progress: tqdm) -> Run:
        subject, model = self.subject, self.subject.fresh()
        parts = 1 if subject.classifies else len(subject.names.labels)
        unadapted, before_cfa, adapted = np.zeros((3, len(order), 3, parts), np.int32)
        routes = np.zeros(len(order), np.int64)
        waiting: deque[tuple[int, Picture]] = deque()

        def images() -> Iterator[Picture]:
            for index in order.tolist():
                waiting.append((index, self.samples[index].load(subject.needs)))
                yield waiting[-1][1]

        for pixels in subject.batches(images()):
            out = model(pixels)
            after, before = subject.task.logits_of(out)
            plain = subject.unadapted(pixels) if self.unadapted is None else None
            for row, (index, image) in enumerate(waiting.popleft() for _ in range(len(pixels))):
                truth = self._truth(self.samples[index], image)
                routes[index] = int(out.expert_ids[row])
                adapted[index] = before_cfa[index] = self._marks(truth, after[row], image)
                if not before[row].equal(after[row]):
                    before_cfa[index] = self._marks(truth, before[row], image)
                if plain is not None:
                    unadapted[index] = self._marks(truth, plain[row], image)
                    right = (float(share_right(unadapted[index])), float(share_right(adapted[index])))
                    self._offer(index, image, truth, (plain[row], after[row]), right)
            progress.update(len(pixels))
        if self.unadapted is None:
            self.unadapted = unadapted
        marks = {"unadapted": self.unadapted, "before_cfa": before_cfa, "adapted": adapted}
        return Run(seed, order, marks, routes, model.experts)

    def _truth(self, sample: Sample, image: Picture) -> np.ndarray:
        if sample.mask is None:
            return np.array(sample.label)
        if (mask := sample.mask()).shape != (image.height, image.width):
            raise ValueError(
                f"{sample.title} is {image.width} x {image.height}, but its mask is {mask.shape[1]} x {mask.shape[0]}."
            )
        return mask

    def _marks(self, truth: np.ndarray, logits: Tensor, image: Picture) -> np.ndarray:
        answer = self.subject.answer(logits, image)
        if self.subject.classifies:
            return marks_of_answers(answer == truth)
        return marks_of_mask(truth, answer, len(self.subject.names.labels))

    def _offer(
        self, index: int, image: Picture, truth: np.ndarray, logits: Sequence[Tensor], right: Sequence[float]
    ) -> None:
        """A classifier's answers that turned rank by the change in the true class's score."""
        if change := right[1] - right[0]:
            gallery, rank = self.helped if change > 0 else self.harmed, abs(change)
            if self.subject.classifies:
                scores = self.subject.task.scores(torch.stack(list(logits)))
                before, after = scores.float().softmax(1)[:, int(truth)].tolist()
                rank = (after - before) * np.sign(change)
            gallery.offer(self.scenes[index], rank, partial(self._exhibit, index, image, truth, logits, right))

    def _exhibit(
        self, index: int, image: Picture, truth: np.ndarray, logits: Sequence[Tensor], right: Sequence[float]
    ) -> Exhibit:
        names, sample = self.subject.names, self.samples[index]
        answers = dict(zip(("unadapted", "adapted"), (self.subject.answer(row, image) for row in logits), strict=True))
        facts: dict[str, Any] = {"image": sample.title, "domain": sample.domain}
        pictures = [("image", thumbnail(image.image))]
        if self.subject.classifies:
            facts |= {role: names.title(int(answer)) for role, answer in {"truth": truth, **answers}.items()}
        else:
            facts |= dict(zip(answers, right, strict=True))
            masks = {"truth": np.where(truth < 0, len(names.labels), truth), **answers}
            pictures += [(role, thumbnail(overlay(image.image, mask, names.labels))) for role, mask in masks.items()]
        return Exhibit(facts, pictures)
