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
from .head import is_plain
from .network import Findings, Network
from .norms import Norm
from .points import Point

SUBSAMPLED_SIDE = 7  # the router needs about this many patches each way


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
        # Earlier blocks have run by the time that the route is known.
        readers = (*(block.layernorm_before for block in encoder.layers[max(1, first) :]), self.final_norm)
        self.block_outputs = tuple(Point(norm, True, config.hidden_size, 2) for norm in readers)
        self.prefix_tokens = 2 if config.model_type == "deit" else 1
        self.patch_size = tuple(encoder.embeddings.patch_embeddings.patch_size)
        self.reads_tokens = isinstance(self.final_norm, nn.LayerNorm) and all(
            point.channels == config.hidden_size and point.module in self.model.children() for point in self.head.points
        )
        # A subclass may read more than the class token.
        alone = type(self.model).__name__ == architecture and len(self.head.points) == 1
        self.last: Any = encoder.layers[-1] if alone else None

    def shortcut_modules(self) -> list[nn.Module]:
        tail = (self.last.attention, self.last.attention.o_proj, self.last.mlp) if self.last else ()
        return [*self.prompted_blocks, *tail, *(point.module for point in self.block_outputs)]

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

    def subsampled_up_to(self, point: Point, inputs: Mapping[str, Tensor]) -> Tensor:
        """Evenly spaced patches alone: a quarter of the usual 14 x 14."""
        if point.module is not self.prompted_blocks[0]:
            return super().subsampled_up_to(point, inputs)
        pixels = inputs["pixel_values"]
        tokens = self.embeddings(pixels, interpolate_pos_encoding=tuple(pixels.shape[2:]) != self.caller.native_size)
        grid = self.patches(tokens).unflatten(1, (pixels.shape[2] // self.patch_size[0], -1))
        down, across = (max(1, side // SUBSAMPLED_SIDE) for side in grid.shape[1:3])
        hidden = torch.cat([tokens[:, : self.prefix_tokens], grid[:, ::down, ::across].flatten(1, 2)], dim=1)
        for block in self.early_blocks:
            hidden = block(hidden)
        return hidden

    def speed_up(self, taps: Taps) -> None:
        """The last block need only answer for the class token. That answer is broadcast over the unread rest."""
        if self.last is None:
            return
        attention = self.last.attention
        attended: dict[str, Tensor] = {}

        def attend(arguments: Arguments) -> Arguments:
            attended["class"] = _attended(attention, *arguments[:2])
            return (arguments[0][:, :1], None)  # the module runs on next to nothing, and its result is replaced

        taps.before[self.last.mlp].append(_class_token)
        if _only_weights(attention.k_proj) and _only_weights(attention.v_proj):
            taps.before[attention].append(attend)
            taps.before[attention.o_proj].append(lambda _: (attended["class"],))
        else:
            taps.before[attention.o_proj].append(_class_token)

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


def _only_weights(layer: nn.Module) -> bool:
    return is_plain(layer) and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def _attended(attention: Any, tokens: Tensor, mask: Any = None) -> Tensor:
    """What the class token gathers, (images, 1, C). For one query it is cheaper to project that than the tokens."""
    heads = (-1, attention.head_dim)
    queries = attention.q_proj(tokens[:, 0]).unflatten(1, heads) * attention.scaling
    # The keys' bias would add the same to every score.
    scores = torch.einsum("nhd,hdc->nhc", queries, attention.k_proj.weight.unflatten(0, heads)) @ tokens.mT
    if isinstance(mask, Tensor):
        scores = scores + mask[:, 0, :1] if mask.is_floating_point() else scores.where(mask[:, 0, :1], -torch.inf)
    mixed = scores.softmax(2, dtype=torch.float32).to(tokens.dtype) @ tokens
    values = torch.einsum("nhc,hdc->nhd", mixed, attention.v_proj.weight.unflatten(0, heads)).flatten(1)[:, None]
    return values if attention.v_proj.bias is None else values + attention.v_proj.bias.to(values.dtype)


def _class_token(arguments: Arguments) -> Arguments:
    return (arguments[0][:, :1],)
