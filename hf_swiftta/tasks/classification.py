"""Classifiers: one class an image, or a yes or a no for each of some labels."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..outputs import Classification, LabelScore, Route
from .base import Batch, Cut, Task, against_zero

CLASSIFICATION = "image-classification"
_MULTI_LABEL = "multi_label_classification"


class Classifier(Task):
    name = CLASSIFICATION
    answers = "one class an image"
    batch_size = 16
    fewest_images = 8
    advised_images = 100
    one_class = True

    def result(self, kept: Batch, route: Route, cut: Cut) -> Classification:
        labels, probabilities = self.labels, self.probabilities(kept["logits"][None].float())[0]
        scores, ids = (values.tolist() for values in probabilities.topk(min(cut.top_k, len(probabilities))))
        ranked = tuple(LabelScore(labels[index], index, score) for index, score in zip(ids, scores, strict=True))
        score, index = self.probabilities(kept.get("frame_logits", kept["logits"])[None].float())[0].topk(1)
        alone = labels[int(index)], int(index), float(score)
        return Classification(ranked[0].label, ids[0], ranked[0].score, ranked, route.expert_id, route.novel, *alone)

    def host_config(self) -> Any:
        config = super().host_config()
        said = getattr(config, "problem_type", None) == _MULTI_LABEL
        if self.network.outputs > 1 and hasattr(config, "id2label") and said == self.one_class:
            config = copy.copy(config)
            config.problem_type = None if self.one_class else _MULTI_LABEL
        return config


class Tagger(Classifier):
    """A binary or multi-label head. Each output has a score of its own, as in transformers' pipeline."""

    answers = "a yes or a no each"
    one_class = False

    @property
    def classes(self) -> Mapping[int, str]:
        labels = self.labels
        if len(labels) > 1:
            return {**labels, len(labels): "no label"}
        return {0: "0", 1: "1"} if labels[0] in ("0", "LABEL_0") else {0: f"not {labels[0]}", 1: labels[0]}

    def scores(self, logits: Tensor) -> Tensor:
        return against_zero(logits) if logits.shape[1] == 1 else torch.nn.functional.pad(logits, (0, 1))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()
