"""Corrections that learn by gradient. `torch.optim` changes tensors in place, which a call that fails must not."""

from __future__ import annotations

import torch
from torch import Tensor

from ..config import Settings
from ..devices import moved
from .base import Correction, Tensors, Update

EPSILON = 1e-8
HALVING_IMAGES = 200  # "age": the step size is halved after this many images, and a third after twice as many
PAPERS_BATCH = 64  # "batch": the step size is for this many images, and fewer make their share of a step
LOWEST_RATE = 1 / 16  # of backward passes. To stop outright would leave an expert behind a domain that drifts
# In plain passes: what a frame costs with no backward pass, and what one adds. Both are rounded up.
FORWARD, BACKWARD = 1.1, 0.9


def backward_rate(settings: Settings, earlier: int) -> float:
    """The share of batches that take a backward pass, for an expert that has had the gradients of so many images."""
    wanted = (settings.settle_after / earlier) ** 2 if 0 < settings.settle_after < earlier else 1.0
    return min(max(wanted, LOWEST_RATE), max(0.0, round((settings.budget - FORWARD) / BACKWARD, 9)))


class Trained(Correction):
    """An expert keeps `values`. Gradients add up in `pending` until it has seen `images_per_step` images."""

    trainable = ("values",)
    resume_only = ("pending", "pending_images", "optimizer", "steps")

    def initial(self) -> Tensor:
        raise NotImplementedError

    def start(self, source: Tensors) -> Tensors:
        values = moved(self.initial(), next(iter(source.values())).device)
        moments = values.new_zeros(2 if self.settings.optimizer == "adam" else 1, *values.shape)
        counts = dict.fromkeys(("pending_images", "steps"), values.new_zeros(()))
        return {"values": values, "pending": torch.zeros_like(values), "optimizer": moments, **counts}

    def accepts(self, source: Tensors, state: Tensors) -> bool:
        signs = [state["pending_images"], state["steps"], state["optimizer"][1:]] if state else []
        return all((tensor >= 0).all() for tensor in signs)

    def update_rate(self, earlier: int) -> float:
        return backward_rate(self.settings, earlier)

    def update(self, source: Tensors, state: Tensors, update: Update) -> Tensors:
        settings, images = self.settings, len(update.answers)
        pending, behind = state["pending"] + update.gradients["values"], state["pending_images"] + images
        if (update.earlier + images) // settings.images_per_step == update.earlier // settings.images_per_step:
            return {**state, "pending": pending, "pending_images": behind}
        steps = state["steps"] + 1
        direction, moments = OPTIMIZERS[settings.optimizer](pending / behind, state["optimizer"], steps, settings)
        rate = settings.learning_rate / (1 + update.earlier / HALVING_IMAGES * (settings.schedule == "age"))
        values = state["values"] - rate * (behind / PAPERS_BATCH if settings.schedule == "batch" else 1) * direction
        emptied = {"pending": torch.zeros_like(pending), "pending_images": torch.zeros_like(behind)}
        return {"values": values, "optimizer": moments, "steps": steps, **emptied}


def adam(gradient: Tensor, state: Tensor, step: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """The direction of the `step`-th step, and the next state: two moments, (2, ...)."""
    first, second = settings.gradient_momentum, settings.variance_momentum
    mean, square = state[0].lerp(gradient, 1 - first), state[1].lerp(gradient.square(), 1 - second)
    direction = mean / (1 - first**step) / ((square / (1 - second**step)).sqrt() + EPSILON)
    return direction, torch.stack([mean, square])


def sgd(gradient: Tensor, state: Tensor, step: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """The direction of a step, and the next state: the velocity, (1, ...)."""
    velocity = settings.gradient_momentum * state + gradient
    return velocity[0], velocity


OPTIMIZERS = {"adam": adam, "sgd": sgd}
