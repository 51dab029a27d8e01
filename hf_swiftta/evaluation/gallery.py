"""The pictures that adaptation most helped or most harmed. Its memory does not grow with the stream."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

SHOWN = 6


@dataclass(frozen=True)
class Exhibit:
    facts: dict[str, Any]  # for results.json
    pictures: list[tuple[str, str]]  # a caption and a thumbnail each
    caption: str = ""  # for several pictures


class Gallery:
    """Keeps the highest ranks, and one a scene, since a clip's frames would otherwise fill it."""

    def __init__(self) -> None:
        self.kept: dict[int, tuple[float, Exhibit]] = {}

    def offer(self, scene: int, rank: float, make: Callable[[], Exhibit]) -> None:
        full = len(self.kept) == SHOWN and scene not in self.kept
        rival = min(self.kept, key=lambda key: self.kept[key][0]) if full else scene
        if rival not in self.kept or rank > self.kept[rival][0]:
            self.kept.pop(rival, None)
            self.kept[scene] = rank, make()

    def exhibits(self) -> list[Exhibit]:
        return [exhibit for _, exhibit in sorted(self.kept.values(), key=lambda entry: -entry[0])]
