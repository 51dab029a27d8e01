"""The figures of a classification run. Errors are in percent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...evaluation.intervals import Pairs
from ...evaluation.scores import marks_of_answers
from ...statistics import SourceSpace
from ..datasets.photo_stream import AFTERWARDS, UNLABELLED, Order
from .metrics import purity
from .traces import Trace


@dataclass(frozen=True)
class Outcome:
    method: str
    setting: str
    seed: int
    order: Order
    trace: Trace
    settings: Mapping[str, Any]

    @property
    def scored(self) -> np.ndarray:
        return (self.order.labels != UNLABELLED) & (self.order.domains != AFTERWARDS)

    @property
    def wrong(self) -> np.ndarray:
        """100 or 0 at each position."""
        return 100.0 * (self.trace["predicted"].numpy() != self.order.labels)


def record(outcome: Outcome) -> dict[str, Any]:
    """One run's entry in `results.json`."""
    wrong, scored, domains = outcome.wrong, outcome.scored, outcome.order.domains
    during, routes = domains != AFTERWARDS, outcome.trace["routes"].numpy()
    late = scored & (np.arange(len(wrong)) >= during.sum() // 2)

    def error(where: np.ndarray) -> float | None:
        return float(wrong[where].mean()) if where.any() else None

    names = sorted(set(domains[scored]))
    return {
        "method": outcome.method,
        "setting": outcome.setting,
        "seed": outcome.seed,
        "method_settings": dict(outcome.settings),
        "error": error(scored),
        "second_half_error": error(late),
        "errors": {name: error(scored & (domains == name)) for name in names},
        "second_half_errors": {name: error(late & (domains == name)) for name in names},
        "clean_error_afterwards": error(~during),
        "experts_used": len(set(routes.tolist()) - {0}),
        "purity": purity(routes[during].tolist(), domains[during]),
        "seconds_per_image": float(outcome.trace["seconds"]) / len(wrong),
        "peak_bytes": int(outcome.trace["peak_bytes"]),
    }


def pairs(reference: Outcome, outcome: Outcome) -> Pairs:
    """Two methods' errors on one stream. A photo that comes again, in any domain, is no new evidence."""
    scored, order = outcome.scored, outcome.order
    before, after = (marks_of_answers(own.wrong[scored] > 0) for own in (reference, outcome))
    return Pairs(before, after, order.scenes[scored], order.labels[scored])


def domain_study(source: Outcome, space: SourceSpace | None) -> dict[str, Any]:
    """The paper's Fig. 3 and Table 1, from what the default router sees and the true domains."""
    descriptors, domains = source.trace["descriptors"], source.order.domains[source.trace["described"].numpy()]
    names = sorted(set(domains) - {AFTERWARDS})
    kept = domains != AFTERWARDS
    descriptors, truth = descriptors[kept], torch.tensor([names.index(name) for name in domains[kept]])
    centroids = torch.stack([descriptors[truth == index].mean(0) for index in range(len(names))])
    return {
        "domains": names,
        "distances": (centroids[:, None] - centroids).square().sum(2).tolist(),
        "routing_accuracy_eq2": nearest_centroid_accuracy(descriptors, truth),
        "routing_accuracy": nearest_centroid_accuracy(space(descriptors), truth) if space else None,
    }


def nearest_centroid_accuracy(points: Tensor, truth: Tensor) -> float:
    """The share of points nearest to their own domain's mean, which is taken without them."""
    counts = truth.bincount()
    centroids = torch.zeros(len(counts), points.shape[1]).index_add_(0, truth, points) / counts[:, None]
    distances, own = torch.cdist(points, centroids), (torch.arange(len(truth)), truth)
    distances[own] = (distances[own] * counts[truth] / (counts[truth] - 1)).nan_to_num(torch.inf)
    return 100 * float((distances.argmin(1) == truth).float().mean())
