"""Sparing a device transfers and waits, in code that must also trace into a graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def traced(tensor: Tensor) -> bool:
    """Whether a graph is being made of what happens to it, so that Python must not look at its values."""
    if torch.compiler.is_dynamo_compiling():
        return True
    # An export in another thread sets `is_compiling` too.
    return torch.jit.is_tracing() or (torch.compiler.is_compiling() and type(tensor) is not Tensor)


def constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`make(device, *arguments)` becomes `get(like, *arguments)`, which makes it once for each device."""
    kept = lru_cache(maxsize=64)(torch.inference_mode(False)(make))

    def get(like: Tensor, *arguments: Any) -> Tensor:
        return make(like.device, *arguments) if traced(like) else kept(like.device, *arguments)

    return get


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """An upload need not wait. A download must, or the host would read values that have yet to arrive."""
    return tensor.to(device, non_blocking=device.type != "cpu")


def picked(tensor: Tensor, rows: list[int]) -> Tensor:
    """`tensor[rows]`, for rising rows, without uploading the list and waiting for that."""
    return tensor if len(rows) == len(tensor) else torch.stack([tensor[row] for row in rows])


def fetched(*tensors: Tensor) -> list[Tensor]:
    """Tensors with one row an image, on the host in fp32. That is one transfer, and one wait for the device."""
    rows = [tensor.detach().float().reshape(len(tensor), tensor.shape[1:].numel()) for tensor in tensors]
    parts = torch.cat(rows, dim=1).cpu().split([row.shape[1] for row in rows], dim=1)
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
