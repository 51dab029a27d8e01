"""Balanced BN's statistics (TRIBE; Su et al., AAAI 2024), in a compact form.

Each class c keeps D_c, how far its features' moments lie from the source's. An image x of that class
makes the move m = rate * (x - D_c): class c gets (1 - common) * m, and the rest is spread over all
classes. What normalises is the classes' equal-weight mixture, so only their sum is needed.

The sum is kept exactly. So are the own parts of the most recent classes, in a few slots; all
other classes share what remains of the sum, by how much each has learnt. With a slot for
every class this is the dense form.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

EMPTY = -1


@dataclass(frozen=True)
class Balanced:
    total: Tensor  # (F,): the sum of D_c over the classes
    weights: Tensor  # (classes,): the own part of D_c, had every image been 1
    slots: Tensor  # (S, F): own parts
    owners: Tensor  # (S,): each slot's class, or EMPTY
    idle: Tensor  # (S,): images since each slot was used

    @classmethod
    def start(cls, features: int, classes: int, slots: int) -> Balanced:
        empty = torch.full((slots,), EMPTY)
        return cls(torch.zeros(features), torch.zeros(classes), torch.zeros(slots, features), empty, empty * 0)

    def mass(self, common: float) -> float:
        """`total`, had every image been 1."""
        return float(self.weights.sum()) / (1 - common)

    def after(self, images: Tensor, labels: list[int], rate: float, common: float, momentum: float = 1.0) -> Balanced:
        """Take in images' moments less the source's, (images, F), one by one.

        With `momentum` below 1, all classes also fade, by as much as an image is new: a long run
        of one class wears the others away no further than its first few frames do.
        """
        total, weights, slots = self.total.clone(), self.weights.clone(), self.slots.clone()
        owners, idle, classes = self.owners.clone(), self.idle.clone(), len(weights)
        for image, label in zip(images, labels, strict=True):
            slot = _slot(label, total * (1 - common), weights, slots, owners, idle)
            news = 1 - float(weights[label]) - common * float(weights.sum()) / (1 - common) / classes
            if momentum < 1:
                for tensor in (total, weights, slots):
                    tensor.mul_(1 - (1 - momentum) * news)
                news = 1 - float(weights[label]) - common * float(weights.sum()) / (1 - common) / classes
            move = (image - slots[slot]).sub_(total, alpha=common / classes).mul_(rate)
            total += move
            slots[slot].add_(move, alpha=1 - common)
            weights[label] += (1 - common) * rate * news
            idle += 1
            idle[slot] = 0
        return Balanced(total, weights, slots, owners, idle)


def _slot(label: int, own_parts: Tensor, weights: Tensor, slots: Tensor, owners: Tensor, idle: Tensor) -> int:
    """The class's slot. If it has none, it takes an empty or the least recently used one, and its share of the pool."""
    listed = owners.tolist()
    if label in listed:
        return int(listed.index(label))
    slot = listed.index(EMPTY) if EMPTY in listed else int(idle.argmax())
    if (weight := float(weights[label])) > 0:
        pooled = float(weights.sum() - weights[owners[owners != EMPTY]].sum())
        slots[slot] = (own_parts - slots.sum(0)) * (weight / max(pooled, weight))
    else:
        slots[slot] = 0
    owners[slot] = label
    return int(slot)
