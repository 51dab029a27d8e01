"""ROID (Marsden et al., WACV 2024)."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_swiftta.corrections.objective import entropy

from .base import GradientMethod, logits_of, norm_parameters, use_batch_statistics


class ROID(GradientMethod):
    """Self-training on images that are both certain and unlike recent ones, with weights drawn back to the source.

    The loss is the soft likelihood ratio, plus consistency with an augmented view. The output is
    corrected by the batch's class prior.
    """

    def __init__(
        self,
        model: nn.Module,
        seed: int,
        learning_rate: float = 2.5e-4,
        source_momentum: float = 0.99,
        temperature: float = 1 / 3,
        consistency: float = 1.0,
        adam: bool = False,
        nesterov: bool = False,
    ) -> None:
        use_batch_statistics(model)
        super().__init__(model, norm_parameters(model), learning_rate, adam, nesterov)
        self.source_momentum, self.temperature, self.consistency = source_momentum, temperature, consistency
        self.source = [parameter.detach().clone() for parameter in self.parameters]
        self.tendency: Tensor | None = None  # the moving average of predictions
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, pixels: Tensor) -> Tensor:
        logits = logits_of(self.model, pixels)
        weights = self._weights(logits.detach())
        kept = weights > 0
        probabilities = logits[kept].softmax(1).clamp(max=0.99)
        losses = -(probabilities * (probabilities / (1 - probabilities) + 1e-5).log()).sum(1)
        if self.consistency and kept.any():
            plain, view = logits[kept], logits_of(self.model, augment(pixels[kept], self.generator))
            both_ways = plain.softmax(1) * view.log_softmax(1) + view.softmax(1) * plain.log_softmax(1)
            losses = losses - self.consistency * both_ways.sum(1) / 2
        self.step(self.gradients((weights[kept] * losses).sum() / len(pixels)))
        with torch.no_grad():
            for parameter, source in zip(self.parameters, self.source, strict=True):
                parameter.lerp_(source, 1 - self.source_momentum)
        return with_prior(logits.detach())

    def _weights(self, logits: Tensor) -> Tensor:
        probabilities = logits.softmax(1)
        tendency = torch.full_like(probabilities[0], 1 / logits.shape[1]) if self.tendency is None else self.tendency
        diversity = _unit_range(1 - functional.cosine_similarity(tendency[None], probabilities))
        self.tendency = tendency.lerp(probabilities.mean(0), 0.1)
        return (diversity * _unit_range(-entropy(logits)) / self.temperature).exp() * (diversity >= diversity.mean())


def _unit_range(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp_min(1e-12)


def with_prior(logits: Tensor) -> Tensor:
    """The smoothed prior scales the logits, not the probabilities: that is the far stronger of the two readings."""
    prior = logits.softmax(1).mean(0)
    smoothing = 1 / min(logits.shape) / prior.max()
    return logits * (prior + smoothing) / (1 + smoothing * logits.shape[1])


def augment(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """One draw for the batch: brightness, contrast and saturation; then a turn, zoom, shift and flip."""
    light, contrast, colour, turn, zoom, across, down, flip = (2 * torch.rand(8, generator=generator) - 1).tolist()
    pixels = pixels.lerp(pixels.mean(1, keepdim=True), 0.5 * colour)
    pixels = pixels.lerp(pixels.mean((1, 2, 3), keepdim=True), 0.3 * contrast)
    pixels = pixels.lerp(pixels.amin(), 0.4 * light).clamp(pixels.amin(), pixels.amax())
    cos, sin = ((1 + 0.1 * zoom) * part(math.radians(15 * turn)) for part in (math.cos, math.sin))
    mirror = math.copysign(1, flip)
    matrix = pixels.new_tensor([[mirror * cos, -sin, across / 8], [mirror * sin, cos, down / 8]])
    with torch.autocast(pixels.device.type, enabled=False):
        grid = functional.affine_grid(matrix.expand(len(pixels), 2, 3), list(pixels.shape), align_corners=False)
        return functional.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
