"""The pixel stage: what a batch's frames show, and their exposure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .devices import fetched
from .exposure import Exposure
from .numerics import absurd, full_precision
from .padding import pasted, windows
from .routing import scenes
from .tasks.base import Batch


class Look(NamedTuple):
    """What a look at some frames shows, with one row each, on their device."""

    outlines: Tensor  # all zeros for an empty frame
    empty: Tensor  # blank, pure noise, or of absurd values
    strength: Tensor  # of the exposure that they need
    lifted: Tensor  # whether that is most of it

    @classmethod
    def at(cls, pixels: Tensor, exposure: Exposure | None, pictures: bool) -> Look:
        """`pictures` says whether clean images can be told from noise."""
        with full_precision(pixels):
            outlines, structure = scenes.survey(pixels)
            empty = scenes.blank(pixels) | absurd(pixels)
            empty = empty | (structure < scenes.STATIC) if pictures else empty
            strength = torch.zeros_like(structure) if exposure is None else exposure.strength(pixels)
            outlines = outlines.masked_fill(empty[:, None], 0)
            return cls(outlines, empty, strength.masked_fill(empty, 0), (strength > 0.5) & ~empty)

    def exposed(self, pixels: Tensor, exposure: Exposure | None, on_host: Tensor | None = None) -> Tensor:
        with full_precision(pixels):
            return pixels if exposure is None else exposure(pixels, self.strength, on_host)


@dataclass(frozen=True)
class Frames:
    """A batch, as the pixel stage leaves it for the router on the host."""

    inputs: Batch
    outlines: Tensor
    empty: list[bool]
    cut_short: list[bool]
    lifted: list[bool]

    @classmethod
    def of(cls, inputs: Batch, exposure: Exposure | None, pictures: bool) -> Frames:
        pixels, parts, seen = inputs["pixel_values"], [], []
        exposure = exposure and exposure.to(pixels.device)
        for window in windows(inputs):
            look = Look.at(own := pixels[window], exposure, pictures)
            seen.append(fetched(look.outlines, look.empty, scenes.cut_short(own), look.lifted, look.strength))
            parts.append((window, look.exposed(own, exposure, seen[-1][-1])))
        outlines, *flags, _ = map(torch.cat, zip(*seen, strict=True))
        return cls({**inputs, "pixel_values": pasted(pixels, parts)}, outlines, *(f.bool().tolist() for f in flags))

    @property
    def pixels(self) -> Tensor:
        return self.inputs["pixel_values"]

    @property
    def padded(self) -> bool:
        return "pixel_mask" in self.inputs
