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

    def attach(self, taps: Taps, source: Tensors, deltas: Tensor, adapted: list[bool]) -> None:
        """Append one row of prompts an image, (images, count, C), and hide them from images with no expert."""
        mean, deviation = source["token_mean"].to(deltas.device), source["token_deviation"].to(deltas.device)
        prompts = mean + deviation * deltas

        def append(arguments: Arguments) -> Arguments:
            return (torch.cat([arguments[0], prompts.to(arguments[0].dtype)], dim=1), *arguments[1:])

        def hide(arguments: Arguments) -> Arguments:
            hidden = arguments[0]
            mask = hidden.new_zeros(len(hidden), 1, 1, hidden.shape[1])
            mask[~torch.tensor(adapted), ..., -self.count :] = torch.finfo(hidden.dtype).min
            return (hidden, mask, *arguments[2:])

        taps.before[self.blocks[0]].append(append)
        if not all(adapted):
            for block in self.blocks:
                taps.before[block].append(hide)

    def fold(self, source: Tensors, deltas: Tensor) -> list[Edit]:
        raise ValueError(
            f"This expert has {self.count} prompts. They are extra tokens that enter partway through the network, "
            "and a plain transformers model has no place for them. Learn the bank with prompts=0 to export it."
        )
