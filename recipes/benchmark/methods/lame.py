"""LAME (Boudiaf et al., CVPR 2022)."""

from __future__ import annotations

import torch
from torch import Tensor

MOST_ROUNDS = 100


class LAME:
    """Draws the outputs of a batch's nearest neighbours together. It learns nothing, and has no step size."""

    def __init__(self, neighbours: int = 5, pull: float = 1.0) -> None:
        if neighbours < 1:
            raise ValueError(f"lame.neighbours must be at least 1, got {neighbours}.")
        self.neighbours, self.pull = neighbours, pull

    def __call__(self, logits: Tensor, features: Tensor) -> Tensor:
        unit = torch.nn.functional.normalize(features.float(), dim=1)
        distances = torch.cdist(unit, unit).fill_diagonal_(torch.inf)
        nearest = distances.topk(min(self.neighbours, len(unit) - 1), largest=False).indices
        affinity = torch.zeros_like(distances).scatter_(1, nearest, self.pull)
        own = result = logits.float().log_softmax(1)
        for _ in range(MOST_ROUNDS):
            before, result = result, (own + affinity @ result.exp()).log_softmax(1)
            if (result.exp() - before.exp()).abs().max() < 1e-6:
                break
        return result
