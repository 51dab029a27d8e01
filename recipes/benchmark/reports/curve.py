"""Accuracy against cost, over several runs' `results.json`."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .classification_plots import plain

#: By model and measure, then by method: each run's cost and score.
Panels = Mapping[tuple[str, str], Mapping[str, list[tuple[float, float]]]]


def read(outputs: Sequence[Path]) -> Panels:
    """Each is a recipe's output folder, or the JSON file."""
    panels: dict[tuple[str, str], dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for output in outputs:
        results = json.loads((output / "results.json" if output.is_dir() else output).read_bytes())
        for run in results.get("runs") or [{}]:
            if run.get("cost") is None or not {"error", "miou"} & run.keys():
                raise ValueError(f"{output} holds no timed run of a recipe that this reads. See --help.")
            flags, method = results["settings"], run["method"]
            changed = [(key.rpartition("."), value) for key, value in flags["set"] if not isinstance(value, list)]
            fields = [f"{field}={value}" for (owner, _, field), value in changed if owner == method.split()[0]]
            measure, score = ("mIoU", run["miou"]) if "miou" in run else ("error (%)", run["error"])
            panels[Path(flags["model"]).name, measure][" ".join([method, *fields])].append((run["cost"], score))
    return panels


def draw(panels: Panels) -> Figure:
    figure = Figure(figsize=(6 * len(panels), 4.2), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, ((model, measure), methods) in zip(row, panels.items(), strict=True):
        points = sorted((*map(statistics.fmean, zip(*runs, strict=True)), name) for name, runs in methods.items())
        ours = [point for point in points if str(point[2]).split()[0] == "swiftta"]
        axes.plot([point[0] for point in ours], [point[1] for point in ours], c="0.7", zorder=0)
        for point in points:
            axes.scatter(*point[:2], marker="o" if point in ours else "x", label=plain(str(point[2])))
        axes.set(title=plain(model), xlabel="cost in plain forward passes", ylabel=measure)
        axes.legend(frameon=False, fontsize=9)
    return figure
