"""Classifiers with BatchNorm2d: transformers' ResNet, timm's CNNs, or any module that returns logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..config import PAPER, Settings
from ..experts.batch_norm import BatchNormLearner, standardised_moments
from ..experts.learner import Learner
from ..objective import mean_and_deviation
from .base import CLASSIFICATION, Backbone

_COMMON = {"separation": 0.15, "equaliser": False, "entropy_weight": 0.0, "class_term": False}
#: TRIBE's rate and common share, up to a number of classes: CIFAR-10, CIFAR-100, ImageNet.
_PUBLISHED = ((10, 0.01, 0.0), (100, 0.05, 0.1), (float("inf"), 0.5, 0.5))
_GRADIENT_ONLY = ("equaliser", "prompts", "entropy_weight", "class_term", "checkpointing")


class CNN(Backbone):
    """Routes a tenth of the way in, and adapts the BatchNorms from there. Earlier ones do better left alone."""

    task = CLASSIFICATION
    batch_size = 16
    fewest_images = 8
    advised_images = 100
    default: ClassVar = {**_COMMON, "statistics_momentum": 0.98}

    def __init__(self, model: Any, architecture: str) -> None:
        super().__init__(model, architecture)
        layers = [module for module in model.modules() if isinstance(module, (nn.Conv2d, nn.Linear))]
        norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
        if not layers or not norms or any(norm.running_var is None for norm in norms):
            raise ValueError(
                f"This {architecture} cannot be adapted: it needs convolutions, and BatchNorm2d layers that all "
                "keep running statistics."
            )
        first = len(norms) // 10
        self.norms = {f"norm{index}": norm for index, norm in enumerate(norms[first:], start=first)}
        self.router_module = self.router_norm = norms[first]
        self.descriptor_width = 2 * norms[first].num_features
        head, stem = layers[-1], next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
        self.channels = stem.in_channels if stem else 3
        self.classes = head.out_features if isinstance(head, nn.Linear) else head.out_channels
        self.heads = [head] if isinstance(head, nn.Linear) and head.bias is not None else []
        problem = getattr(getattr(model, "config", None), "problem_type", None)
        if self.classes < 2 or problem in ("regression", "multi_label_classification"):
            raise ValueError(
                "Adaptation needs one class an image out of several, but this model has "
                f"{self.classes} outputs and problem_type={problem!r}."
            )

    @property
    def presets(self) -> Mapping[str, Mapping[str, Any]]:
        rate, common = next((rate, common) for most, rate, common in _PUBLISHED if self.classes <= most)
        paper = {**_COMMON, **PAPER, "batch_norm": "balanced", "class_rate": rate, "common_share": common}
        return {"default": self.default, "paper": {**paper, "cfa": "window"}}

    def hooked_modules(self) -> list[nn.Module]:
        return list(self.norms.values())

    def learner(self, settings: Settings) -> Learner:
        if given := [name for name in _GRADIENT_ONLY if getattr(settings, name)]:
            raise ValueError(f"A CNN's experts hold statistics and take no gradient. Leave {', '.join(given)} unset.")
        return BatchNormLearner(self.norms, self.classes, settings)

    def check_size(self, height: int, width: int, processor_size: tuple[int, int] | None) -> None:
        """Only the model knows."""

    def logits(self, pixels: Tensor) -> Tensor:
        try:
            output = self.model(pixels)
        except RuntimeError as error:
            if not any(word in str(error) for word in ("size", "shape")) or "memory" in str(error):
                raise
            raise ValueError(f"The model cannot take pixel_values of shape {tuple(pixels.shape)}: {error}") from error
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape != (len(pixels), self.classes):
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(
                f"For pixel_values of shape {tuple(pixels.shape)} the model must return logits of shape "
                f"{(len(pixels), self.classes)}, as wide as its last layer, but returned {got}."
            )
        return logits

    def describe(self, hidden: Tensor) -> Tensor:
        return torch.cat(mean_and_deviation(standardised_moments(hidden, self.router_norm).transpose(0, 1)), dim=1)

    def source_descriptor(self) -> Tensor:
        variance = self.router_norm.get_buffer("running_var").float().cpu()
        return torch.cat([torch.zeros_like(variance), (variance / (variance + self.router_norm.eps)).sqrt()])
