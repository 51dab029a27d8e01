"""The course of an expert's learning: when it settles, wakes or is rolled back. All that it sees is the gap."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from ..config import Settings

FEWEST_IMAGES, SMOOTHING_IMAGES = 16, 128  # behind a level that is acted on: at least, and at most
PROGRESS = 0.95  # a level below this share of the best is progress
WAKING, REVERTING, MARGIN = 1.3, 2.0, 0.05  # a level has grown once it is over so many times the best, plus MARGIN

Action = Literal["keep a copy", "go back to the copy"] | None


@dataclass(frozen=True)
class Course:
    age: int = 0  # images learnt from since it started or woke. The step size falls with it
    level: float = 0.0  # the smoothed gap
    measured: int = 0  # images behind the level
    best: float | None = None  # the level to beat
    stale: int = 0  # images since the last progress
    settled: bool = False
    rollbacks: int = 0

    def after(self, gap: float, images: int, settings: Settings) -> tuple[Course, Action]:
        """The course once `images` more have shown `gap`, and what to do with the deltas that served them.

        If the gap grows while the expert is settled, its domain has moved. If it grows while the
        expert learns, either may be at fault, so the expert goes back to its best state and measures
        again. A gap that is then gone was of its own making: a rollback. One that stays wakes it.
        """
        measured = min(self.measured + images, SMOOTHING_IMAGES)
        level = self.level + (gap - self.level) * min(1.0, images / measured)
        age = self.age if self.settled else self.age + images
        now = replace(self, age=age, level=level, measured=measured, stale=self.stale + images)
        if measured < FEWEST_IMAGES:
            return now, None
        if self.best is None:
            return replace(now, best=level, stale=0), None
        woken = replace(now, age=0, level=gap, measured=FEWEST_IMAGES, best=max(gap, level), stale=0, settled=False)
        if self.settled:
            return (woken, "keep a copy") if level > WAKING * self.best + MARGIN else (now, None)
        grown = settings.guard and level > REVERTING * self.best + MARGIN
        if self.measured < FEWEST_IMAGES:  # the first level since it went back
            return woken if grown else replace(now, rollbacks=self.rollbacks + 1, stale=0), None
        if grown:
            return replace(now, measured=0), "go back to the copy"
        if level < PROGRESS * self.best and gap <= level:
            return replace(now, best=level, stale=0), "keep a copy"
        if 0 < settings.settle_after <= min(age, 4 * now.stale):
            return replace(now, best=level, settled=True), None
        return now, None
