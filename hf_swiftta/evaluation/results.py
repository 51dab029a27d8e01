"""An evaluation's figures as plain data, and its verdict. Scores are in percent, and higher is better."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from operator import itemgetter
from statistics import fmean
from typing import Any

import numpy as np

from .._version import __version__
from ..method.expert import ExpertSummary
from ..tasks import SEGMENTATION
from .intervals import Interval, Pairs, paired_interval
from .judges.base import Judge
from .samples import Sample, members, numbered, scenes
from .scores import Marks

FORMAT_VERSION = 1
ARMS = ("unadapted", "before_cfa", "adapted")
GAINS = {
    "gain": ("unadapted", "adapted"),
    "gain_before_cfa": ("unadapted", "before_cfa"),
    "gain_from_cfa": ("before_cfa", "adapted"),
}
MOST_SPANS, SHORTEST_SPAN = 20, 10  # of the timeline
MASK_SWING = 10.0  # a class or a box turns by 100 points, but a mask's score moves by degrees


@dataclass(frozen=True)
class Run:
    """One seed's pass. Marks and routes are by sample, and `order` says when each was shown."""

    seed: int
    order: np.ndarray
    marks: Mapping[str, Marks]  # by arm. One object stands for arms that are equal
    routes: np.ndarray
    experts: Sequence[ExpertSummary]


class Figures:
    """The scores and gains of any part of the samples, over all runs."""

    def __init__(self, judge: Judge, samples: Sequence[Sample], runs: Sequence[Run]) -> None:
        self.judge, self.runs, self.positions = judge, runs, [run.order.argsort() for run in runs]
        self.scenes, self.labels = scenes(samples), numbered(sample.label for sample in samples)
        self.swing = MASK_SWING if judge.subject.task.name == SEGMENTATION else 100.0

    def of(self, chosen: np.ndarray, label: int | None = None) -> dict[str, Any]:
        shown = [chosen[position[chosen].argsort()] for position in self.positions]
        marks = self._parts(shown, label)
        images = len(chosen) if label is None else int(marks[0]["unadapted"].telling().sum())

        @cache
        def gain(*pairs: tuple[Marks, Marks]) -> Interval:
            streams = [Pairs(*pair, self.scenes[own], self.labels[own]) for pair, own in zip(pairs, shown, strict=True)]
            return paired_interval(streams, self.swing)

        gains = {name: gain(*map(itemgetter(*arms), marks))._asdict() for name, arms in GAINS.items()}
        return {"images": images, **self.scores(marks), **gains}

    def timeline(self) -> list[dict[str, Any]]:
        length = len(self.scenes)
        return [
            {"first": int(span[0]), "last": int(span[-1])}
            | self.scores(self._parts([run.order[span] for run in self.runs]))
            for span in np.array_split(np.arange(length), min(MOST_SPANS, max(1, length // SHORTEST_SPAN)))
        ]

    def scores(self, marks: Sequence[Mapping[str, Marks]]) -> dict[str, Any]:
        """Each arm's, averaged over the runs, and the judge's other scores likewise."""
        scores: dict[str, Any] = {arm: fmean(own[arm].score() for own in marks) for arm in ARMS}
        for arm in ARMS:
            others = [self.judge.beside(own[arm]) for own in marks]
            for name in others[0]:
                scores.setdefault(name, {})[arm] = fmean(other[name] for other in others)
        return scores

    def _parts(self, shown: Sequence[np.ndarray], label: int | None = None) -> list[dict[str, Marks]]:
        parts = []
        for run, images in zip(self.runs, shown, strict=True):
            distinct = {marks: marks.part(images, label) for marks in set(run.marks.values())}
            parts.append({arm: distinct[marks] for arm, marks in run.marks.items()})
        return parts


def summary(
    judge: Judge,
    samples: Sequence[Sample],
    runs: Sequence[Run],
    *,
    order: str,
    against_twins: bool,
    warnings: Sequence[str],
) -> dict[str, Any]:
    subject, figures = judge.subject, Figures(judge, samples, runs)
    metric, overall = judge.twins_metric if against_twins else judge.metric, figures.of(np.arange(len(samples)))
    classes = judge.classes(samples, [marks for run in runs for marks in run.marks.values()])
    domains = {samples[own[0]].domain: own for own in members(numbered(s.domain for s in samples)).values()}
    return {
        "format_version": FORMAT_VERSION,
        "version": __version__,
        "verdict": verdict(metric, overall),
        "warnings": list(warnings),
        "task": subject.model.task,
        "metric": metric,
        "mode": subject.model.mode,
        "order": order,
        "batch_size": subject.batch_size,
        "config": asdict(subject.model.swiftta_config),
        "scenes": int(figures.scenes.max()) + 1,
        "overall": overall,
        "domains": {name: figures.of(own) for name, own in domains.items() if name is not None},
        "classes": {subject.names.title(label): figures.of(*part) for label, part in classes.items()},
        "timeline": figures.timeline(),
        "runs": [_record(run) for run in runs],
    }


def verdict(metric: str, overall: Mapping[str, Any]) -> str:
    gain = overall["gain"]
    if gain["low"] > 0:
        finding = "Adaptation helps"
    elif gain["high"] < 0:
        finding = "Adaptation does harm"
    else:
        finding = "Neither a gain nor a loss is proven"
    return (
        f"{finding} on these {overall['images']:,} images: {metric} goes from {overall['unadapted']:.1f}% to "
        f"{overall['adapted']:.1f}%, by {gain['points']:+.1f} points (95% interval {gain['low']:+.1f} to "
        f"{gain['high']:+.1f})."
    )


def _record(run: Run) -> dict[str, Any]:
    served = {route: len(own) for route, own in members(run.routes).items()}
    return {
        "seed": run.seed,
        **{arm: run.marks[arm].score() for arm in ARMS},
        "experts": [
            asdict(expert)
            | {"merged": list(expert.merged), "served": sum(served.get(i, 0) for i in (expert.id, *expert.merged))}
            for expert in run.experts
        ],
    }
