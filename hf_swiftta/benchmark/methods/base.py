"""What a benchmark asks of a method."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import ClassVar

import safetensors.torch
import torch
from torch import Tensor, nn

from ...experts.gradient import LOSS_SCALE
from ...outputs import SwiTTAOutput


class Method(ABC):
    """Sees a stream's pixels in order, and never a label or a domain."""

    random: ClassVar[bool] = False  # whether its result depends on the seed

    @abstractmethod
    def __call__(self, pixels: Tensor) -> SwiTTAOutput:
        """Predict, then learn."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write all that `load` needs to go on exactly."""

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Go on from what `save` wrote."""


def unrouted(logits: Tensor) -> SwiTTAOutput:
    """The output of a method with no router."""
    none = torch.zeros(len(logits), dtype=torch.long)
    return SwiTTAOutput(logits=logits.detach(), frame_logits=logits.detach(), expert_ids=none, novel=none.bool())


class AdamMethod(Method):
    """A baseline that trains some of a model's own parameters, in eval mode."""

    def __init__(self, parameters: Iterable[nn.Parameter], learning_rate: float) -> None:
        if not isinstance(learning_rate, (int, float)) or not 0 < learning_rate < float("inf"):
            raise ValueError(f"learning_rate must be a positive number, got {learning_rate!r}.")
        self.parameters = [parameter.requires_grad_() for parameter in parameters]
        self.optimizer = torch.optim.Adam(self.parameters, lr=learning_rate)

    def descend(self, loss: Tensor) -> None:
        """One step, unless half precision has overflowed."""
        with torch.autocast(loss.device.type, enabled=False):
            gradients = torch.autograd.grad(LOSS_SCALE * loss, self.parameters)
        if torch.stack([gradient.sum() for gradient in gradients]).isfinite().all():
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient / LOSS_SCALE
            self.optimizer.step()
            self.optimizer.zero_grad()
            torch.clear_autocast_cache()  # it holds half-precision copies of the old weights

    def tensors(self) -> Mapping[str, Tensor]:
        """What changes as it learns, other than the optimiser. `load` copies into these."""
        return {f"parameter.{index}": parameter.data for index, parameter in enumerate(self.parameters)}

    def save(self, folder: Path) -> None:
        optimizer = self.optimizer.state_dict()["state"]
        state = {f"adam.{index}.{name}": value for index, own in optimizer.items() for name, value in own.items()}
        safetensors.torch.save_file(state | dict(self.tensors()), folder / "method.safetensors")

    def load(self, folder: Path) -> None:
        stored = safetensors.torch.load_file(folder / "method.safetensors")
        for name, tensor in self.tensors().items():
            tensor.copy_(stored.pop(name))
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in stored.items():
            _, index, name = key.split(".")
            state.setdefault(int(index), {})[name] = value.clone()
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
