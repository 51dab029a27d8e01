"""The course of an expert's learning: its pace, settling, waking and rolling back. All that it sees is the gap."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from ..config import Settings

FEWEST_IMAGES, SMOOTHING_IMAGES = 16, 128  # behind a level that is acted on: at least, and at most
PROGRESS = 0.95  # a level below this share of the best is progress
WAKING, REVERTING, MARGIN = 1.3, 2.0, 0.05  # a level has grown once it is over so many times the best, plus MARGIN
PATIENCE = 128  # images with no progress, after which an expert settles
SMALL_GAP, SLOWEST = 0.1, 1 / 16  # the level at which the pace falls from `settle_after` on, and how far it falls
STEEPNESS = 4  # of that fall. Early passes serve more frames, so they are not spread thin
# In plain passes: what a frame costs with no backward pass, and what one adds. Both are rounded up.
FORWARD, BACKWARD = 1.1, 0.9
MOST_CREDIT = 16  # backward passes that an expert can save up, as over the frames of a video that show nothing new
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and fall into step with no cycle of cameras

Action = Literal["keep a copy", "go back to the copy"] | None


@dataclass(frozen=True)
class Course:
    age: int = 0  # backward passes since it started or woke. The step size falls with it
    level: float = 0.0  # the smoothed gap
    measured: int = 0  # images behind the level
    best: float | None = None  # the level to beat
    stale: int = 0  # images since the last progress
    settled: bool = False
    rollbacks: int = 0
    credit: float = 0.0  # backward passes that the budget has earned it

    def pace(self, settings: Settings) -> float:
        """The share of its lessons that are worth a backward pass.

        What one more can win grows with the gap that is left, and shrinks with the number already made.
        """
        if self.settled or not allowance(settings):
            return 0.0
        if not 0 < settings.settle_after <= self.age:
            return 1.0
        return max(SLOWEST, min(1.0, self.level / SMALL_GAP * settings.settle_after / self.age) ** STEEPNESS)

    def spending(self, lesson: int | None, settings: Settings) -> tuple[Course, bool]:
        """After one more frame, which is the expert's `lesson`-th or teaches nothing: whether it takes a gradient."""
        wanted = lesson is not None and lesson * _GOLDEN % 1 < self.pace(settings)
        if allowance(settings) >= 1:
            return self, wanted
        credit = min(self.credit + allowance(settings), MOST_CREDIT)
        return replace(self, credit=credit - (spent := wanted and credit >= 1)), spent

    def after(self, gap: float, images: int, passes: int, settings: Settings) -> tuple[Course, Action]:
        """The course once `images` more have shown `gap`, `passes` with a gradient; and what to do with the deltas.

        If the gap grows while the expert is settled, its domain has moved. If it grows while the
        expert learns, either may be at fault, so the expert goes back to its best state and measures
        again. A gap that is then gone was of its own making: a rollback. One that stays wakes it.
        """
        measured = min(self.measured + images, SMOOTHING_IMAGES)
        level = self.level + (gap - self.level) * min(1.0, images / measured)
        now = replace(self, age=self.age + passes, level=level, measured=measured, stale=self.stale + images)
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
        if 0 < settings.settle_after <= now.age and now.stale >= PATIENCE:
            return replace(now, best=level, settled=True), None
        return now, None


def allowance(settings: Settings) -> float:
    """The backward passes that the budget pays for, for each frame."""
    return max(0.0, round((settings.budget - FORWARD) / BACKWARD, 9))
