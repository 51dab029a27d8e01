"""Prompts: learnt tokens that join an image's own at the router's block."""

from __future__ import annotations

import torch
from torch import Tensor

from ..hooks import Arguments, Taps
from ..models.edits import Edit
from ..models.points import Point
from ..models.targets import Targets
from ..tasks.base import Batch, Task
from .base import Reader, Shapes, Tensors
from .optimizer import Trained


class Prompts(Trained):
    """An expert's (count, C) prompts, as offsets from the source's mean token in units of its deviation."""

    name = "prompts"

    @classmethod
    def fits(cls, task: Task, targets: Targets) -> bool:
        return bool(task.network.prompted_blocks and targets.norms and targets.route)

    @property
    def enabled(self) -> bool:
        return self.settings.prompts > 0

    @property
    def point(self) -> Point:
        return self.network.route_point(self.network.norms[str(self.targets.route)])

    def observe_clean(self, taps: Taps, inputs: Batch) -> Reader:
        point, images, seen = self.point, len(inputs["pixel_values"]), list[Tensor]()
        point.tap(taps, lambda hidden: seen.append(self.network.patches(point.tokens(hidden, images)).float()))
        return lambda _: {"mean": seen[0].mean(1), "variance": seen[0].var(1, correction=0)}

    def calibrate(self, measured: Tensors, black_and_white: Tensor) -> Tensors:
        return {"mean": measured["mean"].mean(0), "deviation": measured["variance"].mean(0).sqrt()}

    def source_shapes(self) -> Shapes:
        return dict.fromkeys(("mean", "deviation"), (self.point.channels,))

    def initial(self) -> Tensor:
        # Equal prompts would get equal gradients for ever. The seed is private, so the caller's is untouched.
        return 0.1 * torch.randn(self.settings.prompts, self.point.channels, generator=torch.Generator().manual_seed(0))

    def apply(self, taps: Taps, source: Tensors, rows: Tensors, inputs: Batch) -> Batch:
        """Append each image's prompts, and hide them from an image that no expert serves."""
        prompts, blocks = source["mean"] + source["deviation"] * rows["values"], self.network.prompted_blocks

        def append(arguments: Arguments) -> Arguments:
            return (torch.cat([arguments[0], prompts.to(arguments[0].dtype)], dim=1), *arguments[1:])

        def hide(arguments: Arguments) -> Arguments:
            hidden = arguments[0]
            prompt = torch.arange(hidden.shape[1], device=hidden.device) >= hidden.shape[1] - self.settings.prompts
            mask = (~rows["adapted"][:, None, None, None] & prompt).to(hidden.dtype) * torch.finfo(hidden.dtype).min
            return (hidden, mask, *arguments[2:])

        taps.before[blocks[0]].append(append)
        for block in blocks:
            taps.before[block].append(hide)
        return inputs

    def fold(self, source: Tensors, state: Tensors) -> list[Edit]:
        raise ValueError(
            f"This expert has {self.settings.prompts} prompts. They are extra tokens that enter partway through the "
            "network, and a plain transformers model has no place for them. Learn the bank with prompts=0 to export it."
        )
