"""Measuring what clean images look like to the base model."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from . import exposure
from .engine import Engine
from .experts import image_filter
from .experts.learner import Tensors
from .experts.standing import ANSWER, SCORE, SEVERAL, commonest
from .exposure import Exposure
from .hooks import Taps
from .numerics import finite, full_precision
from .routing import scenes
from .source import Calibration
from .statistics import MAX_RANK, SourceSpace
from .tasks.base import Batch

MOST_BASIS_VALUES = 300_000  # in the router's whitening, which is most of a small bank
# The mean of few scenes is itself uncertain, which no number of later ones cures. So the router's unit is this many
# times longer, and a group must lie further out to be a domain. How far one frame may stray stays as it is.
NARROW = 3
NEARLY_ALL = 0.8
OBJECTS, MOST_SIDE = 3, 0.6  # pasted into a made-up scene; an object's side, as a share of the frame's
LIGHT = 0.6  # a made-up scene's contrast and brightness move by up to this, in the logarithm and in deviations


@torch.no_grad()
def calibrate(engine: Engine, batches: Iterable[Batch], ends: Tensor | None) -> Calibration:
    """Measure clean batches. `ends`, (2, channels), is black and white as pixel values, if they are known."""
    rows: dict[str, list[Tensor]] = defaultdict(list)
    task, generator = engine.task, torch.Generator().manual_seed(0)
    for inputs in (unpadded for batch in batches for unpadded in task.alone(batch)):
        useful = ~scenes.blank(inputs["pixel_values"]).cpu()
        for name, values in _survey(engine, inputs, generator).items():
            rows[name].append((finite(values.cpu()) if values.numel() else values.cpu())[useful])
    images = sum(map(len, rows["descriptor"]))
    if images < task.fewest_images:
        raise ValueError(
            f"Calibration needs at least {task.fewest_images} clean images that are not blank, "
            f"got {images}. {task.advised_images} or more are advised."
        )
    seen = {name: torch.cat(values) for name, values in rows.items()}
    with full_precision(seen["descriptor"]):
        rank = min(MAX_RANK, MOST_BASIS_VALUES // engine.glance.width)
        space = SourceSpace.fit(seen["glance"], rank)
        if few_scenes := scenes.count(seen["outline"]) < min(images / 2, task.advised_images):
            wider = SourceSpace.fit(seen["other_scene"], rank)
            space = replace(wider, mean=space.mean, scale=wider.scale / NARROW, radius=wider.radius / NARROW**2)
        answer, share = commonest(seen["digest"][:, ANSWER])
        calibration = Calibration(
            images,
            space,
            seen["descriptor"].double().mean(0).float(),
            engine.learner.fit(seen),
            few_scenes=few_scenes,
            pictures=bool(seen["structure"].median() >= scenes.PICTURE),
            score=float(seen["digest"][:, SCORE].mean()),
            answer=answer if share >= NEARLY_ALL and answer != SEVERAL else None,
            exposure=Exposure.fit(seen["sample"], ends, task.bears_fog),
            head=seen["head"].mean(0) if "head" in seen else None,
            spectrum=seen["spectrum"].mean(0) if "spectrum" in seen else None,
        )
    if images < task.advised_images:
        warnings.warn(
            f"Calibrating on only {images} images: other clean scenes may be taken for new domains. "
            f"{task.advised_images} or more are advised.",
            stacklevel=6,
        )
    return calibration


def _survey(engine: Engine, inputs: Batch, generator: torch.Generator) -> Tensors:
    """Measurements with one row an image."""
    taps, pixels, descriptors = Taps(), inputs["pixel_values"], list[Tensor]()
    if point := engine.whole.point:
        point.tap(taps, lambda hidden: descriptors.append(engine.whole.describe(pixels, hidden)))
    measure = engine.learner.survey(taps, len(pixels))
    no_bias = torch.zeros(len(pixels), engine.head.shape[1], device=pixels.device)
    read = engine.head.attach(taps, no_bias) if engine.network.head.has_slopes else None
    with taps:
        logits = engine.task.run(inputs)["logits"]
    whole = descriptors[0] if descriptors else engine.whole(inputs)
    glances = {"glance": whole if engine.glance is engine.whole else engine.glance(inputs)}
    glances["other_scene"] = engine.glance({**inputs, "pixel_values": other_scenes(pixels, generator)})
    with full_precision(pixels):
        outlines, structure = scenes.survey(pixels)
        return {
            "descriptor": whole,
            **glances,
            "outline": outlines,
            "structure": structure[:, None],
            "sample": exposure.sample(pixels),
            "digest": engine.task.digest(logits),
            **({"head": read(logits)} if read else {}),
            **({"spectrum": image_filter.measured(pixels)} if engine.network.findings.form.boxes else {}),
            **measure(logits),
        }


def other_scenes(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """The frames as they might be later: with things in front of them, and in a slightly different light.

    A calibration on one camera has seen little of what content does, and would take a passing car for a domain.
    """

    def between(low: float, high: float) -> float:
        return low + (high - low) * float(torch.rand((), generator=generator))

    scenes = pixels.float().clone()
    for scene in scenes:
        (channels, height, width), low, high = scene.shape, float(scene.min()), float(scene.max())
        middle, reach = float(scene.mean()), high - low
        for _ in range(OBJECTS):
            tall, wide = (int(side * between(0, MOST_SIDE)) for side in (height, width))
            top, left = int(between(0, height - tall)), int(between(0, width - wide))
            place = scene[:, top : top + tall, left : left + wide]
            tint = torch.tensor([between(-0.2, 0.2) for _ in range(channels)]) + between(-0.5, 0.5)
            place.copy_(scene.flip(1, 2)[:, :tall, :wide] + reach * tint[:, None, None].to(scene.device))
        gain = float(torch.tensor(between(-LIGHT, LIGHT)).exp())
        scene.sub_(middle).mul_(gain).add_(middle + between(-LIGHT, LIGHT) * reach / 2)
    return scenes.to(pixels.dtype)
