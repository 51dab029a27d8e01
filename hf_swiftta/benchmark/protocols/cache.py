"""Finished passes on disk, under names that change with all that they depend on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ...hub.disk import write_atomically
from ..launch import job_name


@dataclass(frozen=True)
class Cache:
    folder: Path

    def get(
        self, kind: str, identity: object, make: Callable[[], dict[str, Tensor]], reuse: bool = True
    ) -> dict[str, Tensor]:
        path = self.folder / f"{job_name(kind, identity)}.safetensors"
        if not (reuse and path.exists()):
            data = safetensors.torch.save({name: tensor.contiguous() for name, tensor in make().items()})
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)
        return safetensors.torch.load(path.read_bytes())
