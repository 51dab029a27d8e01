"""SAR (Niu et al., ICLR 2023)."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from hf_swiftta.corrections.objective import entropy

from .base import GradientMethod, logits_of, norm_parameters, use_batch_statistics


class SAR(GradientMethod):
    """Sharpness-aware steps on the entropy of reliable images, and a reset when that entropy all but vanishes.

    The norms of the top quarter of the network stay as they are.
    """

    def __init__(
        self,
        model: nn.Module,
        learning_rate: float = 1e-3,
        margin: float = 0.4,
        radius: float = 0.05,
        reset_below: float = 0.2,
        adam: bool = False,
        nesterov: bool = False,
    ) -> None:
        self.batch_bound = use_batch_statistics(model)
        super().__init__(model, norm_parameters(model, 0.75), learning_rate, adam, nesterov)
        self.margin, self.radius, self.reset_below = margin, radius, reset_below
        self.source = [parameter.detach().clone() for parameter in self.parameters]
        self.average: float | None = None

    def __call__(self, pixels: Tensor) -> Tensor:
        logits = logits_of(self.model, pixels)
        first, limit = entropy(logits), self.margin * math.log(logits.shape[1])
        reliable = first < limit
        if not reliable.any():
            return logits.detach()
        gradients = self.gradients(first[reliable].mean())
        length = torch.nn.utils.get_total_norm(gradients) + 1e-12
        start = [parameter.detach().clone() for parameter in self.parameters]
        self._set([value + self.radius * slope / length for value, slope in zip(start, gradients, strict=True)])
        if self.batch_bound:
            second = entropy(logits_of(self.model, pixels))[reliable]
        else:  # the other images could change nothing
            second = entropy(logits_of(self.model, pixels[reliable]))
        second = second[second < limit]
        gradients = self.gradients(second.mean()) if len(second) else []
        self._set(start)
        if gradients:
            self.step(gradients)
            self._watch(second.mean().item())
        return logits.detach()

    def _watch(self, loss: float) -> None:
        self.average = loss if self.average is None else 0.9 * self.average + 0.1 * loss
        if self.average < self.reset_below:
            self._set(self.source)
            self.optimizer.state.clear()
            self.average = None

    @torch.no_grad()
    def _set(self, values: list[Tensor]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.copy_(value)
