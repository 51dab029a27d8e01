"""ViT and DeiT: prompts, and shortcuts that make them cheaper."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..hooks import Arguments, Taps
from ..media.processors import output_size
from .calling import Caller
from .network import Findings, Network
from .norms import Norm
from .points import Point

GLANCE_SIDE = 7  # the router needs about this many patches each way


class ViT(Network):
    def __init__(self, caller: Caller, architecture: str, findings: Findings) -> None:
        super().__init__(caller, architecture, findings)
        config, encoder = self.model.config, self.model.base_model
        first = len(encoder.layers) // 4
        self.rename(
            {
                norm: f"block{index}.{role}"
                for index, block in enumerate(encoder.layers)
                for role, norm in (("attention", block.layernorm_before), ("mlp", block.layernorm_after))
            }
        )
        self.first_norm = f"block{first}.attention"
        self.embeddings, self.final_norm = encoder.embeddings, encoder.layernorm
        self.early_blocks, self.prompted_blocks = tuple(encoder.layers[:first]), tuple(encoder.layers[first:])
        self.prefix_tokens = 2 if config.model_type == "deit" else 1
        self.patch_size = tuple(encoder.embeddings.patch_embeddings.patch_size)
        self.reads_tokens = isinstance(self.final_norm, nn.LayerNorm) and all(
            point.channels == config.hidden_size and point.module in self.model.children() for point in self.head.points
        )
        # A subclass may read more than the class token.
        alone = type(self.model).__name__ == architecture and len(self.head.points) == 1
        self.tail = (encoder.layers[-1].attention.o_proj, encoder.layers[-1].mlp) if alone else ()

    def shortcut_modules(self) -> list[nn.Module]:
        return [*self.prompted_blocks, *self.tail, self.final_norm]

    def check_size(self, height: int, width: int, processor: Any) -> None:
        """Any size would run, with interpolated positions. One that nothing asked for is likelier to be a mistake."""
        fixed = output_size(processor)
        if processor is not None and fixed is None and height >= self.patch_size[0] and width >= self.patch_size[1]:
            return
        if (height, width) not in (self.caller.native_size, fixed):
            expected: Any = fixed or self.caller.native_size
            raise ValueError(
                f"pixel_values is {height} x {width}, but this model takes {expected[0]} x {expected[1]}. "
                "Resize with its image processor, or give the images to predict()."
            )

    def route_point(self, norm: Norm) -> Point:
        """Prompts join at the block, so that is where the route must be known."""
        block = self.prompted_blocks[0]
        return replace(norm.inlet, module=block) if norm.module is block.layernorm_before else norm.inlet

    def patches(self, tokens: Tensor) -> Tensor:
        return tokens[:, self.prefix_tokens :]

    def glance(self, point: Point, inputs: Mapping[str, Tensor]) -> Tensor:
        """Evenly spaced patches alone: a quarter of the usual 14 x 14."""
        if point.module is not self.prompted_blocks[0]:
            return super().glance(point, inputs)
        pixels = inputs["pixel_values"]
        tokens = self.embeddings(pixels, interpolate_pos_encoding=tuple(pixels.shape[2:]) != self.caller.native_size)
        grid = self.patches(tokens).unflatten(1, (pixels.shape[2] // self.patch_size[0], -1))
        down, across = (max(1, side // GLANCE_SIDE) for side in grid.shape[1:3])
        hidden = torch.cat([tokens[:, : self.prefix_tokens], grid[:, ::down, ::across].flatten(1, 2)], dim=1)
        for block in self.early_blocks:
            hidden = block(hidden)
        return hidden

    def speed_up(self, taps: Taps) -> None:
        """What follows the last attention need only see the class token, and is broadcast over the unread rest."""
        for module in self.tail:
            taps.before[module].append(_class_token)

    def watch(self, taps: Taps, images: int) -> Callable[[], Tensor]:
        """The tokens that the head reads, before the final norm's weight and bias."""
        if not self.reads_tokens:
            return super().watch(taps, images)
        seen: list[Tensor] = []

        def keep(arguments: Arguments) -> None:
            tokens = arguments[0][:, : len(self.head.points)].float()
            seen.append(nn.functional.layer_norm(tokens, tokens.shape[-1:], eps=self.final_norm.eps).flatten(1))

        taps.before[self.final_norm].append(keep)
        return lambda: seen[0]

    def prototypes(self) -> Tensor:
        slopes = super().prototypes()
        return slopes * self.final_norm.weight.float().repeat(len(self.head.points)) if self.reads_tokens else slopes


def _class_token(arguments: Arguments) -> Arguments:
    return (arguments[0][:, :1],)
