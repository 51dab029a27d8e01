"""What a benchmark asks of a method, and what the baselines share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from ...experts.gradient import LOSS_SCALE
from ...outputs import SwiTTAOutput

_FILE = "method.safetensors"


class Method(ABC):
    """Built from a model of its own. Sees a stream's pixels in order, and never a label or a domain."""

    @abstractmethod
    def __call__(self, pixels: Tensor) -> Tensor | SwiTTAOutput:
        """Predict, then learn. Returns the logits."""

    def tensors(self) -> Mapping[str, Tensor]:
        """What changes as it learns, for runs that resume midway. `load` copies into these."""
        return {}

    def save(self, folder: Path) -> None:
        safetensors.torch.save_file(dict(self.tensors()), folder / _FILE)

    def load(self, folder: Path) -> None:
        stored = safetensors.torch.load_file(folder / _FILE)
        for name, tensor in self.tensors().items():
            tensor.copy_(stored[name])


def logits_of(model: nn.Module, pixels: Tensor) -> Tensor:
    output = model(pixels)
    return getattr(output, "logits", output).float()


def use_batch_statistics(model: nn.Module) -> bool:
    """Make every BatchNorm normalise by the batch in hand. Returns whether there is any."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None
    return bool(norms)


def norm_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The scales and shifts of the BatchNorms in a CNN, or of the LayerNorms in a transformer."""
    layered = any(isinstance(module, nn.LayerNorm) for module in model.modules())
    if not layered:
        use_batch_statistics(model)
    kind = nn.LayerNorm if layered else nn.BatchNorm2d
    return [parameter for module in model.modules() if isinstance(module, kind) for parameter in module.parameters()]


class GradientMethod(Method):
    """A baseline that trains some of a model's own parameters, in eval mode."""

    def __init__(self, model: nn.Module, parameters: Iterable[nn.Parameter], rate: float, adam: bool = False) -> None:
        if not 0 < rate < float("inf"):
            raise ValueError(f"learning_rate must be a positive number, got {rate!r}.")
        self.model = model.eval().requires_grad_(False)
        self.parameters = [parameter.requires_grad_() for parameter in parameters]
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.Adam(self.parameters, rate) if adam else torch.optim.SGD(self.parameters, rate, momentum=0.9)
        )

    def gradients(self, loss: Tensor) -> list[Tensor]:
        with torch.autocast(loss.device.type, enabled=False):
            scaled = torch.autograd.grad(LOSS_SCALE * loss, self.parameters, materialize_grads=True)
        return [gradient / LOSS_SCALE for gradient in scaled]

    def step(self, gradients: list[Tensor]) -> None:
        """One step, unless half precision has overflowed."""
        if torch.stack([gradient.sum() for gradient in gradients]).isfinite().all():
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient
            self.optimizer.step()
            self.optimizer.zero_grad()
            torch.clear_autocast_cache()  # it holds half-precision copies of the old weights

    def tensors(self) -> Mapping[str, Tensor]:
        return {f"parameter.{index}": parameter.data for index, parameter in enumerate(self.parameters)}

    def save(self, folder: Path) -> None:
        optimizer = self.optimizer.state_dict()["state"]
        state = {f"optimizer.{index}.{name}": value for index, own in optimizer.items() for name, value in own.items()}
        safetensors.torch.save_file(state | dict(self.tensors()), folder / _FILE)

    def load(self, folder: Path) -> None:
        super().load(folder)
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in safetensors.torch.load_file(folder / _FILE).items():
            if key.startswith("optimizer."):
                _, index, name = key.split(".")
                state.setdefault(int(index), {})[name] = value.clone()
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
