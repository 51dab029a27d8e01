"""TENT (Wang et al., ICLR 2021)."""

from __future__ import annotations

from torch import Tensor, nn

from hf_swiftta.corrections.objective import entropy

from .base import GradientMethod, logits_of, norm_parameters, use_batch_statistics


class Tent(GradientMethod):
    """One step a batch on the mean entropy, over the scales and shifts of all norms."""

    def __init__(
        self,
        model: nn.Module,
        learning_rate: float = 1e-3,
        adam: bool = False,
        nesterov: bool = False,
        batch_statistics: bool = True,
    ) -> None:
        if batch_statistics:
            use_batch_statistics(model)
        super().__init__(model, norm_parameters(model), learning_rate, adam, nesterov)

    def __call__(self, pixels: Tensor) -> Tensor:
        logits = logits_of(self.model, pixels)
        self.step(self.gradients(entropy(logits).mean()))
        return logits.detach()
