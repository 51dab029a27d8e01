"""The order of a benchmark stream: UniTTA's Markov chains over domains and classes."""

from __future__ import annotations

import itertools
from collections import Counter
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

    def rarity(self, states: int) -> np.ndarray:
        return self.imbalance ** np.linspace(0, 1, states)

    def exists(self, states: int) -> bool:
        """Whether any chain has these shares. If none does, states are retired by quota."""
        stay = 1 / states if self.stay is None else self.stay
        return stay < 1 and (1 - stay) * self.imbalance <= 1 - 1 / states + 1e-9

    def sample(self, states: int, length: int, rng: np.random.Generator) -> list[int]:
        if states == 1:
            return [0] * length
        stay, rarity = 1 / states if self.stay is None else self.stay, self.rarity(states)
        shares = (1 / rarity) / (1 / rarity).sum()
        if not self.exists(states):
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

    def length(self, setting: str, domains: int, classes: int, quota: int, seed: int) -> int:
        """A stream's length by UniTTA's rule, where the commonest cell of a domain and a class has `quota` images.

        Two true chains run until any cell has that many. Otherwise every cell gets its share.
        """
        class_setting, domain_setting = setting.split("-")
        chains = (self.domains(domain_setting), domains), (self.classes(class_setting), classes)
        if not all(chain.exists(states) for chain, states in chains):
            return int(np.round(quota / np.outer(*(chain.rarity(states) for chain, states in chains))).sum())
        rng, most = np.random.default_rng([seed, 2]), domains * classes * quota
        drawn = (chain.sample(states, most, rng) for chain, states in chains)
        counts = Counter[tuple[int, ...]]()
        for length, cell in enumerate(zip(*drawn, strict=True), start=1):
            counts[cell] += 1
            if counts[cell] == quota:
                return length
        return most


def imagenet_quota(setting: str) -> int:
    """UniTTA gives the settings with runs of a class more, since one run can fill a cell."""
    if setting.startswith("n") and setting[3] == "n":
        return 100
    return 50 if setting in ("n1-i1", "nu-i1") else 10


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
