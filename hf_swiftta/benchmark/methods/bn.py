"""Prediction-time batch normalisation (Nado et al., 2020)."""

from __future__ import annotations

from torch import nn

from .base import use_batch_statistics
from .ours import Source


class BatchStatistics(Source):
    """Every BatchNorm normalises by the batch in hand. Nothing is kept between batches."""

    def __init__(self, model: nn.Module) -> None:
        if not use_batch_statistics(model):
            raise ValueError(f"The method bn needs BatchNorm2d layers, and {type(model).__name__} has none.")
        super().__init__(model)
