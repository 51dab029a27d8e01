"""The wrapper as a benchmark method, and the unadapted model."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn

from ...outputs import SwiTTAOutput
from ...wrapper import SwiTTAWrapper
from .base import Method, unrouted


class Source(Method):
    def __init__(self, model: nn.Module) -> None:
        self.model = model.eval()

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> SwiTTAOutput:
        return unrouted(self.model(pixel_values=pixels).logits)

    def save(self, folder: Path) -> None:
        """It learns nothing."""

    def load(self, folder: Path) -> None:
        """It learns nothing."""


class SwiTTA(Method):
    def __init__(self, wrapper: SwiTTAWrapper) -> None:
        self.wrapper = wrapper

    def __call__(self, pixels: Tensor) -> SwiTTAOutput:
        return self.wrapper(pixel_values=pixels)

    def save(self, folder: Path) -> None:
        self.wrapper.save_pretrained(folder)

    def load(self, folder: Path) -> None:
        self.wrapper = SwiTTAWrapper.from_pretrained(folder, base_model=self.wrapper.model)
