"""Files' frames in any order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from .files import reader_for
from .picture import RGB, Needs, Picture
from .reader import Reader, Shot, Unreadable, reading, warn

Load = Callable[[Needs], Picture]


class Playhead:
    """It has one file open at a time. To go back is to decode from the start again."""

    def __init__(self) -> None:
        self.reader: Reader | None = None
        self.shots: Iterator[Shot] = iter(())
        self.position = 0

    def frames(self, path: Path) -> dict[int | None, Load]:
        """What reads each frame of a file, by its number; by None for a lone picture. Damage draws a warning here."""
        reader = reader_for(path)
        if reader.total == 1:
            return {None: partial(self._load, reader, 0)}
        if not (numbers := [shot.number for shot in reader.shots(warn)]):
            raise Unreadable(f"Cannot read {path}: it holds no frames")
        return {number: partial(self._load, reader, number) for number in numbers}

    def _load(self, reader: Reader, number: int, needs: Needs = RGB) -> Picture:
        if reader is not self.reader or number < self.position:
            self.reader, self.shots = reader, reader.shots(lambda _: None)
        shot, self.position = next((shot for shot in self.shots if shot.number >= number), None), number + 1
        if shot is None or shot.number != number:
            raise Unreadable(f"{reader.name} has changed while it was read: it has no frame {number} any more.")
        with reading(reader.title(number)):
            return shot.read(needs.side).fitted(needs)
