"""The order of a benchmark stream: UniTTA's Markov chains over domains and classes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

#: Correlation (independent, correlated, continual), then balance (balanced, imbalanced). Table 3's order.
DOMAIN_SETTINGS = ("i1", "n1", "11", "iu", "nu", "1u")
CLASS_SETTINGS = ("i1", "iu", "n1", "nu")
SETTINGS = tuple(f"{classes}-{domains}" for classes in CLASS_SETTINGS for domains in DOMAIN_SETTINGS)
_TABLE_2 = ("i1-11", "i1-i1", *(f"{c}-{d}" for c in ("n1", "nu") for d in ("11", "i1", "iu", "n1", "nu")))
GROUPS = {"paper": _TABLE_2, "all": SETTINGS}


@dataclass(frozen=True)
class Chain:
    """A Markov chain whose state j of S has a share proportional to `imbalance ** (-j / (S - 1))`.

    `stay` is the chance that the commonest state stays: None for independent draws, 1 for continual.
    """

    stay: float | None = None
    imbalance: float = 1.0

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


@dataclass(frozen=True)
class Factors:
    """How correlated an `n` chain is, and how imbalanced a `u` chain. The values are UniTTA's."""

    domain_stay: float = 0.85
    domain_imbalance: float = 5.0
    class_stay: float = 0.95
    class_imbalance: float = 10.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            low, high = (0, 1) if name.endswith("stay") else (1, float("inf"))
            if not low <= value < high:
                raise ValueError(f"--{name.replace('_', '-')} must be from {low} to below {high}, got {value}.")

    def domains(self, setting: str) -> Chain:
        return _chain(setting, self.domain_stay, self.domain_imbalance)

    def classes(self, setting: str) -> Chain:
        return _chain(setting, self.class_stay, self.class_imbalance)


def _chain(setting: str, stay: float, imbalance: float) -> Chain:
    return Chain({"i": None, "n": stay, "1": 1.0}[setting[0]], imbalance if setting[1] == "u" else 1.0)


def _by_quota(shares: np.ndarray, stay: float, length: int, rng: np.random.Generator) -> list[int]:
    """Where no chain has these shares: every state stays alike, and retires once its quota is used."""
    quotas = np.diff(np.round(np.cumsum(shares) * length).astype(int), prepend=0)
    if stay == 1:
        return np.repeat(np.arange(len(shares)), quotas).tolist()
    others, sequence = np.flatnonzero(quotas).tolist(), []
    state = others.pop(rng.integers(len(others)))
    for chance, hop in rng.random((length, 2)).tolist():
        sequence.append(state)
        quotas[state] -= 1
        if others and (quotas[state] == 0 or chance >= stay):
            left, state = state, others.pop(int(hop * len(others)))
            others += [left] if quotas[left] else []
    return sequence


def deal(cells: Sequence[Hashable], sizes: Sequence[int], rng: np.random.Generator) -> list[int]:
    """Which image of its cell each position shows. A cell of `sizes[position]` images is shuffled once, then cycled."""
    decks: dict[Hashable, Iterator[int]] = {}
    for cell, size in zip(cells, sizes, strict=True):
        if cell not in decks:
            decks[cell] = itertools.cycle(rng.permutation(size).tolist())
    return [next(decks[cell]) for cell in cells]
