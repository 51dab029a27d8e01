"""An evaluation's figures as plain data, and its verdict. Scores are in percent, and higher is better."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import numpy as np

from .._version import __version__
from ..experts.bank import ExpertSummary
from .intervals import Pairs, paired_interval
from .samples import Sample, members, numbered, scenes
from .scores import score, share_right
from .subject import Subject

FORMAT_VERSION = 1
ARMS = ("unadapted", "before_cfa", "adapted")
GAINS = {
    "gain": ("unadapted", "adapted"),
    "gain_before_cfa": ("unadapted", "before_cfa"),
    "gain_from_cfa": ("before_cfa", "adapted"),
}
MOST_SPANS, SHORTEST_SPAN = 20, 10  # of the timeline
MASK_SWING = 10.0  # a classifier's answer turns by 100 points, but a mask's score moves by degrees


@dataclass(frozen=True)
class Run:
    """One seed's pass. Marks and routes are by sample, and `order` says when each was shown."""

    seed: int
    order: np.ndarray
    marks: Mapping[str, np.ndarray]  # by arm, (samples, 3, K)
    routes: np.ndarray
    experts: Sequence[ExpertSummary]


class Figures:
    """The scores and gains of any part of the samples, over all runs."""

    def __init__(self, samples: Sequence[Sample], runs: Sequence[Run], classifies: bool) -> None:
        self.runs, self.scenes, self.labels = runs, scenes(samples), numbered(sample.label for sample in samples)
        self.positions = [run.order.argsort() for run in runs]
        self.swing = 100.0 if classifies else MASK_SWING

    def of(self, chosen: np.ndarray, parts: slice = slice(None)) -> dict[str, Any]:
        shown = [chosen[position[chosen].argsort()] for position in self.positions]
        marks = [
            {arm: run.marks[arm][own, :, parts] for arm in ARMS} for run, own in zip(self.runs, shown, strict=True)
        ]
        figures: dict[str, Any] = {"images": int(marks[0]["unadapted"][:, 2].any(1).sum())}
        figures |= {arm: fmean(float(score(own[arm].sum(0))) for own in marks) for arm in ARMS}
        for name, (before, after) in GAINS.items():
            streams = [
                Pairs(own[before], own[after], self.scenes[places], self.labels[places])
                for own, places in zip(marks, shown, strict=True)
            ]
            figures[name] = paired_interval(streams, self.swing)._asdict()
        return figures


def summary(
    subject: Subject,
    samples: Sequence[Sample],
    runs: Sequence[Run],
    *,
    order: str,
    against_twins: bool,
    warnings: Sequence[str],
) -> dict[str, Any]:
    figures, everything = Figures(samples, runs, subject.classifies), np.arange(len(samples))
    overall = figures.of(everything)
    if subject.classifies:
        metric = "agreement with the clean twins" if against_twins else "accuracy"
        by_class = {label: figures.of(own) for label, own in members(np.array([s.label for s in samples])).items()}
    else:
        metric = "mIoU against the clean twins" if against_twins else "mIoU"
        present = np.flatnonzero(runs[0].marks["unadapted"][:, 2].any(0)).tolist()
        shown = np.any([marks[:, 1] > 0 for run in runs for marks in run.marks.values()], axis=0)  # true or predicted
        by_class = {label: figures.of(everything[shown[:, label]], slice(label, label + 1)) for label in present}
        overall["pixel_accuracy"] = {arm: fmean(float(share_right(r.marks[arm].sum(0))) for r in runs) for arm in ARMS}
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
        "classes": {subject.names.title(label): own for label, own in by_class.items()},
        "timeline": _timeline(runs),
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


def _timeline(runs: Sequence[Run]) -> list[dict[str, Any]]:
    length = len(runs[0].order)
    spans = np.array_split(np.arange(length), min(MOST_SPANS, max(1, length // SHORTEST_SPAN)))
    return [
        {"first": int(span[0]), "last": int(span[-1])}
        | {arm: fmean(float(score(run.marks[arm][run.order[span]].sum(0))) for run in runs) for arm in ARMS}
        for span in spans
    ]


def _record(run: Run) -> dict[str, Any]:
    served = {route: len(own) for route, own in members(run.routes).items()}
    return {
        "seed": run.seed,
        **{arm: float(score(run.marks[arm].sum(0))) for arm in ARMS},
        "experts": [
            asdict(expert)
            | {"merged": list(expert.merged), "served": sum(served.get(i, 0) for i in (expert.id, *expert.merged))}
            for expert in run.experts
        ],
    }
