"""A detector's streams. Each frame is a reel of its own, and is the same in whatever stream it is shown."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from hf_swiftta.evaluation.boxes import read_coco
from hf_swiftta.evaluation.names import ClassNames
from hf_swiftta.tasks.detection import Boxes

from .corruptions import corrupt
from .real import recording
from .reels import Reel


@dataclass(frozen=True, eq=False)
class Shot:
    frame: Reel
    truth: Boxes | Reel  # or its daylight twin
    corruption: str = ""

    def at_night(self, seed: int) -> Shot:
        return Shot(self.frame.at_night(self._own(seed)), self.truth)

    def corrupted(self, name: str, severity: int, seed: int) -> Shot:
        def frame() -> Image.Image:
            return corrupt(self.frame.frames[0](), name, severity, self._own(seed, name))

        return Shot(Reel([frame], f"{name}({self.frame.about}, {severity}, {seed})"), self.truth, name)

    def _own(self, *seed: object) -> int:
        return zlib.crc32(repr((self.frame.about, *seed)).encode())


@dataclass(frozen=True, eq=False)
class Stream:
    name: str
    shots: Sequence[Shot]  # in the order shown
    calibration: Reel | None = None  # by default the clean photos

    def at_night(self, name: str, seed: int) -> Stream:
        return Stream(name, [shot.at_night(seed) for shot in self.shots], self.calibration)

    def mixed(
        self, name: str, corruptions: Sequence[str], severity: int, seed: int, kept: Callable[[Reel], Reel]
    ) -> Stream:
        """Every frame under each corruption, shuffled together. `kept` saves making one twice."""
        shots = [shot.corrupted(own, severity, seed) for own in corruptions for shot in self.shots]
        shuffled = (shots[index] for index in np.random.default_rng(seed).permutation(len(shots)))
        return Stream(name, [Shot(kept(own.frame), own.truth, own.corruption) for own in shuffled], self.calibration)


def photos(name: str, path: Path, names: ClassNames, skip: int, most: int | None) -> Stream:
    """A part of a set in COCO's form, in the order that it lists them."""
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    listed = read_coco(path, names)
    if not (part := listed[skip:][:most]):
        raise ValueError(f"{path} has {len(listed)} images, so --skip {skip} leaves none.")
    if not any((boxes.scores > 0).any() for _, boxes in part):
        raise ValueError(f"The {len(part)} images taken from {path} have no boxes to score against.")
    return Stream(name, [Shot(Reel.of_pictures([file]), boxes) for file, boxes in part])


def camera(name: str, path: Path, every: int | None) -> Stream:
    first, rest = recording(path, every)
    return Stream(name, [Shot(frame, frame) for frame in rest.singles()], first)
