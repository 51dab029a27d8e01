"""The ACDC recipe's pictures. Each takes the outcomes of one route, the unadapted model's first."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from PIL import Image

from hf_swiftta.media.images import load_image
from hf_swiftta.palette import CITYSCAPES, overlay

from ..datasets.acdc import CLASSES, CONDITIONS, Frame
from ..scoring.metrics import class_iou
from ..scoring.segmentation import showcase
from .segmentation import Outcome

_CONDITION_COLOURS = ("#8c8c8c", "#332288", "#0099bb", "#dd8833")


def timeline(path: Path, outcomes: Sequence[Outcome], frames: Sequence[Frame]) -> None:
    """mIoU over time, and below it the expert that took each frame."""
    route = outcomes[0].route
    length = len(route.frames)
    routed = [outcome for outcome in outcomes if outcome.tally.tensors["experts"].any()]
    figure = Figure(figsize=(11, 3.5 + 2.2 * len(routed)), layout="constrained")
    top, *below = figure.subplots(1 + len(routed), sharex=True, squeeze=False, height_ratios=[3, *[2] * len(routed)])[
        :, 0
    ]
    for outcome in outcomes:
        scores = class_iou(outcome.tally.tensors["spans"]).nanmean(1)
        style = {"color": "black", "linestyle": "--"} if outcome.method == "source" else {}
        top.plot((np.arange(len(scores)) + 0.5) * length / len(scores), scores, label=outcome.method, **style)
    top.set(title=f"Domain setting: {route.setting}", ylabel=f"mIoU of {length / len(scores):.0f} frames at a time")
    top.legend(loc="upper left", bbox_to_anchor=(1, 1))

    conditions = np.array([frames[index].condition for index in route.frames])
    for axes, outcome in zip(below, routed, strict=True):
        experts = outcome.tally.tensors["experts"].numpy()
        for index, (name, colour) in enumerate(zip(CONDITIONS, _CONDITION_COLOURS, strict=True)):
            positions = np.flatnonzero(conditions == index)
            axes.scatter(positions, experts[positions], marker="|", color=colour, label=name)
        axes.set(ylabel=f"{outcome.method}: expert\n(0 is unadapted)")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(title="true condition", loc="upper left", bbox_to_anchor=(1, 1))
    for axes in (top, *below):
        for boundary in range(1, route.rounds):
            axes.axvline(boundary * length / route.rounds, color="0.85", zorder=0)
    [top, *below][-1].set(xlabel="frame", xlim=(0, length))
    figure.savefig(path, dpi=110)


def overlays(path: Path, outcomes: Sequence[Outcome], frames: Sequence[Frame]) -> None:
    """One frame a condition, at its last visit: the frame, each method's mask, and the truth."""
    shown = [i for i in showcase(frames) if all(f"mask.{i}" in outcome.tally.tensors for outcome in outcomes)]
    if not shown:
        return
    images = [load_image(frames[index].image) for index in shown]
    titles = ["frame", "unadapted", *(outcome.method for outcome in outcomes[1:]), "truth"]
    height = 3.4 * images[0].height / images[0].width
    figure = Figure(figsize=(3.5 * len(titles), (height + 0.1) * len(shown) + 0.9), layout="constrained")
    grid = figure.subplots(len(shown), len(titles), squeeze=False)
    for row, index, image in zip(grid, shown, images, strict=True):
        with Image.open(frames[index].label) as label:
            masks = [*(outcome.tally.tensors[f"mask.{index}"].numpy() for outcome in outcomes), np.array(label)]
        for axes, picture in zip(row, [image, *(overlay(image, mask, CLASSES) for mask in masks)], strict=True):
            axes.imshow(picture)
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(CONDITIONS[frames[index].condition])
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title)
    legend = [Patch(color=f"#{bytes(colour).hex()}", label=name) for name, colour in CITYSCAPES.items()]
    figure.legend(
        handles=[*legend, Patch(color="black", label="ignored")], loc="outside lower center", ncols=10, fontsize=8
    )
    figure.savefig(path, dpi=110)
