"""Keeping statistics exact and finite, whatever the caller's precision."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def full_precision(on: Tensor) -> Iterator[None]:
    """Suspend the caller's autocast: statistics and distances do not survive half precision."""
    with torch.autocast("cpu", enabled=False), torch.autocast(on.device.type, enabled=False):
        yield


def non_finite_rows(batch: Tensor) -> list[int]:
    rows = batch.flatten(1)
    return (~torch.stack([rows.amin(1), rows.amax(1)]).isfinite().all(0)).nonzero().flatten().tolist()


def finite(batch: Tensor) -> Tensor:
    if bad := non_finite_rows(batch.detach()):
        raise ValueError(
            f"The model's features are NaN or infinite for images {bad}. "
            "Check that the pixels are normalised, or use a wider dtype."
        )
    return batch
