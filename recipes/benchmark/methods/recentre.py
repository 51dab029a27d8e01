"""Re-centring the head's input on the mean of clean images."""

from __future__ import annotations

import torch
from torch import Tensor


class Recentre:
    """Takes the mean of the stream's earlier features from the head's input, and adds the mean of clean images'.

    The head is linear, so the same is done to its logits, and no layer has to be found. The first image has no
    earlier ones, and is left as it is.
    """

    def __init__(self) -> None:
        self.clean = self.total = torch.zeros((), dtype=torch.float64)
        self.seen = 0

    def calibrate(self, logits: Tensor) -> None:
        """The unadapted model's logits for clean images, (images, classes)."""
        self.clean = logits.cpu().double().mean(0)

    def __call__(self, logits: Tensor, features: Tensor | None = None) -> Tensor:
        own = logits.cpu().double()
        totals, earlier = self.total + own.cumsum(0), self.seen + torch.arange(len(own))[:, None]
        self.total, self.seen = totals[-1], self.seen + len(own)
        return torch.where(earlier > 0, own - (totals - own) / earlier + self.clean, own).float()
