"""What clean images look like to the base model."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import exposure, scenes
from .backbones.base import Backbone
from .experts.head import Head
from .experts.learner import Learner, Tensors
from .experts.standing import ANSWER, SCORE, SEVERAL, commonest, digest
from .exposure import Exposure
from .hooks import Arguments, Taps
from .numerics import finite, full_precision
from .statistics import MAX_RANK, SourceSpace

MOST_BASIS_VALUES = 300_000  # in the router's whitening, which is most of a small bank
# The mean of few scenes is itself uncertain, which no number of later ones cures. So the router's unit is this many
# times longer, and a group must lie further out to be a domain. How far one frame may stray stays as it is.
NARROW = 3
NEARLY_ALL = 0.8
ROUNDING = 1e-3  # the share by which two machines' measurements of the same images may differ
OBJECTS, MOST_SIDE = 3, 0.6  # pasted into a made-up scene; an object's side, as a share of the frame's
LIGHT = 0.6  # a made-up scene's contrast and brightness move by up to this, in the logarithm and in deviations


@dataclass(frozen=True)
class Calibration:
    """A stage whose part is None here does nothing: the model itself, or a bank of format 1, does not hold it."""

    images: int  # 0 if it was read off the model itself
    space: SourceSpace  # of glances, for the router
    centre: Tensor  # the mean descriptor of whole images, for a router that does not glance
    source: Tensors  # for the learner
    credit: str | None = None  # for the images
    pictures: bool = False  # whether clean images can be told from noise
    score: float | None = None  # the mean top score
    answer: int | None = None  # the class that nearly all get, if there is one
    exposure: Exposure | None = None
    head: Tensor | None = None  # the mean reading of the head

    def same_as(self, other: Calibration) -> bool:
        """Whether both measured the same images, but for the rounding of different machines."""
        kinds = [(c.images, c.exposure is None, c.head is None) for c in (self, other)]
        ours, theirs = ((c.centre, c.space.mean, c.space.scale, c.space.radius) for c in (self, other))
        close = (
            a.shape == b.shape and (a - b).norm() <= ROUNDING * a.norm() for a, b in zip(ours, theirs, strict=True)
        )
        return kinds[0] == kinds[1] and all(close)


@torch.no_grad()
def calibrate(backbone: Backbone, learner: Learner, batches: Iterable[Tensor], ends: Tensor | None) -> Calibration:
    """Measure clean batches. `ends`, (2, channels), is black and white as pixel values, if they are known."""
    rows: dict[str, list[Tensor]] = defaultdict(list)
    generator = torch.Generator().manual_seed(0)
    for pixels in batches:
        useful = ~scenes.blank(pixels)
        for name, values in _survey(backbone, learner, pixels, generator).items():
            rows[name].append(finite(values.cpu())[useful])
    images = sum(map(len, rows["descriptor"]))
    if images < backbone.fewest_images:
        raise ValueError(
            f"Calibration needs at least {backbone.fewest_images} clean images that are not blank, "
            f"got {images}. {backbone.advised_images} or more are advised."
        )
    seen = {name: torch.cat(values) for name, values in rows.items()}
    with full_precision(seen["descriptor"]):
        rank = min(MAX_RANK, MOST_BASIS_VALUES // backbone.glance_width)
        space = SourceSpace.fit(seen["glance"], rank)
        if scenes.count(seen["outline"]) < min(images / 2, backbone.advised_images):
            wider = SourceSpace.fit(seen["other_scene"], rank)
            space = replace(wider, mean=space.mean, scale=wider.scale / NARROW, radius=wider.radius / NARROW**2)
        answer, share = commonest(seen["digest"][:, ANSWER])
        calibration = Calibration(
            images,
            space,
            seen["descriptor"].double().mean(0).float(),
            learner.fit(seen),
            pictures=bool(seen["structure"].median() >= scenes.PICTURE),
            score=float(seen["digest"][:, SCORE].mean()),
            answer=answer if share >= NEARLY_ALL and answer != SEVERAL else None,
            exposure=Exposure.fit(seen["sample"], ends),
            head=seen["head"].mean(0) if backbone.heads else None,
        )
    if images < backbone.advised_images:
        warnings.warn(
            f"Calibrating on only {images} images: other clean scenes may be taken for new domains. "
            f"{backbone.advised_images} or more are advised.",
            stacklevel=5,
        )
    return calibration


def _survey(backbone: Backbone, learner: Learner, pixels: Tensor, generator: torch.Generator) -> Tensors:
    """Measurements with one row an image."""
    taps, descriptors = Taps(), list[Tensor]()

    def describe(arguments: Arguments) -> None:
        with full_precision(pixels):
            descriptors.append(backbone.describe(arguments[0]))

    def glance(pixels: Tensor) -> Tensor:
        hidden = backbone.glance(pixels)
        with full_precision(pixels):
            return backbone.describe_glance(pixels, hidden)

    taps.before[backbone.router_module].append(describe)
    measure, read = learner.survey(taps), Head(backbone.heads).attach(taps, None)
    with taps:
        logits = backbone.logits(pixels)
    whole = backbone.routed(descriptors)
    glances = {"glance": glance(pixels) if backbone.glances else whole}
    glances["other_scene"] = glance(other_scenes(pixels, generator))
    with full_precision(pixels):
        outlines, structure = scenes.survey(pixels)
        return {
            "descriptor": whole,
            **glances,
            "outline": outlines,
            "structure": structure[:, None],
            "sample": exposure.sample(pixels),
            "digest": digest(logits),
            **({"head": read(len(pixels))} if backbone.heads else {}),
            **measure(pixels, logits),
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
