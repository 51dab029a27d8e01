"""TENT (Wang et al., ICLR 2021)."""

from __future__ import annotations

from torch import Tensor, nn

from ...objective import entropy
from .base import GradientMethod, logits_of, norm_parameters


class Tent(GradientMethod):
    """One step a batch on the mean entropy, over the scales and shifts of all norms."""

    def __init__(self, model: nn.Module, learning_rate: float = 1e-3, adam: bool = False) -> None:
        super().__init__(model, norm_parameters(model), learning_rate, adam)

    def __call__(self, pixels: Tensor) -> Tensor:
        logits = logits_of(self.model, pixels)
        self.step(self.gradients(entropy(logits).mean()))
        return logits.detach()
