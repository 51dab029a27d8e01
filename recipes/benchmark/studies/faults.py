"""What a broken camera sends, and ways to break an expert."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageDraw

from hf_swiftta.method.expert import Expert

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


def _overwritten(correction: str, name: str, size: float, expert: Expert, generator: torch.Generator) -> Expert:
    """With random values in one tensor of one correction's state."""
    if correction not in expert.state:
        raise ValueError(f"This study needs an expert with the correction {correction}. Use a classifier's defaults.")
    state = expert.state[correction]
    values = size * torch.randn(state[name].shape, generator=generator)
    return replace(expert, state={**expert.state, correction: {**state, name: values}})


DAMAGES = {
    "a ruined expert": partial(_overwritten, "norm_statistics", "offset", 100),
    # A large constant at the head leaves the logits as related to the picture as they were.
    "a collapsed expert": partial(_overwritten, "recentring", "bias", 10),
}
