"""The paper's norm statistics for a CNN: Balanced BN (TRIBE; Su et al., AAAI 2024), in a compact form.

Each class c keeps D_c, how far its features' moments lie from the running statistics. In a batch, the n images of a
class make the move m = min(n * rate, 1) * (their mean - D_c). That class gets (1 - common) * m as its own, and every
class gets `common` times the mean move of the classes in the batch. What normalises is the classes' equal-weight
mixture, so only their sum is needed.

The sum and the shared part are kept exactly. So are the own parts of the most recent classes, in a few slots; all
other classes share what remains of the sum, by how much each has learnt. With a slot for every class this is the
dense form.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..models.targets import Targets
from ..tasks.base import Task
from .base import Correction, Tensors, Update
from .norm_statistics import NormStatistics

EMPTY = -1
MOST_BYTES = 2_000_000  # of an expert: decides how many classes have a slot
TURNS = 16  # where an image has no one class, as for a segmenter, images take turns at so many


class BalancedNorm(NormStatistics):
    """An expert's state, for F moments and S slots:

    total (F,): the sum of D_c over the classes. weights (classes,): the own part of D_c, had every image been 1.
    shared (F + 1,): the part of D_c that all classes have, and last its weight.
    slots (S, F): own parts. owners (S,): each slot's class, or EMPTY. idle (S,): moves since each slot was used.
    """

    name = "balanced_norm"
    resume_only = ("slots", "owners", "idle")
    update_rate = Correction.update_rate

    @classmethod
    def fits(cls, task: Task, targets: Targets) -> bool:
        return targets.statistics

    @property
    def enabled(self) -> bool:
        return self.settings.norm_statistics and self.settings.batch_norm == "balanced"

    @property
    def classes(self) -> int:
        return self.network.outputs if self.task.one_class else TURNS

    def calibrate(self, measured: Tensors, black_and_white: Tensor) -> Tensors:
        """It maps to the running statistics, whatever clean images show."""
        return {"clean": torch.zeros_like(measured["moments"][0])}

    def start(self, source: Tensors) -> Tensors:
        zeros, features = source["clean"].new_zeros, source["clean"].numel()
        room = (MOST_BYTES - 4 * (self.classes + features)) // (4 * features + 16)
        idle = zeros(max(1, min(self.classes, room)), dtype=torch.long)
        sums = {"total": zeros(features), "weights": zeros(self.classes), "shared": zeros(features + 1)}
        return {**sums, "slots": zeros(len(idle), features), "owners": idle + EMPTY, "idle": idle}

    def accepts(self, source: Tensors, state: Tensors) -> bool:
        # With a shared part, a class can overshoot, and then moves back.
        owned = not state or ((state["owners"] >= EMPTY) & (state["owners"] < self.classes)).all()
        return bool(owned and (not state or (state["weights"].abs() <= 2).all()))

    def ends(self, source: Tensors, state: Tensors) -> tuple[Tensor, Tensor]:
        return state["total"].view(2, -1) / self.classes, source["clean"]

    def observed(self, source: Tensors, state: Tensors, images: int) -> Tensor:
        mass = state["weights"].sum() + self.classes * state["shared"][-1]
        return state["total"].view(2, -1) / mass.clamp_min(1e-8)

    def update(self, source: Tensors, state: Tensors, update: Update) -> Tensors:
        turns = [(update.earlier + index) % TURNS for index in range(len(update.answers))]
        moments, labels = self.moments(source, update.measured).flatten(1), update.answers
        rates = self.settings.class_rate, self.settings.common_share, self.settings.images_per_step
        return balanced_update(state, moments, labels if self.task.one_class else turns, *rates)


def balanced_update(
    state: Tensors, images: Tensor, labels: list[int], rate: float, common: float, whole: int = 1
) -> Tensors:
    """Take in a batch of images' moments, (images, F).

    TRIBE's shared move is as long for one image as for 64. A batch of under `whole` images makes only its part of that.
    """
    new = {name: tensor.clone() for name, tensor in state.items()}
    total, weights, shared, slots = (new[name] for name in ("total", "weights", "shared", "slots"))
    moves, present = torch.zeros_like(shared), dict.fromkeys(labels)
    for label in present:
        own = torch.stack([image for image, other in zip(images, labels, strict=True) if other == label])
        slot = _slot(label, new)
        gaps = torch.cat([own.mean(0) - slots[slot][0], 1 - weights[label, None]]) - shared
        move = min(1.0, rate * len(own)) * gaps
        total.add_(move[:-1], alpha=1 - common)
        slots.index_add_(0, slot, move[None, :-1], alpha=1 - common)
        weights[label] += (1 - common) * move[-1]
        moves += move
        new["idle"].add_(1).index_fill_(0, slot, 0)
    moves *= common / len(present) * min(1.0, len(labels) / whole)
    shared += moves
    total.add_(moves[:-1], alpha=len(weights))
    return new


def _slot(label: int, state: dict[str, Tensor]) -> Tensor:
    """The class's slot, (1,). With none, it takes the least recently used one, and its share of the pool."""
    weights, slots, owners = state["weights"], state["slots"], state["owners"]
    owned = owners == label
    slot = torch.where(owned, torch.inf, torch.where(owners == EMPTY, 1e30, state["idle"])).argmax(0, keepdim=True)
    pool = state["total"] - len(weights) * state["shared"][:-1] - slots.sum(0)
    pooled = weights.abs().sum() - (weights[owners].abs() * (owners != EMPTY)).sum()
    share = weights[label] / torch.maximum(pooled, weights[label].abs()).clamp_min(1e-30)
    slots.index_copy_(0, slot, torch.where(owned.any(), slots[slot], pool * share))
    owners.index_fill_(0, slot, label)
    return slot
