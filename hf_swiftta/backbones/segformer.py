"""SegFormer for semantic segmentation, B0 to B5."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..config import PAPER, Settings
from ..hooks import Arguments, Taps
from ..scenes import News
from .base import SEGMENTATION, TransformerBackbone

if TYPE_CHECKING:
    from ..experts.learner import Learner

_COMMON = {
    "separation": 0.3,
    "equaliser": False,
    "recentre": False,
    "entropy_weight": 0.0,
    "class_term": False,
    "gradient_momentum": 0.9,
    "variance_momentum": 0.999,
    "images_per_step": 1,
    "cfa": "off",
}


class SegFormer(TransformerBackbone):
    """Routes on the first norm's input, then adapts and aligns every norm of the encoder. The head stays as it is."""

    task = SEGMENTATION
    batch_size = 1
    fewest_images = 4
    advised_images = 16
    watch_every = 4
    teaches = News.CHANGE  # a frame's moments come from many places and classes, and so hold little of its content

    def __init__(self, model: Any, architecture: str) -> None:
        super().__init__(model, architecture)
        self.norms = {}
        for s, stage in enumerate(model.segformer.stages):
            self.norms[f"stage{s}.embedding"] = stage.patch_embeddings.layer_norm
            for b, block in enumerate(stage.blocks):
                self.norms[f"stage{s}.block{b}.attention"] = block.layernorm_before
                if model.config.sr_ratios[s] > 1:
                    self.norms[f"stage{s}.block{b}.reduction"] = block.attention.sequence_reduction.layer_norm
                self.norms[f"stage{s}.block{b}.mlp"] = block.layernorm_after
            self.norms[f"stage{s}.end"] = stage.layer_norm
        self.blocks = [block for stage in model.segformer.stages for block in stage.blocks]
        self.convolutions = [m for block in self.blocks for m in block.modules() if isinstance(m, nn.Conv2d)]
        self.head: nn.Module = model.decode_head
        self.router_module = self.norms["stage0.embedding"]
        self.descriptor_width = 2 * model.config.hidden_sizes[0]
        self.aligned_widths = [norm.normalized_shape[0] for norm in self.norms.values()]

        # Each stage must keep at least one cell for its attention's reduction.
        self.smallest_side = 1
        for stride, ratio in reversed(list(zip(model.config.strides, model.config.sr_ratios, strict=True))):
            self.smallest_side = (max(self.smallest_side, ratio) - 1) * stride + 1

    @property
    def presets(self) -> Mapping[str, Mapping[str, Any]]:
        default = {"statistics_momentum": 0.9, "schedule": "gap", "learning_rate": 3e-3}
        return {
            "default": {**_COMMON, **default, "settle_after": 800},
            "paper": {**_COMMON, **PAPER, "learning_rate": 6e-5},
        }

    def hooked_modules(self) -> list[nn.Module]:
        return [*self.norms.values(), *self.convolutions, self.head]

    def learner(self, settings: Settings) -> Learner:
        if settings.cfa != "off":
            raise ValueError(
                f"cfa={settings.cfa!r} is for classifiers: it pools frames that share one class, and a segmented "
                "frame has a class at every pixel, which moves between frames. Leave cfa unset, or pass cfa='off'."
            )
        if settings.entropy_weight or settings.class_term:
            raise ValueError(
                "SegFormer learns from the alignment loss alone. Leave entropy_weight and class_term unset."
            )
        if settings.recentre:
            raise ValueError("recentre=True is for classifiers, whose head reads one vector an image. Leave it unset.")
        return super().learner(settings)

    def check_size(self, height: int, width: int, processor_size: tuple[int, int] | None) -> None:
        if min(height, width) < self.smallest_side:
            raise ValueError(
                f"pixel_values is {height} x {width}, but this model needs at least {self.smallest_side} pixels a side."
            )

    def speed_up(self, taps: Taps) -> None:
        for convolution in self.convolutions:
            taps.before[convolution].append(_channels_last)

    def watch(self, taps: Taps) -> Callable[[], Tensor]:
        seen: dict[nn.Module, Tensor] = {}
        for norm in self.norms.values():

            def keep(output: Tensor, norm: nn.Module = norm) -> None:
                output = output.float()
                seen[norm] = torch.stack([output.mean(1), output.square().mean(1)], dim=1)

            taps.after[norm].append(keep)
        # No gradient comes back through the head, so it need not keep its large activations.
        taps.before[self.head].append(lambda arguments: (tuple(hidden.detach() for hidden in arguments[0]),))
        return lambda: torch.cat([seen[norm] for norm in self.norms.values()], dim=2)


def _channels_last(arguments: Arguments) -> Arguments:
    """The same values, with strides that say how tokens lie in memory.

    In a batch of one, torch does not see that they are channels-last, and transposes them and their gradients.
    """
    grid = arguments[0].permute(0, 2, 3, 1)
    return (grid.flatten().view(grid.shape).permute(0, 3, 1, 2),)
