"""Keeping statistics exact and finite, whatever the caller's precision."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# No normalisation gives a pixel of this size, not even of raw 16-bit values, and fp32 just holds its fourth power.
ABSURD = 1e8


@contextmanager
def full_precision(on: Tensor) -> Iterator[None]:
    """Suspend the caller's autocast: statistics and distances do not survive half precision."""
    with torch.autocast("cpu", enabled=False), torch.autocast(on.device.type, enabled=False):
        yield


def _peaks(batch: Tensor) -> Tensor:
    """Each row's largest magnitude, or NaN if it holds one."""
    rows = batch.flatten(1)
    return torch.maximum(-rows.amin(1), rows.amax(1))


def non_finite_rows(batch: Tensor) -> list[int]:
    return (~_peaks(batch).isfinite()).nonzero().flatten().tolist()


def absurd(pixels: Tensor) -> Tensor:
    """Which images are so large in value that statistics of them would overflow, now or in a later step."""
    return _peaks(pixels).float() > ABSURD


def finite(batch: Tensor) -> Tensor:
    if bad := non_finite_rows(batch.detach()):
        raise ValueError(
            f"The model's features are NaN or infinite for images {bad}. "
            "Check that the pixels are normalised, or use a wider dtype."
        )
    return batch
