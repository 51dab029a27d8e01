"""Prompts: learnt tokens that join an image's own at the router's block."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..hooks import Arguments, Taps
from ..models.edits import Edit
from .learner import Tensors


class Prompts:
    """An expert's (count, C) prompts, as offsets from the source's mean token in units of its deviation."""

    def __init__(self, blocks: Sequence[nn.Module], count: int, width: int) -> None:
        self.blocks, self.count, self.width = blocks, count, width

    def initial(self) -> Tensor:
        # Equal prompts would get equal gradients for ever. The seed is private, so the caller's is untouched.
        return 0.1 * torch.randn(self.count, self.width, generator=torch.Generator().manual_seed(0))

    def terms(self, source: Tensors, deltas: Tensor) -> Tensors:
        return {
            "prompts": source["token_mean"].to(deltas.device) + source["token_deviation"].to(deltas.device) * deltas
        }

    def apply(self, taps: Taps, terms: Tensors) -> None:
        """Append one row of prompts an image, and hide them from any image that is `unadapted`."""

        def append(arguments: Arguments) -> Arguments:
            return (torch.cat([arguments[0], terms["prompts"].to(arguments[0].dtype)], dim=1), *arguments[1:])

        def hide(arguments: Arguments) -> Arguments:
            hidden = arguments[0]
            prompt = torch.arange(hidden.shape[1], device=hidden.device) >= hidden.shape[1] - self.count
            mask = (terms["unadapted"][:, None, None, None] & prompt).to(hidden.dtype) * torch.finfo(hidden.dtype).min
            return (hidden, mask, *arguments[2:])

        taps.before[self.blocks[0]].append(append)
        for block in self.blocks if "unadapted" in terms else ():
            taps.before[block].append(hide)

    def fold(self, source: Tensors, deltas: Tensor) -> list[Edit]:
        raise ValueError(
            f"This expert has {self.count} prompts. They are extra tokens that enter partway through the network, "
            "and a plain transformers model has no place for them. Learn the bank with prompts=0 to export it."
        )
