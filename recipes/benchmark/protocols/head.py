"""A linear head of one's own on a frozen classifier."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..runner import Batch


def last_linear(model: nn.Module) -> tuple[str, nn.Linear]:
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    if not layers:
        raise ValueError(f"This {type(model).__name__} has no linear head to replace.")
    return layers[-1]


def head_inputs(model: nn.Module, batches: Iterable[Batch]) -> Tensor:
    """(images, features), as the model's head gets them in a run that has not yet started."""
    seen: list[tuple[Tensor, Tensor]] = []
    with last_linear(model)[1].register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output))):
        rows = []
        for batch in batches:
            if not batch.logits.float().equal(seen[-1][1].float()):
                raise ValueError(f"This {type(model).__name__} does not end in one linear head that could be replaced.")
            rows.append(seen.pop()[0].float().cpu())
    return torch.cat(rows)


@torch.enable_grad()
def fitted(features: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Logistic regression with scikit-learn's default penalty. It is convex and starts from 0, so it needs no seed.

    `features` is (images, F) and `labels` (images,). Returns `weight`, (classes, F), and `bias`, (classes,).
    """
    mean, classes = features.double().mean(0), int(labels.max()) + 1
    centred = features.double() - mean  # the same optimum, in fewer steps
    weight = torch.zeros(classes, len(mean), dtype=torch.float64, requires_grad=True)
    bias = torch.zeros(classes, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=500, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        misfit = nn.functional.cross_entropy(centred @ weight.T + bias, labels, reduction="sum")
        (total := misfit + weight.square().sum() / 2).backward()
        return total.detach()

    optimizer.step(loss)
    return {"weight": weight.detach().float(), "bias": (bias - weight @ mean).detach().float()}


def install(model: Any, weight: Tensor, bias: Tensor) -> None:
    """Put a head in the place of the model's own."""
    name, old = last_linear(model)
    head = nn.Linear(weight.shape[1], len(weight), device=old.weight.device, dtype=old.weight.dtype)
    head.load_state_dict({"weight": weight, "bias": bias})
    model.set_submodule(name, head)
    model.config = copy.deepcopy(model.config)
    model.num_labels = model.config.num_labels = len(weight)
