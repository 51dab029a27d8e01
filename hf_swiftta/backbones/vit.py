"""ViT and DeiT classifiers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..config import PAPER
from ..hooks import Arguments, Taps
from ..spectrum import PatchDCT, spectrum
from .base import CLASSIFICATION, TransformerBackbone

_PAPER = {
    **PAPER,
    "prompts": 8,
    "alignment_weight": 60.0,
    "entropy_weight": 3.0,
    "optimizer": "sgd",
    "learning_rate": 5e-3,
    "gradient_momentum": 0.0,
    "cfa": "window",
}
GLANCE_SIDE = 7  # the router needs about this many patches each way
SPECTRUM_WEIGHT = 0.2  # in a descriptor, beside the features


class ViT(TransformerBackbone):
    """Routes a quarter of the way in, adapts the blocks from there, and aligns the tokens that the head reads."""

    task = CLASSIFICATION
    batch_size = 16
    fewest_images = 8
    advised_images = 100
    glances = True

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
        self.blocks = self.prompted_blocks = tuple(encoder.layers[first:])
        self.descriptor_width = 2 * config.hidden_size
        self.aligned_widths = [config.hidden_size] * len(self.heads)
        self.norms = {
            f"block{index}.{role}": norm
            for index, block in enumerate(encoder.layers[first:], start=first)
            for role, norm in (("attention", block.layernorm_before), ("mlp", block.layernorm_after))
        }
        size = config.image_size
        self.native_size = (size, size) if isinstance(size, int) else tuple(size)

        self.embeddings, self.early_blocks = encoder.embeddings, tuple(encoder.layers[:first])
        self.patch_projection: nn.Conv2d = encoder.embeddings.patch_embeddings.projection
        self.dct = PatchDCT(*self.patch_projection.weight.shape[1:])
        self.tail: tuple[nn.Module, ...] = (encoder.layers[-1].attention.o_proj, encoder.layers[-1].mlp)
        self.stock = type(model).__name__ == architecture  # a subclass may do more than the shortcuts below know

    @property
    def presets(self) -> Mapping[str, Mapping[str, Any]]:
        return {"default": {}, "paper": _PAPER}

    def hooked_modules(self) -> list[nn.Module]:
        return [self.patch_projection, *self.prompted_blocks, *self.norms.values(), *self.tail, self.final_norm]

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

    def stem(self, pixels: Tensor) -> Tensor:
        return self._early(self._embed(pixels)) if self.stock else super().stem(pixels)

    def glance(self, pixels: Tensor) -> Tensor:
        """Evenly spaced patches alone: a quarter of the usual 14 x 14."""
        tokens, rows = self._embed(pixels), pixels.shape[2] // self.dct.height
        grid = self.patches(tokens).unflatten(1, (rows, -1))
        down, across = (max(1, side // GLANCE_SIDE) for side in grid.shape[1:3])
        return self._early(torch.cat([tokens[:, : self.prefix_tokens], grid[:, ::down, ::across].flatten(1, 2)], dim=1))

    @property
    def glance_width(self) -> int:
        return self.descriptor_width + self.dct.size

    def describe_glance(self, pixels: Tensor, glance: Tensor) -> Tensor:
        """The spectrum of all patches costs next to nothing, and makes up for those that the glance skips."""
        return torch.cat([self.describe(glance), SPECTRUM_WEIGHT * spectrum(self.dct(pixels))], dim=1)

    def _embed(self, pixels: Tensor) -> Tensor:
        return self.embeddings(pixels, interpolate_pos_encoding=tuple(pixels.shape[2:]) != self.native_size)

    def _early(self, hidden: Tensor) -> Tensor:
        for block in self.early_blocks:
            hidden = block(hidden)
        return hidden

    def resume(self, pixels: Tensor, hidden: Tensor) -> Tensor:
        if not self.stock:
            return super().resume(pixels, hidden)
        for block in self.blocks:
            hidden = block(hidden)
        tokens = self.final_norm(hidden[:, : len(self.heads)])
        return torch.stack([head(tokens[:, index]) for index, head in enumerate(self.heads)]).mean(0)

    def speed_up(self, taps: Taps) -> None:
        """What follows the last attention need only see the class token, and is broadcast over the unread rest."""
        if self.stock and len(self.heads) == 1:
            for module in self.tail:
                taps.before[module].append(_class_token)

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


def _class_token(arguments: Arguments) -> Arguments:
    return (arguments[0][:, :1],)
