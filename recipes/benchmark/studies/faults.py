"""What a broken camera sends, and ways to break an expert."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageDraw

from hf_swiftta.experts.learner import Expert

from ..datasets.photo_stream import pure_noise


def _clock(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    frame = picture.copy()
    ImageDraw.Draw(frame).text((4, 4), "12:{:02d}:{:02d}".format(*rng.integers(60, size=2)), "white", font_size=14)
    return frame


def _bars(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    bars = Image.fromarray(np.array([list(itertools.product((235, 16), repeat=3))], dtype=np.uint8))
    return Image.blend(bars.resize(picture.size, Image.Resampling.NEAREST), pure_noise(picture.size, rng), 0.03)


def _half_decoded(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    frame = picture.copy()
    frame.paste("grey", (0, int(rng.uniform(0.2, 0.7) * frame.height), *frame.size))
    return frame


#: Each makes one frame, given the last good picture.
BROKEN_FEEDS: dict[str, Callable[[Image.Image, np.random.Generator], Image.Image]] = {
    "a frozen picture with a clock": _clock,
    "colour bars": _bars,
    "half-decoded frames": _half_decoded,
    "pure noise": lambda picture, rng: pure_noise(picture.size, rng),
}


def _overwritten(expert: Expert, change: Callable[[torch.Tensor], torch.Tensor]) -> Expert:
    """A CNN's statistics, or a transformer's deltas together with the copy that the guard would go back to."""
    if "total" in expert.tensors:
        return replace(expert, tensors={**expert.tensors, "total": 100 * change(expert.tensors["total"])})
    deltas = change(expert.tensors["layer_norms"])
    resume = {**expert.resume, "layer_norms.best": deltas.to(expert.resume["layer_norms.best"])}
    return replace(expert, tensors={**expert.tensors, "layer_norms": deltas}, resume=resume)


def _ruined(expert: Expert, generator: torch.Generator) -> Expert:
    return _overwritten(expert, lambda tensor: torch.randn(tensor.shape, generator=generator))


def _collapsed(expert: Expert, generator: torch.Generator) -> Expert:
    """A large constant at the head, which leaves the logits as related to the picture as they were."""
    if expert.offset is None:
        raise ValueError("This study needs an expert that re-centres. Use a newly calibrated classifier.")
    push = 10 * torch.randn(expert.offset.mean.shape, generator=generator)
    return replace(expert, offset=replace(expert.offset, mean=push))


DAMAGES = {"a ruined expert": _ruined, "a collapsed expert": _collapsed}
