"""Finished passes on disk, under names that change with all that they depend on."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from hf_swiftta.hub.disk import write_atomically
from hf_swiftta.hub.fingerprint import Fingerprint
from hf_swiftta.media.processors import settings_of
from hf_swiftta.wrapper import SwiTTAWrapper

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


def identity_of(model: SwiTTAWrapper, attention: str | None) -> tuple[Any, ...]:
    """What the unadapted model's answers depend on, besides the images."""
    weights, precision = Fingerprint.of(model.model), (model.dtype, model.device.type, attention)
    return weights.signs, weights.magnitudes.tolist(), settings_of(model.image_processor), precision


def packed(facts: Any) -> Tensor:
    """Plain data, as a tensor that the cache can hold."""
    return torch.frombuffer(bytearray(json.dumps(facts), "ascii"), dtype=torch.uint8)


def unpacked(facts: Tensor) -> Any:
    return json.loads(facts.numpy().tobytes())
