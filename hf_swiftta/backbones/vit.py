"""ViT and DeiT classifiers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..config import PAPER
from .base import CLASSIFICATION, TransformerBackbone
from .hooks import Arguments, Taps


class ViT(TransformerBackbone):
    """Routes a quarter of the way in, adapts the blocks from there, and aligns the tokens that the head reads."""

    task = CLASSIFICATION
    presets: ClassVar = {
        "default": {},
        "paper": {
            **PAPER,
            "prompts": 8,
            "alignment_weight": 60.0,
            "entropy_weight": 3.0,
            "optimizer": "sgd",
            "learning_rate": 5e-3,
            "gradient_momentum": 0.0,
            "cfa": "window",
        },
    }
    batch_size = 16
    fewest_images = 8
    advised_images = 100

    def __init__(self, model: Any, architecture: str) -> None:
        super().__init__(model, architecture)
        config, encoder = model.config, model.base_model
        if config.num_labels < 2 or config.problem_type in ("regression", "multi_label_classification"):
            raise ValueError(
                "Adaptation needs one class an image out of several, but this model has "
                f"num_labels={config.num_labels} and problem_type={config.problem_type!r}."
            )
        first = len(encoder.layers) // 4
        self.prefix_tokens = 2 if config.model_type == "deit" else 1
        distilled = hasattr(model, "distillation_classifier")
        self.heads = [model.cls_classifier, model.distillation_classifier] if distilled else [model.classifier]
        self.final_norm = encoder.layernorm
        self.router_module = encoder.layers[first]
        self.prompted_blocks = tuple(encoder.layers[first:])
        self.descriptor_width = 2 * config.hidden_size
        self.aligned_widths = [config.hidden_size] * len(self.heads)
        self.norms = {
            f"block{index}.{role}": norm
            for index, block in enumerate(encoder.layers[first:], start=first)
            for role, norm in (("attention", block.layernorm_before), ("mlp", block.layernorm_after))
        }
        size = config.image_size
        self.native_size = (size, size) if isinstance(size, int) else tuple(size)

    def hooked_modules(self) -> list[nn.Module]:
        return [*self.prompted_blocks, *self.norms.values(), self.final_norm]

    def check_size(self, height: int, width: int, processor_size: tuple[int, int] | None) -> None:
        if (height, width) not in (self.native_size, processor_size):
            expected = processor_size or self.native_size
            raise ValueError(
                f"pixel_values is {height} x {width}, but this model takes {expected[0]} x {expected[1]}. "
                "Resize with its image processor, or give the images to predict()."
            )

    def logits(self, pixels: Tensor) -> Tensor:
        resized = tuple(pixels.shape[2:]) != self.native_size
        return self.model(pixel_values=pixels, interpolate_pos_encoding=resized, return_dict=True).logits

    def patches(self, hidden: Tensor) -> Tensor:
        return hidden[:, self.prefix_tokens :]

    def watch(self, taps: Taps) -> Callable[[], Tensor]:
        seen: list[Tensor] = []

        def keep(arguments: Arguments) -> None:
            tokens = arguments[0][:, : len(self.heads)].float()
            seen.append(nn.functional.layer_norm(tokens, tokens.shape[-1:], eps=self.final_norm.eps).flatten(1))

        taps.before[self.final_norm].append(keep)
        return lambda: torch.stack([seen[0], seen[0].square()], dim=1)

    def prototypes(self) -> Tensor:
        return torch.cat([head.weight.float() * self.final_norm.weight.float() for head in self.heads], dim=1)
