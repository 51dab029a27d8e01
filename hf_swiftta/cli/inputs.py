"""A run's inputs: their streams' names, how far each has been read, and the order in which they take turns."""

from __future__ import annotations

import itertools
import re
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image
from pydantic import BaseModel, Field

from ..experts.bank import checked_name
from ..media.footage import Footage, Frame, open_footage
from ..media.live import Live
from ..media.picture import Needs
from ..media.sources import is_live, shown
from .terminal import printable

POLL = 0.01  # seconds between looks at a silent source, and at the stop requests


class Position(BaseModel):
    """How far an input has been served."""

    live: bool = False
    since: float = Field(default_factory=time.time)  # a live source's seconds count from here
    frames: int = 0
    rows: int = 0  # more than `frames` while a resumed run makes up the learning that a kill lost
    next_number: int = 0
    digest: int = 0  # of the frames served, unless it is live
    last_skips: list[str] = []  # told at its end, where a resumed run meets them again

    @property
    def dropped(self) -> int:
        return self.next_number - self.frames if self.live else 0

    def advance(self, frame: Frame) -> None:
        self.frames, self.next_number = self.frames + 1, frame.number + 1
        if not self.live:
            glimpse = frame.image.resize((16, 16), Image.Resampling.NEAREST).tobytes()
            self.digest = zlib.crc32(ascii((frame.source, frame.number)).encode() + glimpse, self.digest)


def identity(source: str) -> str:
    """What names an input from any working folder, with no password."""
    return shown(source) if is_live(source) else str(Path(source).resolve())


def title(source: str) -> str:
    return shown(source) if is_live(source) else Path(source).resolve().name


def stream_names(sources: Sequence[str], given: Sequence[str]) -> list[str | None]:
    """A name for each input. With several, it also names the folder of the input's masks."""
    for name in given:
        checked_name("--stream", name)
    if len(sources) == 1:
        return [given[-1] if given else None]
    if given:
        if len(given) != len(sources) or len({name.casefold() for name in given}) != len(given):
            raise ValueError(f"Give --stream once for each of the {len(sources)} inputs, no two alike, or not at all.")
        if unfit := [name for name in given if not re.fullmatch(r"[^./\\][^/\\]*", name)]:
            raise ValueError(f"--stream {unfit[0]!r} cannot name a folder: it is empty, starts with . or has a slash.")
        return list(given)
    names: dict[str, str] = {}
    for source in sources:
        stem = re.sub(r"[^\w.]+", "-", printable(title(source)).split("://")[-1])[:60].strip("-.") or "input"
        numbered = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in numbered if name.casefold() not in names)
        names[name.casefold()] = name
    return list(names.values())


class Input:
    """Making one checks a folder or a file, and connects to nothing."""

    def __init__(self, source: str, stream: str | None, position: Position, exclude: list[Path]) -> None:
        self.source, self.stream, self.position = source, stream, position
        self.ended = False
        self.total: int | None = None
        self._skips: list[str] = []
        self._ahead: Frame | None = None
        self._footage: Footage | None = None
        self._frames: Iterator[Frame] = iter(())
        if is_live(source):
            self._frames = self._remote()
        elif any(Path(source).resolve().is_relative_to(folder.resolve()) for folder in exclude):
            raise ValueError(f"{source} is where this run would write its own pictures. Choose another --output.")
        else:
            self._footage = open_footage(Path(source), exclude=exclude)
            self.total = self._footage.total

    def _remote(self) -> Live:
        position = self.position
        return Live(self.source, self._skips.append, (position.next_number, position.since) if position.live else None)

    def connect(self, needs: Needs) -> None:
        """Start to open it, without waiting for a URL or a camera."""
        if self._footage:
            self._frames = self._footage.frames(self._skips.append, needs)
        elif isinstance(self._frames, Live):
            self._frames.opened(0)

    def seek(self, stops: Sequence[int], passed: Callable[[], object]) -> None:
        """Wait for it to open, and pass over the frames that were served, which must be the same as they were."""
        position, seen = self.position, Position()
        if isinstance(self._frames, Live) and (position.live or not position.frames):
            while not self._frames.opened(POLL) and not stops:
                pass
            position.live = self._frames.finite is False
            if not position.live:  # a server would not keep it open until its turn
                self._frames.close()
                self._frames = self._remote()
        elif position.frames:
            while seen.frames < position.frames and (frame := self.take(stops)):
                seen.advance(frame)
                passed()
            if not stops and seen.digest != position.digest:
                raise ValueError(
                    f"Cannot resume: the first {position.frames} frames of {shown(self.source)} are not those that "
                    "were served. Put them back, or start a new run from the saved bank in another --output."
                )
            self._skips.clear()
            self._ahead = self.take(stops)  # one that was finished lets go of its decoder

    def take(self, stops: Sequence[int]) -> Frame | None:
        """The next frame. None at the end, on a stop request, or if a live source has none just now."""
        frame, self._ahead = self._ahead, None
        while frame is None and not (self.ended or stops):
            if not isinstance(self._frames, Live) or self._frames.ready(0 if self.position.live else POLL):
                frame = next(self._frames, None)
                self.ended = frame is None
            elif self.position.live:
                break
        return frame

    def skipped(self) -> list[str]:
        """Word of what has been skipped since the last call."""
        messages = [message for message in self._skips if message not in self.position.last_skips]
        self._skips.clear()
        return messages

    def close(self) -> None:
        if isinstance(self._frames, Live):
            self._frames.close()


@dataclass
class Batch:
    frames: list[tuple[Input, Frame]] = field(default_factory=list)
    skips: list[tuple[Input, str]] = field(default_factory=list)


def batches(inputs: Sequence[Input], size: int, stops: Sequence[int]) -> Iterator[Batch]:
    """Folders and files follow one another. Live sources take turns with them, and lose a turn if they have no frame.

    Files always fill a batch, and one that a stop request cuts short is given up, since learning depends on where
    batches end.
    """
    files = (each for each in inputs if not each.position.live)
    turns = deque([*itertools.islice(files, 1), *(each for each in inputs if each.position.live)])
    while turns:
        batch, idle = Batch(), 0
        while len(batch.frames) < size and idle < len(turns):
            current = turns.popleft()
            frame = current.take(stops)
            batch.frames += [(current, frame)] if frame else []
            batch.skips += [(current, message) for message in current.skipped()]
            turns.extend(itertools.islice(files, 1) if current.ended else [current])
            idle = 0 if frame or current.ended else idle + 1
        if stops:
            return
        if batch.frames or batch.skips:
            yield batch
        else:
            time.sleep(POLL)
