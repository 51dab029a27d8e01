"""TENT (Wang et al., ICLR 2021)."""

from __future__ import annotations

from torch import Tensor, nn

from ...objective import entropy
from ...outputs import SwiTTAOutput
from .base import AdamMethod, unrouted


class Tent(AdamMethod):
    """One step a batch on the mean entropy, over the scales and shifts of all LayerNorms."""

    def __init__(self, model: nn.Module, learning_rate: float = 6e-5 / 8) -> None:
        norms = (module for module in model.requires_grad_(False).modules() if isinstance(module, nn.LayerNorm))
        super().__init__((parameter for norm in norms for parameter in norm.parameters()), learning_rate)
        self.model = model.eval()

    def __call__(self, pixels: Tensor) -> SwiTTAOutput:
        logits = self.model(pixel_values=pixels).logits
        self.descend(entropy(logits).mean())
        return unrouted(logits)
