"""SegFormer, B0 to B5: its smallest frame, and shortcuts that make it cheaper."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..devices import traced
from ..hooks import Arguments, Taps
from .calling import Caller
from .network import Findings, Network


class SegFormer(Network):
    probe_size = (64, 64)

    def __init__(self, caller: Caller, architecture: str, findings: Findings) -> None:
        super().__init__(caller, architecture, findings)
        config, stages, keys = self.model.config, self.model.segformer.stages, dict[nn.Module, str]()
        for s, stage in enumerate(stages):
            keys |= {stage.patch_embeddings.layer_norm: f"stage{s}.embedding", stage.layer_norm: f"stage{s}.end"}
            for b, block in enumerate(stage.blocks):
                keys[block.layernorm_before] = f"stage{s}.block{b}.attention"
                keys[block.layernorm_after] = f"stage{s}.block{b}.mlp"
                if config.sr_ratios[s] > 1:
                    keys[block.attention.sequence_reduction.layer_norm] = f"stage{s}.block{b}.reduction"
        self.rename(keys)
        self.convolutions = [m for stage in stages for m in stage.blocks.modules() if isinstance(m, nn.Conv2d)]

        # Each stage must keep at least one cell for its attention's reduction.
        self.smallest_side = 1
        for stride, ratio in reversed(list(zip(config.strides, config.sr_ratios, strict=True))):
            self.smallest_side = (max(self.smallest_side, ratio) - 1) * stride + 1

    def shortcut_modules(self) -> list[nn.Module]:
        return [*self.convolutions, self.model.decode_head]

    def check_size(self, height: int, width: int, processor: Any) -> None:
        if min(height, width) < self.smallest_side:
            raise ValueError(
                f"pixel_values is {height} x {width}, but this model needs at least {self.smallest_side} pixels a side."
            )

    def speed_up(self, taps: Taps) -> None:
        for convolution in self.convolutions:
            taps.before[convolution].append(_channels_last)
        taps.before[self.model.decode_head].append(_detached)


def _detached(arguments: Arguments) -> Arguments | None:
    """No gradient comes back through the head, so it need not keep its large activations."""
    return (tuple(hidden.detach() for hidden in arguments[0]),) if torch.is_grad_enabled() else None


def _channels_last(arguments: Arguments) -> Arguments | None:
    """The same values, with strides that say how tokens lie in memory.

    In a batch of one, torch does not see that they are channels-last, and transposes them and their gradients.
    """
    if traced(arguments[0]):  # in ONNX these would be two real transposes
        return None
    grid = arguments[0].permute(0, 2, 3, 1)
    return (grid.flatten().view(grid.shape).permute(0, 3, 1, 2),)
