"""The ACDC recipe's figures and tables."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hf_swiftta.hub.card import table

from ..costs import stream_costs
from ..datasets.acdc import CLASSES, CONDITIONS, Frame, Route
from ..scoring.metrics import mean_of, over_seeds, purity
from ..scoring.miou import mean_iou
from ..scoring.segmentation import Tally
from .costs import COST_COLUMNS, cost_cells

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    method: str
    seed: int
    route: Route
    tally: Tally


def record(outcome: Outcome, frames: Sequence[Frame]) -> Record:
    """One run's entry in `results.json`. mIoU is taken for each condition, then averaged over the conditions."""
    tensors, route = outcome.tally.tensors, outcome.route

    def by_condition(cells: Any) -> dict[str, Any]:
        scores = {name: mean_iou(cells[:, index])["miou"] for index, name in enumerate(CONDITIONS)}
        return {"miou": mean_of(scores.values()), "conditions": scores}

    experts = tensors["experts"].tolist()
    return {
        "method": outcome.method,
        "setting": route.setting,
        "seed": outcome.seed,
        **by_condition(tensors["cells"]),
        "rounds": [by_condition(cells[None]) for cells in tensors["cells"]],
        "last_round_class_iou": dict(zip(CLASSES, mean_iou(tensors["cells"][-1])["class_iou"], strict=True)),
        "experts_used": len(set(experts) - {0}),
        "purity": purity(experts, [frames[index].condition for index in route.frames]),
        "seconds_per_frame": float(tensors["seconds"]) / len(experts),
        **stream_costs(*tensors.get("calls", (None, None))),
    }


def tables(records: Sequence[Record]) -> str:
    methods, settings = (list(dict.fromkeys(record[key] for record in records)) for key in ("method", "setting"))
    runs = {(m, s): [r for r in records if (r["method"], r["setting"]) == (m, s)] for m in methods for s in settings}
    parts = []
    if settings != ["continual"]:
        rows = [
            [
                m,
                *(over_seeds(r["miou"] for r in runs[m, s]) for s in settings),
                over_seeds([mean_of(r["miou"] for s in settings for r in runs[m, s])]),
            ]
            for m in methods
        ]
        parts += ["## mIoU by domain setting, over all rounds", table(["Method", *settings, "Mean"], rows)]
    for setting in settings:
        rows = []
        for method in methods:
            rounds = list(zip(*(run["rounds"] for run in runs[method, setting]), strict=True))
            constant = method == "source" and setting == "continual"
            for number, seeds in enumerate(rounds[:1] if constant else rounds, start=1):
                scores = [over_seeds(seed["conditions"][name] for seed in seeds) for name in CONDITIONS]
                rows.append(
                    [method, "any" if constant else str(number), *scores, over_seeds(seed["miou"] for seed in seeds)]
                )
        parts += [f"## mIoU by condition and round: {setting}", table(["Method", "Round", *CONDITIONS, "Mean"], rows)]

    first = {method: runs[method, settings[0]] for method in methods}
    rows = [
        [name, *(over_seeds(r["last_round_class_iou"][name] for r in own) for own in first.values())]
        for name in CLASSES
    ]
    parts += [f"## IoU by class: {settings[0]}, last round, all conditions", table(["Class", *methods], rows)]
    rows = [
        [
            method,
            over_seeds(run["experts_used"] for run in own),
            *(f"{statistics.fmean(run[key] for run in own):.2f}" for key in ("purity", "seconds_per_frame")),
            *cost_cells(own),
        ]
        for method, own in first.items()
    ]
    parts += [
        f"## Routing and cost: {settings[0]}",
        table(["Method", "Experts used", "Purity", "Seconds a frame", *COST_COLUMNS], rows),
    ]
    return "\n\n".join(parts)
