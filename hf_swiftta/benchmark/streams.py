"""The order of a benchmark stream: UniTTA's Markov chains over domains and classes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

#: Correlation (independent, correlated, continual), then balance (balanced, imbalanced). Table 3's order.
DOMAIN_SETTINGS = ("i1", "n1", "11", "iu", "nu", "1u")


@dataclass(frozen=True)
class Chain:
    """A Markov chain whose state j of S has a share proportional to `imbalance ** (-j / (S - 1))`.

    `stay` is the chance that the commonest state stays: None for independent draws, 1 for continual.
    """

    stay: float | None = None
    imbalance: float = 1.0

    @classmethod
    def for_domains(cls, setting: str) -> Chain:
        return cls({"i": None, "n": 0.85, "1": 1.0}[setting[0]], {"1": 1.0, "u": 5.0}[setting[1]])

    def sample(self, states: int, length: int, rng: np.random.Generator) -> list[int]:
        if states == 1:
            return [0] * length
        stay = 1 / states if self.stay is None else self.stay
        rarity = self.imbalance ** np.linspace(0, 1, states)
        shares = (1 / rarity) / (1 / rarity).sum()
        if stay == 1 or (1 - stay) * self.imbalance > 1 - 1 / states + 1e-9:
            return _by_quota(shares, stay, length, rng)
        state, sequence = int(rng.choice(states, p=shares)), []
        for chance, hop in zip(rng.random(length), rng.integers(1, states, length), strict=True):
            sequence.append(state)
            if chance < (1 - stay) * rarity[state]:
                state = (state + int(hop)) % states
        return sequence


def _by_quota(shares: np.ndarray, stay: float, length: int, rng: np.random.Generator) -> list[int]:
    """Where no chain has these shares: every state stays alike, and retires once its quota is used."""
    quotas = np.diff(np.round(np.cumsum(shares) * length).astype(int), prepend=0)
    if stay == 1:
        return np.repeat(np.arange(len(shares)), quotas).tolist()
    state, sequence = int(rng.choice(np.flatnonzero(quotas))), []
    for _ in range(length):
        sequence.append(state)
        quotas[state] -= 1
        others = np.flatnonzero(quotas)
        others = others[others != state]
        if len(others) and (quotas[state] == 0 or rng.random() >= stay):
            state = int(rng.choice(others))
    return sequence


def deal(cells: Sequence[Hashable], sizes: Sequence[int], rng: np.random.Generator) -> list[int]:
    """Which image of its cell each position shows. A cell of `sizes[position]` images is shuffled once, then cycled."""
    decks: dict[Hashable, Iterator[int]] = {}
    for cell, size in zip(cells, sizes, strict=True):
        if cell not in decks:
            decks[cell] = itertools.cycle(rng.permutation(size).tolist())
    return [next(decks[cell]) for cell in cells]
