"""Recognising a base model, whatever its dtype and whatever its modules are called."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Fingerprint:
    """Rounding never changes a weight's sign, and any fine-tuning flips some. Magnitudes catch a rescaling."""

    signs: str
    magnitudes: Tensor  # each tensor's mean absolute value

    @classmethod
    def of(cls, model: nn.Module) -> Fingerprint:
        entries = sorted(
            (
                f"{tensor.numel()}:{hashlib.sha256(np.packbits(tensor.signbit().cpu().numpy()).tobytes()).hexdigest()}",
                float(torch.linalg.vector_norm(tensor.flatten().float(), 1, dtype=torch.float64)) / tensor.numel(),
            )
            for tensor in model.state_dict().values()
            if tensor.is_floating_point() and tensor.numel()
        )
        signs, magnitudes = zip(*entries, strict=True)
        return cls(hashlib.sha256(" ".join(signs).encode()).hexdigest(), torch.tensor(magnitudes, dtype=torch.float32))

    def matches(self, other: Fingerprint) -> bool:
        return (
            self.signs == other.signs
            and self.magnitudes.shape == other.magnitudes.shape
            and torch.allclose(self.magnitudes, other.magnitudes, rtol=0.01, atol=1e-6)  # bf16 rounds by up to 0.4%
        )
