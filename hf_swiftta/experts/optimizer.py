"""Adam, SGD and the step size, as functions of an expert's own state.

`torch.optim` changes tensors in place, and a call that fails must leave them as they were.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..config import Settings

EPSILON = 1e-8
HALVING_IMAGES = 200  # "age": the step size is halved after this many backward passes, a third after twice as many
GAP_SHARE = 0.1  # "gap": one step aims to close at most this share of the gap
PAPERS_BATCH = 64  # "batch": the step size is for this many images, and fewer make their share of a step


@dataclass(frozen=True)
class Progress:
    """What a schedule may look at."""

    age: int  # backward passes since the expert started or woke
    gap: float  # in excess of chance
    descent: float  # how fast the loss falls along the step's direction
    pace: float = 1.0  # the share of its lessons that take a backward pass
    images: int = 1  # behind this step


def adam(gradient: Tensor, state: Tensor, step: int, settings: Settings) -> tuple[Tensor, Tensor]:
    """The direction of the `step`-th step, and the next state: two moments, (2, ...)."""
    first, second = settings.gradient_momentum, settings.variance_momentum
    mean, square = state[0].lerp(gradient, 1 - first), state[1].lerp(gradient.square(), 1 - second)
    direction = mean / (1 - first**step) / ((square / (1 - second**step)).sqrt() + EPSILON)
    return direction, torch.stack([mean, square])


def sgd(gradient: Tensor, state: Tensor, step: int, settings: Settings) -> tuple[Tensor, Tensor]:
    """The direction of a step, and the next state: the velocity, (1, ...)."""
    velocity = settings.gradient_momentum * state + gradient
    return velocity[0], velocity


#: Each with the number of state tensors that it keeps.
OPTIMIZERS = {"adam": (adam, 2), "sgd": (sgd, 1)}


def step_size(settings: Settings, progress: Progress) -> float:
    # One step in place of several is longer by the root of their number, which keeps the noise as it was.
    rate = settings.learning_rate / min(1.0, progress.pace * settings.images_per_step) ** 0.5
    if settings.schedule == "age":
        return rate / (1 + progress.age / HALVING_IMAGES)
    if settings.schedule == "gap":
        return min(rate * min(1.0, progress.gap) ** 0.5, GAP_SHARE * progress.gap / max(progress.descent, EPSILON))
    return rate * progress.images / PAPERS_BATCH if settings.schedule == "batch" else rate
