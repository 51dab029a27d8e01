"""A bank inside a `state_dict`: its files, as one tensor of bytes, which every checkpoint format can hold."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from . import folder, manifest
from .fingerprint import Fingerprint
from .format import Package
from .manifest import Origin

KEY = "_extra_state"  # torch's name for what `get_extra_state` returns
_WHERE = "this state_dict"
_INSTEAD = "To move experts, use save_pretrained and from_pretrained."


def packed(package: Package | None) -> Tensor:
    """Empty for a wrapper that has no calibration."""
    if package is None:
        return torch.zeros(0, dtype=torch.uint8)
    files = {**package.files, manifest.NAME: package.manifest.to_bytes()}
    return _tensor(safetensors.torch.save({name: _tensor(data) for name, data in files.items()}))


@dataclass(frozen=True)
class Incoming:
    """What a `state_dict` would make of a wrapper."""

    weights: dict[str, Tensor]  # of the base, under its own names
    fingerprint: Fingerprint  # of the base, once it has them
    package: Package | None
    keeps_state: bool  # it has no word on the bank, and leaves the weights as they are

    @property
    def origin(self) -> Origin:
        return self.package.manifest.base.origin if self.package else Origin()

    @classmethod
    def read(
        cls, entries: Mapping[str, Any], prefix: str, model: nn.Module, now: Fingerprint, learnt: bool
    ) -> Incoming:
        """Raises before anything has changed if that would leave experts on weights that they did not learn on."""
        own = model.state_dict()
        weights = {name: entries[key] for name in own if (key := f"{prefix}model.{name}") in entries}
        for name, weight in weights.items():
            if isinstance(own[name], Tensor) and getattr(weight, "shape", None) != own[name].shape:
                raise ValueError(
                    f"This state_dict is of another model: its model.{name} is not a tensor of shape "
                    f"{tuple(own[name].shape)}. {_INSTEAD}"
                )
        fingerprint = Fingerprint.of(model, weights)
        if prefix + KEY in entries:
            package = _unpacked(entries[prefix + KEY])
            if package and not package.fingerprint().matches(fingerprint):
                raise ValueError(f"This state_dict's bank was learnt on other weights than it would leave. {_INSTEAD}")
            return cls(weights, fingerprint, package, False)
        same = fingerprint.matches(now)
        if learnt and not same:
            raise ValueError(
                "This state_dict has other base weights and no bank, and this wrapper's experts were learnt on its "
                f"present weights. Call reset() first to lose them. {_INSTEAD}"
            )
        outcome = "The wrapper's own stay" if same else "Its weights are new, so the old calibration is dropped"
        warnings.warn(f"This state_dict holds no experts and no calibration. {outcome}. {_INSTEAD}", stacklevel=1)
        return cls(weights, fingerprint, None, same)


def _unpacked(entry: Any) -> Package | None:
    if not isinstance(entry, Tensor):
        raise manifest.damaged(_WHERE, f"{KEY} is a {type(entry).__name__}, expected a tensor")
    if not entry.numel():
        return None
    try:
        # A checkpoint that was cast to another dtype is still whole: even bf16 holds 0 to 255 exactly.
        files = {name: _bytes(tensor) for name, tensor in safetensors.torch.load(_bytes(entry)).items()}
    except safetensors.SafetensorError as error:
        raise manifest.damaged(_WHERE, f"{KEY} is not what state_dict() gave ({error})") from error
    listed = manifest.parse(files.get(manifest.NAME, b""), _WHERE)
    return folder.assemble(listed, lambda record: folder.checked(files.get(record.name, b""), record), _WHERE)


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def _bytes(tensor: Tensor) -> bytes:
    return tensor.detach().to("cpu", torch.uint8).numpy().tobytes()
