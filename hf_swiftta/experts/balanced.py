"""Balanced BN's statistics (TRIBE; Su et al., AAAI 2024), in a compact form.

Each class c keeps D_c, how far its features' moments lie from the source's. In a batch, the n images of a class
make the move m = min(n * rate, 1) * (their mean - D_c). That class gets (1 - common) * m as its own, and every class
gets `common` times the mean move of the classes in the batch. What normalises is the classes' equal-weight mixture,
so only their sum is needed.

The sum and the shared part are kept exactly. So are the own parts of the most recent classes, in a few slots; all
other classes share what remains of the sum, by how much each has learnt. With a slot for every class this is the
dense form.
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
    idle: Tensor  # (S,): moves since each slot was used
    shared: Tensor | None = None  # (F + 1,): the part of D_c that all classes have, and last its weight

    @classmethod
    def start(cls, features: int, classes: int, slots: int, shares: bool = False) -> Balanced:
        empty, shared = torch.full((slots,), EMPTY), torch.zeros(features + 1) if shares else None
        return cls(torch.zeros(features), torch.zeros(classes), torch.zeros(slots, features), empty, empty * 0, shared)

    def mass(self) -> float:
        """`total`, had every image been 1."""
        return float(self.weights.sum()) + (0 if self.shared is None else len(self.weights) * float(self.shared[-1]))

    def after(
        self, images: Tensor, labels: list[int], rate: float, common: float, whole: int = 1, momentum: float = 1.0
    ) -> Balanced:
        """Take in a batch of images' moments less the source's, (images, F).

        TRIBE's shared move is as long for one image as for 64. A batch of under `whole` images makes only its part of
        that. With `momentum` below 1, all classes also fade, by as much as an image is new: a long run of one class
        wears the others away no further than its first few frames do.
        """
        total, weights, slots = self.total.clone(), self.weights.clone(), self.slots.clone()
        owners, idle, classes = self.owners.clone(), self.idle.clone(), len(weights)
        shared = torch.zeros(len(total) + 1) if self.shared is None else self.shared.clone()
        moves, present = torch.zeros_like(shared), dict.fromkeys(labels)
        for label in present:
            own = images[[row for row, other in enumerate(labels) if other == label]]
            slot = _slot(label, total - classes * shared[:-1], weights, slots, owners, idle)
            if momentum < 1:
                kept = (1 - (1 - momentum) * (1 - float(weights[label] + shared[-1]))) ** len(own)
                for tensor in (total, weights, slots, shared):
                    tensor.mul_(kept)
            gaps = torch.cat([own.mean(0) - slots[slot], 1 - weights[label, None]]) - shared
            move = min(1.0, rate * len(own)) * gaps
            total.add_(move[:-1], alpha=1 - common)
            slots[slot].add_(move[:-1], alpha=1 - common)
            weights[label] += (1 - common) * move[-1]
            moves += move
            idle += 1
            idle[slot] = 0
        moves *= common / len(present) * min(1.0, len(labels) / whole)
        shared += moves
        total.add_(moves[:-1], alpha=classes)
        return Balanced(total, weights, slots, owners, idle, None if self.shared is None else shared)


def _slot(label: int, own_parts: Tensor, weights: Tensor, slots: Tensor, owners: Tensor, idle: Tensor) -> int:
    """The class's slot. If it has none, it takes an empty or the least recently used one, and its share of the pool."""
    listed = owners.tolist()
    if label in listed:
        return int(listed.index(label))
    slot = listed.index(EMPTY) if EMPTY in listed else int(idle.argmax())
    if weight := float(weights[label]):
        pooled = float(weights.abs().sum() - weights[owners[owners != EMPTY]].abs().sum())
        slots[slot] = (own_parts - slots.sum(0)) * (weight / max(pooled, abs(weight)))
    else:
        slots[slot] = 0
    owners[slot] = label
    return int(slot)
